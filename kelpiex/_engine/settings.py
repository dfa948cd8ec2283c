"""The one value of each setting that holds for all the frames of a Dataset."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import xarray as xr

from kelpiex._camera.settings import is_close
from kelpiex._dataset.arrays import RunIndex, settings_digest
from kelpiex._dataset.dataset import settings_of
from kelpiex._engine.files import FileTable
from kelpiex._schema.shared import SETTINGS
from kelpiex._util.errors import KelpieError, first_few

# These tell runs apart without changing a result, so a mix of them is not refused.
_IDENTITY = ("run_number", "start_time")


def unlike(values: Iterable[Any]) -> list[Any]:
    """The first of each set of values that differ only by rounding."""
    found: list[Any] = []
    for value in values:
        if not any(is_close(value, other) for other in found):
            found.append(value)
    return found


def stated_settings(ds: xr.Dataset, name: str) -> dict[str, Any]:
    """None where not given."""
    return {setting: _single_value(ds, setting, name) for setting in SETTINGS}


def _single_value(ds: xr.Dataset, setting: str, name: str) -> Any:
    if setting not in ds.variables:
        return None
    values = pd.unique(ds.variables[setting].values.ravel())
    if len(values) > 1 and setting in _IDENTITY:
        return pd.Series(values).min() if setting == "start_time" else None
    if len(values) > 1 and not all(is_close(values[0], value) for value in values):
        raise _mixed(name, setting, values.tolist())
    if not len(values) or pd.isna(values[0]) or values[0] == SETTINGS[setting].not_given:
        return None
    if SETTINGS[setting].units == "s" and not (values.dtype.kind in "iuf" and 0 <= values[0] < 1e9):
        raise KelpieError(f"{name}: {setting} is {values[0]}. Give it as a number of seconds, such as 8e-6.")
    return values[0]


def _mixed(name: str, setting: str, values: list[Any]) -> KelpieError:
    return KelpieError(
        f"{name} joins frames with mixed settings: {setting} is {first_few(values, 5, ' and ')}. "
        "Analyse each run by itself, or open them with the same setting."
    )


def hidden_mix(
    files: FileTable, joined: Sequence[RunIndex], settings: dict[str, Any], name: str
) -> list[str]:
    """`concat` with compat="override" keeps the first run's settings, also once its frames are sliced off.

    That is refused. A value that none of the `joined` runs was opened with is the user's own, and holds
    for all; the notes that are returned say so.
    """
    opened_with = {run: settings_of(run) for run in (*(index.run for index in joined), *files.runs)}
    notes = []
    for setting, stated in settings.items():
        if setting in _IDENTITY:
            continue
        if any(is_close(stated, each[setting]) for each in opened_with.values()):
            values = unlike([stated, *(opened_with[run][setting] for run in files.runs)])
            if len(values) > 1:
                raise _mixed(name, setting, values)
        elif stated is not None and len(opened_with) > 1:
            notes.append(f"{setting} was assigned by hand, and {stated} is taken for all the joined runs.")
    if files.n_of_lost_origin:
        stated = settings_digest(settings["program"], settings)
        known = files.settings_digests | {settings_digest(s["program"], s) for s in opened_with.values()}
        if stated in known and files.settings_digests != {stated}:
            raise KelpieError(
                f"{name} joins frames with mixed settings, and states those of one run for all. Analyse each "
                "run by itself, or open them with the same settings."
            )
    if files.holds_a_file_twice:
        raise KelpieError(
            f"{name} holds a file twice, opened with different settings. Open it once, with the right ones."
        )
    return notes
