"""Simulates the demo's small campaign, and writes its recipe."""

import os
import shutil
from pathlib import Path
from typing import Any

import xarray as xr

import kelpiex as kx
from kelpiex._camera.replay import BLOCK
from kelpiex._hdf5.publish import publishing
from kelpiex._report.page import ABOUT_NAME
from kelpiex._simulator.sensor import MEDIAN_DCR
from kelpiex._simulator.simulate import SPOT_A, SPOT_B, simulate
from kelpiex._tools.calibrate_runs import with_delays
from kelpiex._util.errors import KelpieError

CALIBRATION = "calibration.h5"
_FIRST_LINE = "# The recipe of `kelpiex demo`. All its data is simulated."
RECIPE = f"""{_FIRST_LINE}

[defaults]
compress = true
scan = {{ board = "simulated" }}

[[runs]]
match = "bias_scan/*"
scan_from_name = "DCR_{{bias_v}}V"
is_dark = true

[[runs]]
match = "pairs/SPDC_ORT"
clock = "10MHz"
find_pairs = true
analyses = ["dcr", "drift", "code_histogram", "coincidences", "pair_statistics", "explain_peak"]

[[runs]]
match = "pairs/*"
options.pair_statistics.dark = "calibration/DARK_ORT"

[[runs]]
match = "dark/*"
is_dark = true

# These serve the other runs. calibration.h5 was made from two of them:
# kelpiex calibrate raw/calibration --prefix FLAT --clock 50MHz --out calibration.h5
#     --laser "raw/calibration/LASER_*.bin"
[[runs]]
match = "calibration/*"
skip = true
clock = "50MHz"

[[runs]]
match = "power_scan/*"
scan_from_name = "SOURCE_{{power_mw}}mW"
clock = "50MHz"
calibration = "{CALIBRATION}"
a = {[list(pixel) for pixel in SPOT_A]}
b = {[list(pixel) for pixel in SPOT_B]}
wrap = true
analyses = ["coincidences", "pair_statistics"]
options.pair_statistics.dark = "calibration/DARK_ORT"

[[runs]]
match = "imaging/*"
clock = "50MHz"
calibration = "{CALIBRATION}"
analyses = ["joint_distribution"]
options.joint_distribution.crosstalk = "calibration/DARK_ORT"
"""
ABOUT = (
    "All data on this page is simulated. It comes from kelpiex demo, and says nothing about a real camera.\n"
    "The power scan shows a source of photon pairs through a calibration, and pairs/SPDC_ORT a wider peak "
    "without one, and why it is wide. The far-field run gives the correlation image."
)

_REAL_WIDTH = {"jitter_s": 500e-12}  # a real calibrated peak had a sigma of 714 ps
_ONE_BLOCK = {"n_files": 1, "nframes": BLOCK}
_DARK = _ONE_BLOCK | {"shutter_s": 100e-6}
# A fast clock has few codes, so that a short run calibrates them well.
_FAST_CLOCK: dict[str, Any] = {"clock_period_s": 20e-9}
_SHORT = _FAST_CLOCK | {"n_files": 1, "tail": False, "shutter_s": 200e-9}
_PAIRS = _SHORT | {"nframes": 8000, "efficiency": 0.3}
# For each folder: the arguments of `simulate` for each of its runs.
CAMPAIGN: dict[str, list[dict[str, Any]]] = {
    "dark": [_DARK | {"prefix": "DCR_22V", "program": f"S{spad}C"} for spad in range(4)],
    "bias_scan": [
        _DARK
        | {"prefix": f"DCR_{volts}V", "program": "S0C", "bias_voltage_v": volts, "seed": 1}
        | {"median_dcr": MEDIAN_DCR * 1.4 ** (volts - 22)}
        for volts in range(19, 24)
    ],
    "crosstalk": [
        _ONE_BLOCK | {"prefix": "CT", "program": kind + direction, "crosstalk": chance, "shutter_s": 20e-6}
        for direction, chance in (("S0S1", 0.012), ("S0S2", 0.004), ("S0S3", 0.010))
        for kind in ("coinc", "OR")
    ],
    "pairs": [
        {"prefix": "SPDC", "program": "ORT", "n_files": 4, "pairs_per_frame": 1.0, "light": 0.01}
        | _REAL_WIDTH
    ],
    "calibration": [
        _SHORT | {"prefix": "FLAT", "nframes": 40_000, "light": 0.09},
        _SHORT | {"prefix": "LASER", "pulse_period_s": 20e-9, "nframes": 3000, "light": 0.08},
        _SHORT | {"prefix": "DARK", "nframes": 4000, "shutter_s": 4e-6},
    ],
    "power_scan": [
        _PAIRS | {"prefix": f"SOURCE_{power}mW", "pairs_per_frame": power / 4} for power in (1, 2, 4)
    ],
    "imaging": [_PAIRS | {"prefix": "FAR_FIELD", "pair_field": "far", "pairs_per_frame": 8.0}],
}


def make_campaign(folder: Path) -> None:
    """Adds what is missing of the runs, the recipe and the calibration, and leaves the rest as it is."""
    raw, recipe, results, calibration = (
        folder / name for name in ("raw", "recipe.toml", "results", CALIBRATION)
    )
    try:
        written = recipe.read_text("utf-8", "replace") if recipe.is_file() else ""
        taken = [path for path in (recipe, raw, results, calibration) if os.path.lexists(path)]
        if taken and _FIRST_LINE not in written:
            raise KelpieError(f"{taken[0]} is not the demo's, and is left alone. Choose a new folder.")
        if not written:
            _write(recipe, RECIPE.encode())
        for name, runs in CAMPAIGN.items():
            if not (raw / name).exists():
                # An interrupted demo must not leave a run that is cut short.
                partial = raw / f".{name}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                for arguments in runs:
                    simulate(partial, **arguments)
                partial.rename(raw / name)
        if not calibration.exists():
            kx.save(calibration, _calibrate(raw / "calibration"), compress=True)
        for name, content in {CALIBRATION: calibration.read_bytes(), ABOUT_NAME: ABOUT.encode()}.items():
            if not (results / name).exists():
                _write(results / name, content)  # for the report to show
    except OSError as error:
        raise KelpieError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error


def _calibrate(folder: Path) -> xr.Dataset:
    flat, laser = (kx.open_run(folder, prefix=prefix, **_FAST_CLOCK) for prefix in ("FLAT", "LASER"))
    return with_delays(kx.calibrate_tdc(flat), laser, "laser")


def _write(path: Path, content: bytes) -> None:
    with publishing(path, overwrite=True) as partial:
        partial.write_bytes(content)
