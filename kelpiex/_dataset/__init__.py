"""A run as a lazy Dataset, its selections, and xarray's entry point."""
