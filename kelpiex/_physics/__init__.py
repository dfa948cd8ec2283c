"""Estimators on plain arrays. They know no run, kind or file."""
