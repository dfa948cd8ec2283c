"""The compiled accelerator for sums over the frames of a whole run."""
