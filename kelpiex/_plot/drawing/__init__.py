"""The functions that draw one view each on an Axes."""
