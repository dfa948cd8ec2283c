"""The code histogram, the calibration of the TDCs, and pixel delays."""
