"""Lazy, fast analysis of Kelpie SPAD camera data with xarray and Dask."""

import lazy_loader

from kelpiex._util import address_space as _address_space

# Every xarray user imports this package through its entry point, so the names load on first use.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in __all__ and name not in ("__version__", "KelpieError", "KelpieWarning"):
        _address_space.require_address_space()
    return _load(name)
