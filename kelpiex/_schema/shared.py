"""The datasets that several kinds of result have."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kelpiex._schema.spec import Field, coordinate, parameter

MAP = ("row", "col")
PAIR = ("pair",)
FILE = ("file",)
MODELS = ("taps", "dense")
ORDERS = ("reference", "linear")
VERDICTS = ("pass", "skip", "warn", "fail")

SETTINGS = {
    "program": parameter("text", "program"),
    "shutter_s": parameter("float64", "open shutter time", "s"),
    "frame_period_s": parameter("float64", "frame period", "s"),
    "clock_period_s": parameter("float64", "reference clock period", "s"),
    "bias_voltage_v": parameter("float64", "bias voltage", "V"),
    "run_number": parameter("int64", "run number"),
    "start_time": parameter("time", "start of the run (UTC)"),
    "readout_mode": parameter(("full_frame", "windowed"), "readout mode"),
    "time_reversed": parameter("bool", "a larger code is an earlier photon"),
}
FILES = {
    "file": coordinate("int64", FILE, "file"),
    "file_path": coordinate("text", FILE, "path of the file"),
    "file_frames": coordinate("int64", FILE, "frames used"),
    "file_first_frame": coordinate("int64", FILE, "first frame used"),
    "file_last_frame": coordinate("int64", FILE, "last frame used"),
}
PIXELS = {
    "row": coordinate("int64", ("row",), "row", "pixel"),
    "col": coordinate("int64", ("col",), "column", "pixel"),
    "masked": coordinate("bool", MAP, "masked pixel"),
}
PAIRS = {
    "pair": coordinate("int64", PAIR, "pixel pair"),
    "row_a": coordinate("int64", PAIR, "row of pixel A", "pixel"),
    "col_a": coordinate("int64", PAIR, "column of pixel A", "pixel"),
    "row_b": coordinate("int64", PAIR, "row of pixel B", "pixel"),
    "col_b": coordinate("int64", PAIR, "column of pixel B", "pixel"),
}
CODE = {"code": coordinate("int64", ("code",), "TDC code")}
DELTA = {
    "delta": coordinate(
        "float64", ("delta",), "time difference", "ps", attrs={"convention": "t_B - t_A at the bin's centre"}
    )
}
CALIBRATION_USED = {
    "calibration_id": parameter("text", "hash of the calibration's table"),
    "calibration_model": parameter(MODELS, "model of the calibration"),
    "calibration_order": parameter(ORDERS, "code order of the calibration"),
    "calibration_nominal": parameter("bool", "the calibration gives all pixels one lap", optional="nominal"),
}
HITS = {
    "hits": Field("int64", MAP, "hits", adds=True),
    "n_frames": Field("int64", MAP, "frames observed", adds=True),
    "idle_frames": Field("int64", (), "idle frames", adds=True),
    "saturated_frames": Field("int64", MAP, "frames with a saturated counter", optional="counts", adds=True),
    "drop_idle": parameter("bool", "idle frames are left out"),
}
# What the read of the frames found. A result of format 1 has none of it.
CHECKED = {
    # As a data variable, text would break arithmetic on a result. As a scalar coordinate, it would go with
    # each variable, and xarray would read two lazy results to compare it. So it has a dimension of length 1.
    "nan_reason": coordinate("text", ("reason",), "why a value is NaN or only a bound", optional="reasons"),
    "idle_frames_left_out": Field("int64", (), "idle frames left out", optional="checked", adds=True),
    "garbage_frames": Field("int64", (), "garbage frames left out", optional="checked", adds=True),
}
PROVENANCE = SETTINGS | FILES | CHECKED


def error_of(name: str) -> str:
    """The name of a variable's error. That of `x_uncorrected` is the uncorrected `x_error`."""
    plain = name.removesuffix("_uncorrected")
    return f"{plain}_error{name[len(plain) :]}"


def statistical_error_of(name: str) -> str:
    """The name of the part of a variable's error that is independent from run to run.

    The rest, in quadrature, covers open questions about the camera, and moves all runs the same way.
    """
    return f"{name}_statistical_error"


def statistical_errors(fields: Mapping[str, Field], *names: str) -> dict[str, Field]:
    """The fields for those parts. Results of earlier releases lack them."""
    return {
        statistical_error_of(name): replace(
            fields[error_of(name)], long_name=f"statistical error of {name}", optional="statistical"
        )
        for name in names
    }


def shared_part(error: Any, statistical: Any) -> Any:
    """What an error holds beside its statistical part."""
    return np.sqrt(np.maximum(error**2 - statistical**2, 0))


def uncorrected(*names: str) -> dict[str, str]:
    """The names under which these values of format 1, and their errors, are kept."""
    return {stored: f"{stored}_uncorrected" for name in names for stored in (name, error_of(name))}


def with_error(
    name: str, long_name: str, units: str | None = None, *, dims: tuple[str, ...] = (), **more: Any
) -> dict[str, Field]:
    return {
        name: Field("float64", dims, long_name, units, **more),
        error_of(name): Field("float64", dims, f"error of the {long_name}", units, **more),
    }
