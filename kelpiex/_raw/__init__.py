"""Bytes, names and settings of raw files. Knows nothing of xarray or Dask."""
