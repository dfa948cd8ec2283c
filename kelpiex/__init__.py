"""Lazy, fast analysis of Kelpie SPAD camera data with xarray and Dask."""

import lazy_loader

# Every xarray user imports this package through its entry point, so the names load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
