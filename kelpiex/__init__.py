"""Lazy, fast analysis of Kelpie SPAD camera data with xarray and Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kelpiex._errors import KelpieError, KelpieWarning
from kelpiex._version import __version__

# Every xarray user imports this package through its entry point, so the rest loads on first use.
_MODULES = {
    "analyse": "_engine.analyse",
    "arrival_histogram": "_measurements.light.arrival_histogram",
    "average_calibrations": "_timing.average_calibrations",
    "calibrate_delays": "_timing.calibrate_delays",
    "calibrate_tdc": "_timing.calibrate_tdc",
    "code_histogram": "_measurements.code_histogram",
    "coincidences": "_measurements.coincidences",
    "conditional_image": "_measurements.imaging.conditional_image",
    "crosstalk": "_measurements.crosstalk",
    "dcr": "_measurements.dcr",
    "drop_bursts": "_measurements.quality.bursts",
    "events": "_events.events",
    "find_pairs": "_measurements.pairs.find_pairs",
    "find_runs": "_backend.find_runs",
    "fit_peak": "_timing.peak.fit_peak",
    "full_sensor": "_measurements.full_sensor",
    "g2": "_measurements.light.g2",
    "gate": "_measurements.light.gate",
    "hitmap": "_measurements.hitmap",
    "joint_distribution": "_measurements.imaging.joint_distribution",
    "load": "_store.results",
    "load_calibration": "_timing.load_calibration",
    "load_catalog": "_store.catalog",
    "mask_pixels": "_backend.masks",
    "measurement": "_engine.users",
    "multiplicity": "_measurements.light.multiplicity",
    "open_run": "_backend.open_run",
    "pair_groups": "_measurements.pairs.pair_groups",
    "pair_statistics": "_timing.pair_statistics",
    "plot": "_plot.plot",
    "pool": "_engine.pool",
    "project": "_measurements.imaging.project",
    "rebin": "_measurements.rebin",
    "save": "_store.results",
    "save_mask": "_store.masks",
    "simulate": "_simulator.simulate",
    "sum_tiles": "_engine.sum_tiles",
    "unpack": "_raw.unpack",
    "validate": "_store.validator",
}

if TYPE_CHECKING:
    from kelpiex._backend.find_runs import find_runs as find_runs
    from kelpiex._backend.masks import mask_pixels as mask_pixels
    from kelpiex._backend.open_run import open_run as open_run
    from kelpiex._engine.analyse import analyse as analyse
    from kelpiex._engine.pool import pool as pool
    from kelpiex._engine.sum_tiles import sum_tiles as sum_tiles
    from kelpiex._engine.users import measurement as measurement
    from kelpiex._events.events import events as events
    from kelpiex._measurements.code_histogram import code_histogram as code_histogram
    from kelpiex._measurements.coincidences import coincidences as coincidences
    from kelpiex._measurements.crosstalk import crosstalk as crosstalk
    from kelpiex._measurements.dcr import dcr as dcr
    from kelpiex._measurements.full_sensor import full_sensor as full_sensor
    from kelpiex._measurements.hitmap import hitmap as hitmap
    from kelpiex._measurements.imaging.conditional_image import conditional_image as conditional_image
    from kelpiex._measurements.imaging.joint_distribution import joint_distribution as joint_distribution
    from kelpiex._measurements.imaging.project import project as project
    from kelpiex._measurements.light.arrival_histogram import arrival_histogram as arrival_histogram
    from kelpiex._measurements.light.g2 import g2 as g2
    from kelpiex._measurements.light.gate import gate as gate
    from kelpiex._measurements.light.multiplicity import multiplicity as multiplicity
    from kelpiex._measurements.pairs.find_pairs import find_pairs as find_pairs
    from kelpiex._measurements.pairs.pair_groups import pair_groups as pair_groups
    from kelpiex._measurements.quality.bursts import drop_bursts as drop_bursts
    from kelpiex._measurements.rebin import rebin as rebin
    from kelpiex._plot.plot import plot as plot
    from kelpiex._raw.unpack import unpack as unpack
    from kelpiex._simulator.simulate import simulate as simulate
    from kelpiex._store.catalog import load_catalog as load_catalog
    from kelpiex._store.masks import save_mask as save_mask
    from kelpiex._store.results import load as load
    from kelpiex._store.results import save as save
    from kelpiex._store.validator import validate as validate
    from kelpiex._timing.average_calibrations import average_calibrations as average_calibrations
    from kelpiex._timing.calibrate_delays import calibrate_delays as calibrate_delays
    from kelpiex._timing.calibrate_tdc import calibrate_tdc as calibrate_tdc
    from kelpiex._timing.load_calibration import load_calibration as load_calibration
    from kelpiex._timing.pair_statistics import pair_statistics as pair_statistics
    from kelpiex._timing.peak.fit_peak import fit_peak as fit_peak

__all__ = ["KelpieError", "KelpieWarning", "__version__"]
__all__ += _MODULES


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kelpiex' has no attribute {name!r}")
    return getattr(import_module(f"kelpiex.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
