"""The times of single photons: the TDC, the clock, delays, pile-up, pulses and decays."""
