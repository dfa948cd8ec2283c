"""Measurements over all pairs of pixels."""
