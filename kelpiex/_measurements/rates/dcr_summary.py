"""The dark count rates of a sensor as a few numbers, with their errors."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from kelpiex._style.style import with_error

RESOLVED_HITS = 5  # a median of fewer is coarse
_N_HOTTEST = 10
_RATES = {"dcr": "Rate [1/s]", "dcr_corrected": "Without pile-up [1/s]"}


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
