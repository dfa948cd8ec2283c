"""The interactive view of a run."""
