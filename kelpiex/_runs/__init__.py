"""Which files, raw or archived, make a run."""
