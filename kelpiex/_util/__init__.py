"""Errors, units, limits, progress bars and signals."""
