"""The checks on a run."""
