"""Holds every private name of Dask, xarray and Numba that kelpiex uses."""
