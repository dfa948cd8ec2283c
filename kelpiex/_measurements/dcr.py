"""Dark count rate."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.measurement import Measurement, evaluate
from kelpiex._errors import KelpieError
from kelpiex._measurements.hitmap import hit_sum, without_masked

HOT_FACTOR = 10
_MANY = 1000
_ONE_SIGMA_TAIL = 0.15865525393145707


def dcr(ds: xr.Dataset, *, drop_idle: bool = False) -> xr.Dataset:
    """Measure each pixel's dark count rate: hits over `n_frames * shutter_s`.

    Args:
        ds: A dark run whose `shutter_s` is known.
        drop_idle: Leaves idle frames out of the live time. A truly dark frame may look idle too,
            and then this inflates the rate.

    Returns:
        A lazy result with `dcr`, `dcr_error`, the exact 68 % interval `dcr_lower` to `dcr_upper`,
        `hot` (above ten times the median), `median_dcr`, `mean_dcr` and `hot_fraction`.
        The median moves in steps of one hit, so it is coarse where most pixels have few.
        Timestamps add `dcr_corrected`, which allows for the one photon that a frame can hold.

    Raises:
        KelpieError: `shutter_s` is unknown or 0.
    """
    frames = frames_of(ds)
    return evaluate(frames, [plan_dcr(frames, drop_idle=drop_idle)])[0]


def plan_dcr(frames: Frames, *, drop_idle: bool = False) -> Measurement:
    shutter_s = frames.settings["shutter_s"]
    if not (shutter_s and shutter_s > 0):
        raise KelpieError(
            f"{frames.name}: shutter_s is unknown or 0, so there is no live time for a dark count rate. "
            "Open the run with shutter_s= (--shutter)."
        )
    return Measurement(
        "dcr",
        [hit_sum(frames, drop_idle=drop_idle)],
        partial(finish_dcr, masked=frames.masked, shutter_s=shutter_s, timestamps=frames.is_timestamps),
        frames.pixels | {"drop_idle": drop_idle},
        optional=["timestamps" if frames.is_timestamps else "counts"],
    )


def finish_dcr(
    sums: xr.Dataset, *, masked: xr.DataArray, shutter_s: float, timestamps: bool
) -> dict[str, Any]:
    values: dict[str, Any] = without_masked(sums, masked)
    hits, n_frames = values["hits"], values["n_frames"].where(values["n_frames"] > 0)
    live_s = n_frames * shutter_s
    rate = hits / live_s
    if timestamps:
        # A frame holds one hit or none: binomial errors and the Clopper-Pearson interval.
        misses = n_frames - hits
        error = np.sqrt(hits * misses / n_frames) / live_s
        lower = hits.copy(data=_binomial_lower_limit(hits.values, n_frames.values))
        upper = n_frames - _binomial_lower_limit(misses.values, n_frames.values)
        survival = (misses / n_frames).where(misses > 0)
        values |= {
            "dcr_corrected": abs(np.log(survival)) / shutter_s,
            "dcr_corrected_error": error / survival,
        }
    else:
        # Poisson errors and the Garwood interval.
        error = np.sqrt(hits) / live_s
        lower = special.gammaincinv(hits, _ONE_SIGMA_TAIL)
        upper = special.gammaincinv(hits + 1, 1 - _ONE_SIGMA_TAIL)

    observed = rate.values[~np.isnan(rate.values)]
    hot = is_hot(values.get("dcr_corrected", rate).fillna(rate * np.inf), live_s)
    return values | {
        "dcr": rate,
        "dcr_error": error,
        "dcr_lower": lower.where(hits > 0, 0) / live_s,
        "dcr_upper": upper / live_s,
        "hot": hot,
        "median_dcr": np.median(observed) if observed.size else np.nan,
        "mean_dcr": observed.sum() / np.float64(observed.size),
        "hot_fraction": hot.values.sum() / np.float64(observed.size),
    }


def _binomial_lower_limit(successes: NDArray[Any], trials: NDArray[Any]) -> NDArray[np.float64]:
    """Clopper and Pearson's, in counts. It is slow at many, where Wilson's is within 0.001 sigma of it."""
    shifted = successes - 0.5
    limit = (successes - np.sqrt(shifted * (1 - shifted / trials) + 0.25)) / (1 + 1 / trials)
    few = np.minimum(successes, trials - successes) < _MANY
    limit[few] = trials[few] * special.betaincinv(
        successes[few], (trials - successes)[few] + 1, _ONE_SIGMA_TAIL
    )
    return np.where(successes > 0, limit, 0)


def is_hot(rate: xr.Variable, exposure: xr.Variable) -> xr.Variable:
    """Above ten times the median. Where that is under one count, a few counts are not yet hot."""
    observed = rate.values[~np.isnan(rate.values)]
    median = np.median(observed) if observed.size else np.nan
    return (rate > HOT_FACTOR * median) & (rate * exposure > HOT_FACTOR)
