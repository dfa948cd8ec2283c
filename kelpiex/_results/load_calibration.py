"""Loads a TDC calibration: one of ours, or a table of dapkel's."""

import math
import os
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, SIDE, TAPS
from kelpiex._measurements.calibration.tdc_tables import (
    DEFAULT_CODES,
    as_calibration,
    require_order,
    tap_model,
)
from kelpiex._physics.timing.clock import clock_contradiction
from kelpiex._physics.timing.code_density import Density, whole_laps
from kelpiex._physics.timing.tdc import centres, widths_between
from kelpiex._results.results import load
from kelpiex._schema.labelled import as_result
from kelpiex._util.errors import KelpieError, first_few, warn
from kelpiex._util.limits import seconds
from kelpiex._util.paths import absolute

Flags = NDArray[np.bool_]

_TOLERANCE = 0.2
_HITS_FOR_A_VOTE = 1e5  # a table does not say how many made it
_ROUNDING_PS = 1e-3


def load_calibration(
    path: str | os.PathLike[str], *, clock_period_s: float | None = None, order: str | None = None
) -> xr.Dataset:
    """Load a TDC calibration for `coincidences` and `find_pairs`.

    Args:
        path: A results file that holds one calibration, or a `.npy` table of dapkel's in ps:
            the times of all codes, (32, 32, codes), or the widths of the taps, (32, 32, 8).
        clock_period_s: The clock that the calibration is wanted for. A dense one of another clock
            is refused.
        order: The code order to give a `.npy` table: `"reference"`, as dapkel has it and by
            default, or `"linear"`. A results file has its own.

    Returns:
        A calibration, as from `calibrate_tdc`. A pixel of a `.npy` table that cannot be right, such as
        a stuck one or one in another unit, is `dead`, with a warning. So is one with eight equal
        taps among measured ones, which is how dapkel writes a dead pixel.

    Examples:
        >>> widths = np.full((32, 32, 8), 75.0)
        >>> widths[3, 4] = np.nan
        >>> np.save("widths.npy", widths)
        >>> np.argwhere(kx.load_calibration("widths.npy").dead.values).tolist()
        [[3, 4]]
    """
    if not isinstance(path, str | os.PathLike):
        raise KelpieError(f"load_calibration needs the path of a file, not a {type(path).__name__}.")
    if order is not None:
        require_order(order)
    if clock_period_s is not None:
        clock_period_s = seconds("clock_period_s", clock_period_s, 1e-9, 1e-3)
    is_table = os.fspath(path).lower().endswith(".npy")
    calibration = _from_table(path, order or "reference") if is_table else _from_results(path)
    if order not in (None, calibration.order.item()):
        raise KelpieError(
            f"{path} was calibrated in {calibration.order.item()} order. "
            f"Run calibrate_tdc with order={order!r}."
        )
    own_s = float(calibration.clock_period_s)
    if (
        clock_period_s
        and calibration.model == "dense"
        and not math.isclose(clock_period_s, own_s, rel_tol=1e-3)
    ):
        raise KelpieError(
            f"{path} is a dense table for a clock period of {own_s * 1e9:g} ns, "
            f"not {clock_period_s * 1e9:g} ns. A calibration of model='taps' fits any clock; use that."
        )
    return calibration


def _from_results(path: str | os.PathLike[str]) -> xr.Dataset:
    groups = load(path).children
    found = [name for name, group in groups.items() if group.attrs.get("analysis") == "calibrate_tdc"]
    if len(found) != 1:
        raise KelpieError(
            f"{path} holds {len(found)} calibrations among its groups ({first_few(list(groups))}). "
            "Save one calibration to a file of its own."
        )
    return as_result(groups[found[0]])


def _read_table(path: str | os.PathLike[str]) -> NDArray[np.float64]:
    try:
        # Mapped, so that the shape is checked before anything is read. It never unpickles.
        table = np.lib.format.open_memmap(os.path.expanduser(path), mode="r")
    except OSError as error:
        raise KelpieError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    except (ValueError, EOFError) as error:
        raise KelpieError(f"{path} is damaged or is no array of numbers ({error}). Save it again.") from error
    n_codes = table.shape[-1] if table.ndim == 3 and table.shape[:2] == (SIDE, SIDE) else 0
    if table.dtype.kind not in "fiu" or not (n_codes == TAPS or 2 * TAPS < n_codes <= MAX_CODE + 2 * TAPS):
        raise KelpieError(
            f"{path} holds {table.dtype} of the shape {table.shape}. "
            f"Give a table of numbers of the shape ({SIDE}, {SIDE}, codes) or ({SIDE}, {SIDE}, {TAPS})."
        )
    return np.array(table, np.float64)


def _from_table(path: str | os.PathLike[str], order: str) -> xr.Dataset:
    table = _read_table(path)
    empty = np.asarray(~_has_time(table).any(axis=-1))
    if empty.all():
        raise KelpieError(f"{path} holds no times: every pixel is zero or NaN. Calibrate again.")
    if table.shape[-1] == TAPS:
        faults = _faults_of_widths(table)
        notes = _leave_out(path, table, empty, faults, "tap widths")
        # dapkel gives a pixel that it could not measure eight equal taps. A nominal table has no others.
        equal = np.ptp(table, axis=-1) < _ROUNDING_PS
        if equal.any() and (np.ptp(table, axis=-1) >= _ROUNDING_PS).any():
            table[equal] = np.nan
            notes.append(f"{equal.sum()} pixels have eight equal taps, which stand for no measurement.")
        values = tap_model(table, DEFAULT_CODES, order)
        notes.append("The table is read as the widths in ps of the taps, by code modulo 8.")
    else:
        table = _without_padding(table)
        notes = _leave_out(path, table, empty, _faults_of_times(table, empty), "times")
        values = _from_times(path, table, order)
        notes.append(f"The clock period, {values['clock_period_s'] * 1e9:g} ns, is the table's largest time.")
        if values["favoured_order"] not in (order, "undecided"):
            notes.append(f"The codes are taken in {order} order, but the table's edge favours the other.")
    if empty.any():
        notes.append(f"{empty.sum()} pixels have no times in the table.")
    source = {"file": [0], "file_path": [absolute(path)]}
    source |= {name: [-1] for name in ("file_frames", "file_first_frame", "file_last_frame")}
    attrs = {"run": os.path.basename(path), "notes": "\n".join(notes)}
    return as_calibration(values | source | {"order": order}, attrs)


def _has_time(table: NDArray[np.float64]) -> Flags:
    return (table > 0) | (table < 0)


def _leave_out(
    path: object, table: NDArray[np.float64], empty: Flags, faults: dict[str, Flags], what: str
) -> list[str]:
    """Sets the faulty pixels to NaN and names them. Where most are faulty, so is the table."""
    notes, dead = [], empty.copy()
    for cause, flagged in faults.items():
        if (found := flagged & ~dead).any():
            dead |= found
            if 2 * (dead & ~empty).sum() > (~empty).sum():
                raise KelpieError(f"{path} does not hold {what} in ps: {cause}. Check the file and its unit.")
            pixels = first_few([tuple(pixel) for pixel in np.argwhere(found).tolist()])
            notes.append(f"{path}: the {what} of {pixels} are left out, since {cause}.")
    for note in notes:
        warn(note)
    table[dead] = np.nan
    return notes


def _faults_of_widths(table: NDArray[np.float64]) -> dict[str, Flags]:
    lap_ps = TAPS * NOMINAL_CODE_PS
    fits = (table >= 0).all(axis=-1) & (abs(table.sum(axis=-1) / lap_ps - 1) <= _TOLERANCE)
    return {
        f"they must be positive and add up to about {lap_ps:.0f} a pixel": ~fits,
        "one tap takes most of the lap, as in a stuck TDC": table.max(axis=-1) > lap_ps / 2,
    }


def _without_padding(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Drops the codes at the end that no pixel has. NaN stays past the end of a shorter pixel."""
    has_time = _has_time(table)
    lengths = (table.shape[-1] - has_time[..., ::-1].argmax(axis=-1)) * has_time.any(axis=-1)
    table[np.arange(table.shape[-1]) >= lengths[..., None]] = np.nan
    table[..., 0] = np.nan_to_num(table[..., 0])  # code 0 is no photon
    return table[..., : max(lengths.max(), 2 * TAPS)]


def _faults_of_times(table: NDArray[np.float64], empty: Flags) -> dict[str, Flags]:
    is_nan, ends = np.isnan(table), np.fmax.reduce(table, axis=-1)
    period_ps = np.median(ends[~empty])
    nominal = np.minimum(np.arange(table.shape[-1]) * NOMINAL_CODE_PS, period_ps)
    slack_ps = _TOLERANCE * period_ps + TAPS * NOMINAL_CODE_PS
    steps = np.diff(table, axis=-1)
    return {
        "some are missing": (is_nan[..., :-1] & ~is_nan[..., 1:]).any(axis=-1) | np.isinf(table).any(axis=-1),
        "they must rise with the code": (steps < -_ROUNDING_PS).any(axis=-1) | ~(steps > 0).any(axis=-1),
        "they do not end with the clock period, as in another unit": abs(ends - period_ps) > slack_ps / 10,
        f"they must rise by about {NOMINAL_CODE_PS} ps a code, unlike a stuck TDC's or the wrong clock's": (
            ((table > nominal + slack_ps) | (table < nominal - slack_ps)).any(axis=-1)
            | (steps > slack_ps / 2).any(axis=-1)
        ),
    }


def _from_times(path: object, table: NDArray[np.float64], order: str) -> dict[str, Any]:
    dead = np.asarray(np.isnan(table).all(axis=-1))
    end_ps = np.nanmax(table)
    period_s = round(end_ps) / 1e12
    steps = np.diff(table, axis=-1)
    shares = steps.sum(axis=(0, 1), where=~np.isnan(steps))
    shares /= shares.sum()
    if cause := clock_contradiction(np.rint(1e9 * shares).astype(np.int64), period_s, None):
        raise KelpieError(f"{path} was made with the wrong clock, or is not in ps: {cause}. Calibrate again.")
    widths, favoured = widths_between(table.reshape(SIDE**2, -1), "reference"), "undecided"
    if widths is not None:
        widths = np.nan_to_num(widths)
        with np.errstate(divide="ignore", invalid="ignore"):
            density = Density(whole_laps(np.rint(widths * (_HITS_FOR_A_VOTE / end_ps))))
            favoured = density.favoured_order(~dead.ravel(), table.shape[-1] - 1)
    if order == "linear":
        if widths is None:
            raise KelpieError(
                f"{path}: the times are not the middles of their codes, so they cannot be reordered. "
                "Run calibrate_tdc with order='linear'."
            )
        table = centres(widths, order).reshape(table.shape)
    table = np.where(np.isnan(table), end_ps, table)
    table[dead] = np.nan
    return {"code_time": table, "model": "dense", "clock_period_s": period_s, "favoured_order": favoured}
