"""Describes a calibration, and builds one from the widths or times of the codes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import TAPS
from kelpiex._engine.kind import Display, Kind, View
from kelpiex._engine.registry import register
from kelpiex._measurements.calibration import views as drawn
from kelpiex._physics.tdc import centres
from kelpiex._schema.labelled import labelled
from kelpiex._schema.shared import (
    CODE,
    FILES,
    MAP,
    MODELS,
    ORDERS,
    PIXELS,
    PROVENANCE,
)
from kelpiex._schema.spec import Field, coordinate, parameter
from kelpiex._util.errors import KelpieError

# Any table of the tap model is extended lap by lap, so this length only serves a plot.
DEFAULT_CODES = 1 + 175 * TAPS


def require_order(order: object) -> None:
    if order not in ORDERS:
        raise KelpieError(f"order is {order!r}. Use 'reference' or 'linear'.")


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
    return labelled(CALIBRATE_TDC, defaults | no_files | dict(values) | dead, attrs)


CALIBRATE_TDC = register(
    Kind(
        name="calibrate_tdc",
        fields={
            "code_time": Field("float64", (*MAP, "code"), "time of the code, less the pixel's delay", "ps"),
            "dead": Field("bool", MAP, "pixel without times"),
            "favoured_order": Field(
                (*ORDERS, "undecided"), (), "code order that the histogram's edge favours"
            ),
            "tap_width": Field("float64", (*MAP, "tap"), "width of the tap", "ps", optional="taps"),
            "lap": Field("float64", MAP, "time of one lap of the ring", "ps", optional="taps"),
            "tap": coordinate("int64", ("tap",), "code modulo 8", optional="taps"),
            "hits": Field("int64", MAP, "hits", optional="measured"),
            "dnl": Field("float64", (*MAP, "code"), "width over the mean width, less 1", optional="measured"),
            "inl": Field("float64", (*MAP, "code"), "running sum of the DNL, in codes", optional="measured"),
            "delay": Field("float64", MAP, "delay of the pixel", "ps", optional="delays"),
            "delay_error": Field("float64", MAP, "error of the delay", "ps", optional="delays"),
            "delay_group": Field("int64", MAP, "set of pixels that pairs connect, or -1", optional="delays"),
            "model": parameter(MODELS, "model"),
            "order": parameter(ORDERS, "code order"),
        }
        | CODE
        | {dim: PIXELS[dim] for dim in MAP}
        | PROVENANCE,
        relations={
            "dead pixels, and no others, have no times": lambda r: (
                r.code_time.isnull().all("code") == r.dead
            ).all()
        },
        display=Display(
            views={
                "dnl": View(drawn.dnl, "DNL", lambda result: "dnl" in result),
                "inl": View(drawn.inl, "INL", lambda result: "inl" in result),
                "taps": View(drawn.taps, suits=lambda result: "tap_width" in result),
                "lap": View(drawn.lap_map, suits=lambda result: "lap" in result),
                "delay": View(drawn.delay_map, "Pixel delays", lambda result: "delay" in result),
                "times": View(drawn.code_times, "Code times", unless=("calibrate_tdc", "dnl")),
            }
        ),
    )
)
