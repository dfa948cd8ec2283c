"""From the widths of codes to their times, and from those to a calibration."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._errors import KelpieError
from kelpiex._layout.labelled import labelled
from kelpiex._layout.results import FILES, ORDERS
from kelpiex._raw.frame import TAPS

GROUP = TAPS // 2  # the two orders differ within each group of this many codes, from code 1
# Any table of the tap model is extended lap by lap, so this length only serves a plot.
DEFAULT_CODES = 1 + 175 * TAPS


def require_order(order: object) -> None:
    if order not in ORDERS:
        raise KelpieError(f"order is {order!r}. Use 'reference' or 'linear'.")


def running_sum(values: NDArray[Any], order: str) -> NDArray[Any]:
    """For each code of the last axis, the sum over it and the codes that come before it in time."""
    if order == "reference":
        return np.asarray(values.cumsum(axis=-1))
    n_codes = values.shape[-1]
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -(n_codes - 1) % GROUP)])
    # Reversing each group is its own inverse.
    in_time = np.concatenate([[0], np.arange(1, padded.shape[-1]).reshape(-1, GROUP)[:, ::-1].ravel()])
    return np.asarray(padded[..., in_time].cumsum(axis=-1)[..., in_time[:n_codes]])


def centres(widths: NDArray[Any], order: str) -> NDArray[np.float64]:
    """The middle of each code, when the codes of the last axis lie end to end."""
    return np.asarray(running_sum(widths, order) - widths / 2)


def tap_model(tap_width: NDArray[np.float64], n_codes: int, order: str) -> dict[str, Any]:
    """The variables of a calibration, from widths (row, col, code mod 8)."""
    first_lap = np.concatenate([0 * tap_width[..., :1], np.roll(tap_width, -1, axis=-1)], axis=-1)
    lap = tap_width.sum(axis=-1)
    laps, tap = np.divmod(np.arange(n_codes) - 1, TAPS)
    code_time = centres(first_lap, order)[..., 1 + tap] + laps * lap[..., None]
    code_time[..., 0] = 0 * lap
    return {
        "code_time": code_time,
        "tap_width": tap_width,
        "lap": lap,
        "tap": np.arange(TAPS),
        "model": "taps",
    }


def as_calibration(values: Mapping[str, Any], attrs: Mapping[str, str]) -> xr.Dataset:
    """Fills in what follows from `code_time`, a plain array (row, col, code)."""
    rows, cols, codes = (np.arange(size) for size in values["code_time"].shape)
    defaults = {"row": rows, "col": cols, "code": codes, "favoured_order": "undecided"}
    dead = {"dead": np.isnan(values["code_time"]).all(axis=-1)}
    no_files: dict[str, Any] = {name: [] for name in FILES}
    return labelled("calibrate_tdc", defaults | no_files | dict(values) | dead, attrs)
