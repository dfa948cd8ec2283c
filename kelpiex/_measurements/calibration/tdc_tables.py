"""Describes a calibration, and builds one from the widths or times of the codes, or from several others."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import TAPS
from kelpiex._engine.finished import distinct, joint_attrs, joint_provenance, listed, names_of, require_same
from kelpiex._engine.kind import Display, Headline, Kind, View
from kelpiex._engine.registry import register
from kelpiex._measurements.calibration import views as drawn
from kelpiex._physics.timing.code_density import nonlinearity
from kelpiex._physics.timing.tdc import centres
from kelpiex._schema.labelled import labelled
from kelpiex._schema.shared import (
    CODE,
    FILES,
    MAP,
    MODELS,
    ORDERS,
    PIXELS,
    PROVENANCE,
    with_error,
)
from kelpiex._schema.spec import Field, Migration, coordinate, parameter
from kelpiex._util.errors import KelpieError

# Any table of the tap model is extended lap by lap, so this length only serves a plot.
DEFAULT_CODES = 1 + 175 * TAPS
_CODES_NEAR_EDGE = 18  # those that have hits but no DNL, on average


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


def true_rms(name: str, mean_square: float, noise: NDArray[np.float64], n_each: int = 1) -> dict[str, float]:
    """The root of a mean square that holds no noise, and its error. `noise` is each pixel's variance."""
    mean_square = max(mean_square, 0)
    slack = math.sqrt((4 * mean_square * noise.mean() + 2 * np.mean(noise**2)) / len(noise) / n_each)
    return {
        name: math.sqrt(mean_square),
        f"{name}_error": math.sqrt(mean_square + slack) - math.sqrt(mean_square),
    }


def as_calibration(values: Mapping[str, Any], attrs: Mapping[str, str]) -> xr.Dataset:
    """Fills in what follows from `code_time`, a plain array (row, col, code)."""
    rows, cols, codes = (np.arange(size) for size in values["code_time"].shape)
    defaults = {"row": rows, "col": cols, "code": codes, "favoured_order": "undecided"}
    dead = {"dead": np.isnan(values["code_time"]).all(axis=-1)}
    no_files: dict[str, Any] = {name: [] for name in FILES}
    return labelled(CALIBRATE_TDC, defaults | no_files | dict(values) | dead, attrs)


def average_calibrations(calibrations: Sequence[xr.Dataset]) -> xr.Dataset:
    """Average the tables of several SPADs, for a program such as `ORT` that does not say which fired.

    Args:
        calibrations: Calibrations of one model and order, without delays. Dense ones need one clock.

    Returns:
        A calibration with the mean times. A pixel that is dead in some takes the mean of the rest.

    Examples:
        >>> for width in (74.0, 76.0):
        ...     np.save(f"taps{width}.npy", np.full((32, 32, 8), width))
        >>> tables = [kx.load_calibration(f"taps{width}.npy") for width in (74.0, 76.0)]
        >>> float(kx.average_calibrations(tables).lap.mean())
        600.0
    """
    each = listed(calibrations, "average_calibrations", "calibrate_tdc")
    first = each[0]
    same = ["model", "order", *(["clock_period_s"] if first.model == "dense" else [])]
    require_same(each, same, "Average calibrations that were made alike.")
    if any("delay" in one for one in each):
        raise KelpieError(
            f"{names_of(each)}: some hold pixel delays. Average first, then run calibrate_delays."
        )
    if not all(np.array_equal(one[dim], first[dim]) for one in each for dim in ("row", "col")):
        raise KelpieError(f"{names_of(each)} hold different pixels. Select the same rows and columns of all.")

    def mean(tables: list[xr.Variable]) -> Any:
        return (
            xr.Variable.concat(tables, "calibration").mean("calibration").transpose("row", "col", ...).values
        )

    n_codes = max(one.sizes["code"] for one in each)
    if first.model == "taps":
        values = tap_model(mean([one.tap_width.variable for one in each]), n_codes, first.order.item())
    else:
        # Past its edge, a dense table stays at the end of the period.
        tables = [
            one.code_time.variable.pad(code=(0, n_codes - one.sizes["code"]), mode="edge") for one in each
        ]
        values = {"code_time": mean(tables), "model": "dense"}
    n_dead = np.sum([one.dead.transpose("row", "col").values for one in each], axis=0)
    if all("code_time_error" in one for one in each):
        variance = mean([one.code_time_error.variable**2 for one in each])
        values["code_time_error"] = np.sqrt(variance / np.maximum(len(each) - n_dead, 1))
    notes = [f"This is the mean of {len(each)} calibrations."]
    if partly := ((n_dead > 0) & (n_dead < len(each))).sum():
        notes.append(f"{partly} pixels are dead in some of them, and take the mean of the others.")
    decided = set(distinct(each, "favoured_order")) - {"undecided"}
    values |= {
        "favoured_order": decided.pop() if len(decided) == 1 else "undecided",
        "order": first.order.item(),
    }
    values |= {"row": first.row.values, "col": first.col.values}
    return as_calibration(values | joint_provenance(each), joint_attrs(each, *notes))


def _from_version_1(old: xr.Dataset) -> dict[str, Any]:
    """Takes the counting noise out of the stored DNL. The times stay as they are."""
    if "dnl_uncorrected" not in old:
        return {}
    bare = old.dnl_uncorrected.transpose(*MAP, "code").values
    hits = old.hits.transpose(*MAP).values.ravel()
    with np.errstate(divide="ignore", invalid="ignore"):
        flat = bare.reshape(len(hits), -1)
        found = nonlinearity(
            flat, hits / (np.isfinite(flat).sum(axis=1) + _CODES_NEAR_EDGE), old.order.item()
        )
    return {name: each.reshape(*bare.shape[:2], *each.shape[1:]) for name, each in found.items()}


def _measured(dims: tuple[str, ...], long_name: str) -> Field:
    return Field("float64", dims, long_name, optional="measured")


CALIBRATE_TDC = register(
    Kind(
        name="calibrate_tdc",
        fields={
            "code_time": Field(
                "float64", (*MAP, "code"), "time of the code, without the pixel's delay", "ps"
            ),
            "dead": Field("bool", MAP, "pixel without times"),
            "favoured_order": Field(
                (*ORDERS, "undecided"), (), "code order that the histogram's edge favours"
            ),
            "tap_width": Field("float64", (*MAP, "tap"), "width of the tap", "ps", optional="taps"),
            "lap": Field("float64", MAP, "time of one lap of the ring", "ps", optional="taps"),
            "tap": coordinate("int64", ("tap",), "code modulo 8", optional="taps"),
            "hits": Field("int64", MAP, "hits", optional="measured"),
            "code_time_error": Field("float64", MAP, "largest error of a time", "ps", optional="error"),
            "dnl": _measured((*MAP, "code"), "width over the mean width, less 1"),
            "dnl_error": _measured(MAP, "error of a code's DNL"),
            "inl": _measured((*MAP, "code"), "running sum of the DNL, in codes"),
            "dnl_uncorrected": _measured((*MAP, "code"), "hits over their mean, less 1, with counting noise"),
            "inl_uncorrected": _measured((*MAP, "code"), "running sum of that"),
            "delay": Field("float64", MAP, "delay of the pixel", "ps", optional="delays"),
            "delay_error": Field("float64", MAP, "error of the delay", "ps", optional="delays"),
            "delay_group": Field("int64", MAP, "set of pixels that pairs connect, or -1", optional="delays"),
            "model": parameter(MODELS, "model"),
            "order": parameter(ORDERS, "code order"),
        }
        | with_error("mean_code_width", "mean width of a code", "ps", optional="summary")
        | with_error("lap_spread", "relative rms of the pixels' laps", optional="summary")
        | with_error("rms_dnl", "rms of the DNL, in codes", optional="summary")
        | with_error("rms_delay", "rms of the pixels' delays", "ps", optional="delay_summary")
        | CODE
        | {dim: PIXELS[dim] for dim in MAP}
        | PROVENANCE,
        relations={
            "dead pixels, and no others, have no times": lambda r: (
                r.code_time.isnull().all("code") == r.dead
            ).all()
        },
        migration=Migration(
            renamed={"dnl": "dnl_uncorrected", "inl": "inl_uncorrected"}, derive=_from_version_1
        ),
        display=Display(
            views={
                "dnl": View(drawn.dnl, "DNL", lambda result: "dnl" in result),
                "inl": View(drawn.inl, "INL", lambda result: "inl" in result),
                "taps": View(drawn.taps, suits=lambda result: "tap_width" in result),
                "lap": View(drawn.lap_map, suits=lambda result: "lap" in result),
                "delay": View(drawn.delay_map, "Pixel delays", lambda result: "delay" in result),
                "times": View(drawn.code_times, "Code times", unless=("calibrate_tdc", "dnl")),
            },
            title="TDC",
            headlines={
                "code_width": Headline("mean_code_width", "Code width"),
                "lap_spread": Headline("lap_spread", "Lap spread", percent=True),
                "rms_dnl": Headline(
                    "rms_dnl", "DNL (rms)", percent=True, meaning="DNL is in per cent of a code."
                ),
                "rms_delay": Headline("rms_delay", "Pixel delays (rms)"),
            },
        ),
    )
)
