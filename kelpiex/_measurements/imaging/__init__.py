"""Correlations over the whole sensor, for imaging with photon pairs."""
