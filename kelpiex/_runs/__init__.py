"""Decides which files, raw or archived, make a run."""
