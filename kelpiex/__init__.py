"""Lazy, fast analysis of Kelpie SPAD camera data with xarray and Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kelpiex._errors import KelpieError, KelpieWarning
from kelpiex._version import __version__

# Every xarray user imports this package through its entry point, so the rest loads on first use.
_MODULES = {
    "analyse": "_analysis.analyse",
    "average_calibrations": "_analysis.average_calibrations",
    "calibrate_delays": "_analysis.calibrate_delays",
    "calibrate_tdc": "_analysis.calibrate_tdc",
    "code_histogram": "_analysis.code_histogram",
    "coincidences": "_analysis.coincidences",
    "crosstalk": "_analysis.crosstalk",
    "dcr": "_analysis.dcr",
    "find_pairs": "_analysis.find_pairs",
    "find_runs": "_backend.find_runs",
    "fit_peak": "_analysis.fit_peak",
    "full_sensor": "_analysis.full_sensor",
    "hitmap": "_analysis.hitmap",
    "load": "_store.results",
    "load_calibration": "_store.calibration",
    "load_catalog": "_store.catalog",
    "mask_pixels": "_analysis.masks",
    "open_run": "_backend.open_run",
    "pair_groups": "_analysis.pair_groups",
    "plot": "_plot.plot",
    "pool": "_analysis.pool",
    "rebin": "_analysis.rebin",
    "save": "_store.results",
    "save_mask": "_store.masks",
    "simulate": "_simulator.simulate",
    "unpack": "_raw.unpack",
    "validate": "_store.validator",
}

if TYPE_CHECKING:
    from kelpiex._analysis.analyse import analyse as analyse
    from kelpiex._analysis.average_calibrations import average_calibrations as average_calibrations
    from kelpiex._analysis.calibrate_delays import calibrate_delays as calibrate_delays
    from kelpiex._analysis.calibrate_tdc import calibrate_tdc as calibrate_tdc
    from kelpiex._analysis.code_histogram import code_histogram as code_histogram
    from kelpiex._analysis.coincidences import coincidences as coincidences
    from kelpiex._analysis.crosstalk import crosstalk as crosstalk
    from kelpiex._analysis.dcr import dcr as dcr
    from kelpiex._analysis.find_pairs import find_pairs as find_pairs
    from kelpiex._analysis.fit_peak import fit_peak as fit_peak
    from kelpiex._analysis.full_sensor import full_sensor as full_sensor
    from kelpiex._analysis.hitmap import hitmap as hitmap
    from kelpiex._analysis.masks import mask_pixels as mask_pixels
    from kelpiex._analysis.pair_groups import pair_groups as pair_groups
    from kelpiex._analysis.pool import pool as pool
    from kelpiex._analysis.rebin import rebin as rebin
    from kelpiex._backend.find_runs import find_runs as find_runs
    from kelpiex._backend.open_run import open_run as open_run
    from kelpiex._plot.plot import plot as plot
    from kelpiex._raw.unpack import unpack as unpack
    from kelpiex._simulator.simulate import simulate as simulate
    from kelpiex._store.calibration import load_calibration as load_calibration
    from kelpiex._store.catalog import load_catalog as load_catalog
    from kelpiex._store.masks import save_mask as save_mask
    from kelpiex._store.results import load as load
    from kelpiex._store.results import save as save
    from kelpiex._store.validator import validate as validate

__all__ = ["KelpieError", "KelpieWarning", "__version__"]
__all__ += _MODULES


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kelpiex' has no attribute {name!r}")
    return getattr(import_module(f"kelpiex.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
