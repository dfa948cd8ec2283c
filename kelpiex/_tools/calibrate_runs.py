"""Makes the calibration of `kelpiex calibrate`, which keeps what the checks find in its raw runs."""

from collections.abc import Mapping
from typing import Any, Literal

import xarray as xr

from kelpiex._dataset.open_run import open_run
from kelpiex._measurements.arrivals.arrival_histogram import arrival_histogram
from kelpiex._measurements.calibration.calibrate_delays import calibrate_delays
from kelpiex._measurements.calibration.calibrate_tdc import calibrate_tdc, checked_codes
from kelpiex._measurements.coincidences.coincidences import Pixels, coincidences
from kelpiex._measurements.pairs.find_pairs import find_pairs
from kelpiex._measurements.pairs.pair_groups import pair_groups
from kelpiex._schema.provenance import Provenance

Source = Literal["pairs", "laser", "crosstalk"]

# Before the delays are known, the peaks of a search lie apart.
_SEARCH_WINDOW_S = 5e-9
_BIN_S = 20e-12
_OF_BOTH_RUNS = ("clock_period_s", "time_reversed", "header", "errors")


def calibration_of(
    flat: str,
    opening: Mapping[str, Any],
    model: str,
    order: str | None,
    source: Source | None,
    delay_run: str | None,
    a: Pixels | None,
    b: Pixels | None,
) -> xr.Dataset:
    """Calibrates from the flat run. The delays come from `source` in `delay_run`, or else in the flat run."""
    run = open_run(flat, **opening)
    second = open_run(delay_run, **{key: opening[key] for key in _OF_BOTH_RUNS}) if delay_run else run
    calibration = calibrate_tdc(run, model=model, order=order)
    return with_delays(calibration, second, source, a, b) if source else calibration


def with_delays(
    calibration: xr.Dataset, run: xr.Dataset, source: Source, a: Pixels | None = None, b: Pixels | None = None
) -> xr.Dataset:
    """Adds the pixels' delays to a calibration.

    Without `a` and `b`, the groups of a run of pairs are searched for.
    """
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
