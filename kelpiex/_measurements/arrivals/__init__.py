"""When photons arrive within a period: the histogram, and its fit."""
