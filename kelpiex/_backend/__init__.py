"""A run as a lazy xarray Dataset."""
