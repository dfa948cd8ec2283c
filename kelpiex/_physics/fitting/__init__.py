"""Likelihoods, significance and the curves of a scan."""
