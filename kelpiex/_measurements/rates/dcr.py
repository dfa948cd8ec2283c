"""Measures each pixel's dark count rate, and sums the sensor up in a few numbers."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, Situation, View, always
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.rates import views as rates
from kelpiex._measurements.rates.hitmap import HITMAP
from kelpiex._schema.shared import (
    HITS,
    MAP,
    PIXELS,
    PROVENANCE,
)
from kelpiex._schema.spec import Field, close
from kelpiex._style import maps
from kelpiex._style.style import with_error

HOT_FACTOR = 10
NO_SHUTTER = "shutter_s is unknown or 0, so there is no live time. Give it with shutter_s= (--shutter)."
_MANY = 1000
RESOLVED_HITS = 5  # a median of fewer is coarse
_N_HOTTEST = 10
_RATES = {"dcr": "Rate [1/s]", "dcr_corrected": "Without pile-up [1/s]"}
_ONE_SIGMA_TAIL = 0.15865525393145707


def dcr(ds: xr.Dataset, *, drop_idle: bool = False) -> xr.Dataset:
    """Measure each pixel's dark count rate: hits over `n_frames * shutter_s`.

    Args:
        ds: A dark run whose `shutter_s` is known.
        drop_idle: Leaves idle frames out of the live time. A truly dark frame may look idle too,
            and then this inflates the rate.

    Returns:
        A lazy result with `dcr`, `dcr_error`, the exact 68 % interval `dcr_lower` to `dcr_upper`,
        `hot` (above ten times the median), `median_dcr`, `mean_dcr` and `hot_fraction`, each of
        these three with its `_error`. The median moves in steps of one hit, so it is coarse where
        most pixels have few. Timestamps add `dcr_corrected`, which allows for the one photon that a
        frame can hold.

    Raises:
        KelpieError: `shutter_s` is unknown or 0.

    Examples:
        >>> result = kx.dcr(kx.open_run("demo/raw/dark", program="S0C")).compute()
        >>> print(f"{result.median_dcr:.0f} +- {result.median_dcr_error:.1f} /s")
        112 +- 1.2 /s
    """
    return measure(DCR, ds, drop_idle=drop_idle)


def _needs(run: Situation) -> str | None:
    return None if (run.settings["shutter_s"] or 0) > 0 else NO_SHUTTER


def _plan(frames: Frames, *, drop_idle: bool = False) -> Plan:
    return Plan(
        [hit_sum(frames, drop_idle=drop_idle)],
        frames.pixels | {"drop_idle": drop_idle},
        optional=["timestamps" if frames.is_timestamps else "counts", "errors"],
    )


def _derive(r: xr.Dataset) -> xr.Dataset:
    # As Variables, they need no aligning at each step, which would take as long as reading ten files.
    hits, shutter_s = r.hits.variable, float(r.shutter_s)
    n_frames = r.n_frames.variable.where(r.n_frames.variable > 0)
    live_s = n_frames * shutter_s
    rate = corrected = hits / live_s
    if "saturated_frames" in r:
        # Counts have Poisson errors and the Garwood interval.
        error = np.sqrt(hits) / live_s
        lower = special.gammaincinv(hits, _ONE_SIGMA_TAIL)
        upper = special.gammaincinv(hits + 1, 1 - _ONE_SIGMA_TAIL)
    else:
        # A frame holds one timestamp or none: binomial errors and the Clopper-Pearson interval.
        misses = n_frames - hits
        error = np.sqrt(hits * misses / n_frames) / live_s
        lower = hits.copy(data=_binomial_lower_limit(hits.values, n_frames.values))
        upper = n_frames - _binomial_lower_limit(misses.values, n_frames.values)
        survival = (misses / n_frames).where(misses > 0)
        corrected = abs(np.log(survival)) / shutter_s
        r = r.assign(dcr_corrected=corrected, dcr_corrected_error=error / survival)

    hot = is_hot(corrected.fillna(rate * np.inf), live_s)
    return r.assign(
        dcr=rate,
        dcr_error=error,
        dcr_lower=lower.where(hits > 0, 0) / live_s,
        dcr_upper=upper / live_s,
        hot=hot,
    ).assign(summarised(rate, error, live_s, hot))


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


def summarised(rate: Any, error: Any, live_s: Any, hot: Any) -> dict[str, float]:
    """Of the pixels whose rate is not NaN. The errors of the rates are those of counting on this sensor."""
    seen = ~np.isnan(np.asarray(rate))
    if not seen.any():
        names = ("median_dcr", "mean_dcr", "hot_fraction")
        return {name + suffix: np.nan for name in names for suffix in ("", "_error")}
    rate, error, live_s = (np.asarray(each)[seen] for each in (rate, error, live_s))
    one_hit, share = 1 / np.median(live_s), np.sum(np.asarray(hot)) / rate.size
    return {
        "median_dcr": float(np.median(rate)),
        "median_dcr_error": _error_of_median(rate, error, one_hit),
        "mean_dcr": rate.sum() / rate.size,
        # No hit at all is not a certain zero: it gets the error of one.
        "mean_dcr_error": max(np.sqrt((error**2).sum()), one_hit) / rate.size,
        "hot_fraction": share,
        "hot_fraction_error": np.sqrt(max(share * (1 - share), 1 / rate.size) / rate.size),
    }


def _error_of_median(rate: NDArray[np.float64], error: NDArray[np.float64], one_hit: float) -> float:
    """The root of the number of pixels that noise takes across the median, over their density there."""
    distance = rate - np.median(rate)
    noise = max(error[np.argmin(abs(distance))], one_hit)
    spread = np.sqrt(special.ndtr(-abs(distance) / noise).sum())
    width = max(noise / 2, one_hit)
    density = np.exp(-((distance / width) ** 2) / 2).sum() / np.sqrt(2 * np.pi) * noise / width
    # The median is never noisier than its own pixel. Its steps of one hit add a third of a hit.
    return float(np.hypot(noise * (spread / density if spread < density else 1), one_hit / 3))


def coarseness(result: xr.Dataset) -> str:
    hits = result["hits"].values[result["n_frames"].values > 0]
    return "coarse" if hits.size and np.median(hits) < RESOLVED_HITS else ""


def hottest_pixels(result: xr.Dataset) -> pd.DataFrame:
    rates = {name: heading for name, heading in _RATES.items() if name in result}
    names = [*rates, *(f"{name}_error" for name in rates), "hot"]
    pixels = result[names].reset_coords(drop=True).to_dataframe(["row", "col"])
    hottest = pixels[pixels["dcr"] > 0].nlargest(_N_HOTTEST, "dcr").reset_index()
    return pd.DataFrame(
        {
            "Row": hottest["row"],
            "Column": hottest["col"],
            **{
                heading: list(map(_rate_text, hottest[name], hottest[f"{name}_error"]))
                for name, heading in rates.items()
            },
            "Hot": np.where(hottest["hot"], "yes", "no"),
        }
    )


def _rate_text(rate: float, error: float) -> str:
    return "fires in every frame" if np.isnan(rate) else with_error(rate, error)


DCR = register(
    Kind(
        name="dcr",
        rank=10,
        fields=HITS
        | {
            "dcr": Field("float64", MAP, "dark count rate", "1/s"),
            "dcr_error": Field("float64", MAP, "error of the dark count rate", "1/s"),
            "dcr_lower": Field("float64", MAP, "lower end of the 68 % interval", "1/s"),
            "dcr_upper": Field("float64", MAP, "upper end of the 68 % interval", "1/s"),
            "dcr_corrected": Field(
                "float64", MAP, "dark count rate without pile-up", "1/s", optional="timestamps"
            ),
            "dcr_corrected_error": Field(
                "float64", MAP, "error of the corrected rate", "1/s", optional="timestamps"
            ),
            "hot": Field("bool", MAP, "hot pixel"),
            "median_dcr": Field("float64", (), "median dark count rate", "1/s"),
            "mean_dcr": Field("float64", (), "mean dark count rate", "1/s"),
            "hot_fraction": Field("float64", (), "share of hot pixels"),
            "median_dcr_error": Field("float64", (), "error of the median rate", "1/s", optional="errors"),
            "mean_dcr_error": Field("float64", (), "error of the mean rate", "1/s", optional="errors"),
            "hot_fraction_error": Field("float64", (), "error of the share of hot pixels", optional="errors"),
        }
        | PIXELS
        | PROVENANCE,
        relations={
            "hits and n_frames are not negative": HITMAP.relations["hits and n_frames are not negative"],
            "dcr is hits / (n_frames * shutter_s)": lambda r: close(
                r.dcr, r.hits / (r.n_frames * r.shutter_s)
            ),
            "dcr lies in its interval": lambda r: not ((r.dcr < r.dcr_lower) | (r.dcr > r.dcr_upper)).any(),
        },
        computation=Computation(plan=_plan, derive=_derive, needs=_needs),
        choice=Choice(by_default=always, recipe_keys={"drop_idle": "drop_idle"}),
        display=Display(
            views={
                "map": View(maps.dcr_map, "Dark count rate"),
                "distribution": View(rates.dcr_distribution, "Dark count rate, sorted"),
            },
            headlines={
                "median_dcr": Headline(
                    "median_dcr",
                    "Median DCR",
                    scanned=True,
                    meaning=f"A median of under {RESOLVED_HITS} hits a pixel is marked as coarse.",
                    qualifier=coarseness,
                ),
                "mean_dcr": Headline("mean_dcr", "Mean DCR"),
                "hot_fraction": Headline("hot_fraction", "Hot pixels", percent=True),
            },
            title="Dark counts",
            listings={"Hottest pixels": hottest_pixels},
            lighting="dark",
        ),
    )
)
