"""Delays from a raw run, for `kelpiex calibrate`. The calibration keeps what the checks find in the run."""

from typing import Literal

import xarray as xr

from kelpiex._measurements.arrivals.arrival_histogram import arrival_histogram
from kelpiex._measurements.calibration.calibrate_delays import calibrate_delays
from kelpiex._measurements.calibration.calibrate_tdc import checked_codes
from kelpiex._measurements.coincidences.coincidences import Pixels, coincidences
from kelpiex._measurements.pairs.find_pairs import find_pairs
from kelpiex._measurements.pairs.pair_groups import pair_groups
from kelpiex._schema.provenance import Provenance

Source = Literal["pairs", "laser", "crosstalk"]

# Before the delays are known, the peaks of a search lie apart.
_SEARCH_WINDOW_S = 5e-9
_BIN_S = 20e-12


def with_delays(
    calibration: xr.Dataset, run: xr.Dataset, source: Source, a: Pixels | None = None, b: Pixels | None = None
) -> xr.Dataset:
    """Without `a` and `b`, the groups of a run of pairs are searched for."""
    codes = checked_codes(run)
    run = run.assign_attrs(Provenance.of(run).using(codes).attrs(run.attrs))
    if source == "crosstalk":
        return calibrate_delays(run, calibration)
    if source == "laser":
        arrivals = arrival_histogram(codes, calibration=calibration)
        return calibrate_delays(arrivals, calibration)
    if a is None or b is None:
        a, b = pair_groups(find_pairs(run, calibration=calibration, window_s=_SEARCH_WINDOW_S))
    pairs = coincidences(run, a, b, calibration=calibration, wrap=True, bin_s=_BIN_S)
    return calibrate_delays(pairs, calibration)
