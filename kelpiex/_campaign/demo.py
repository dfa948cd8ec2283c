"""A small simulated campaign, and its recipe."""

import os
import shutil
from pathlib import Path
from typing import Any

from kelpiex._errors import KelpieError
from kelpiex._raw.replay import BLOCK
from kelpiex._simulator.sensor import MEDIAN_DCR
from kelpiex._simulator.simulate import simulate
from kelpiex._store.publish import publishing

_FIRST_LINE = "# The recipe of `kelpiex demo`. All its data is simulated."
RECIPE = f"""{_FIRST_LINE}

[defaults]
compress = true
scan = {{ board = "simulated" }}

[[runs]]
match = "bias_scan/*"
scan_from_name = "DCR_{{bias_v}}V"

[[runs]]
match = "pairs/SPDC_ORT"
clock = "10MHz"
find_pairs = true
"""

_REAL_WIDTH = {"jitter_s": 500e-12}  # a real calibrated peak had a sigma of 714 ps
_ONE_BLOCK = {"n_files": 1, "nframes": BLOCK}
_DARK = _ONE_BLOCK | {"shutter_s": 100e-6}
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
}


def make_campaign(folder: Path) -> None:
    """Adds what is missing of `raw` and `recipe.toml`, and leaves the rest as it is."""
    raw, recipe = folder / "raw", folder / "recipe.toml"
    try:
        if not (recipe.is_file() and _FIRST_LINE.encode() in recipe.read_bytes()):
            if taken := [path for path in (recipe, raw, folder / "results") if os.path.lexists(path)]:
                raise KelpieError(f"{taken[0]} is not the demo's, and is left alone. Choose a new folder.")
            with publishing(recipe, overwrite=False) as partial:
                partial.write_text(RECIPE, encoding="utf-8")
        for name, runs in CAMPAIGN.items():
            if not (raw / name).exists():
                # An interrupted demo must not leave a run that is cut short.
                partial = raw / f".{name}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                for arguments in runs:
                    simulate(partial, **arguments)
                partial.rename(raw / name)
    except OSError as error:
        raise KelpieError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
