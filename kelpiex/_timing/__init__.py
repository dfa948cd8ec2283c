"""TDC calibration, pixel delays and peak fits."""
