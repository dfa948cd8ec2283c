"""Histograms of time differences between pixels."""
