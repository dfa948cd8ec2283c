"""Reads a recipe, and names every mistake in it."""

import codecs
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pydantic import ValidationError

from kelpiex._camera.masks import pixel_list
from kelpiex._campaign.recipes.choices import SINGLE_QUOTES, Choices, Fit, Recipe, Rule
from kelpiex._dataset.masks import sensor_mask
from kelpiex._parallel.batch_jobs import BatchJobs
from kelpiex._util.errors import KelpieError, first_few

MAX_BYTES = 10_000_000
_KEYS = {"defaults": Choices.model_fields, "runs": Rule.model_fields, "cluster": BatchJobs.model_fields}
_KEYS["fits"] = Fit.model_fields
_LISTS = ("runs", "fits")

# The keywords of `open_run` whose key in a recipe has another name.
_OF_OPEN_RUN = {"shutter_s": "shutter", "frame_period_s": "frame_period", "clock_period_s": "clock"}


def read_recipe(path: Path) -> Recipe:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        content = path.read_bytes()
        # Notepad adds a byte-order mark, and PowerShell's > writes UTF-16.
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        document = tomllib.loads(content.decode("utf-16" if is_wide else "utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        is_escape = isinstance(error, tomllib.TOMLDecodeError) and re.search(rb'"[^"\n]*\\', content)
        remedy = "It must be TOML in UTF-8." + (f" {SINGLE_QUOTES}" if is_escape else "")
        raise KelpieError(f"Cannot read the recipe {path}: {error}. {remedy}") from error
    return _validated(document, f"The recipe {path}", path.absolute().parent)


def recipe_of(given: Any) -> Recipe:
    """From the path of a TOML file, or from a dict whose paths start in the current folder."""
    if isinstance(given, str | os.PathLike):
        return read_recipe(Path(given).expanduser())
    if given is not None and not isinstance(given, Mapping):
        raise KelpieError(f"recipe is a {type(given).__name__}. Give the path of a TOML file, or a dict.")
    return _validated(_as_in_toml(given or {}), "The recipe", Path.cwd())


def _validated(document: dict[str, Any], name: str, folder: Path) -> Recipe:
    try:
        return Recipe.model_validate(document, context={"folder": folder, "modules": [folder]})
    except ValidationError as error:
        problems = [f"{_place(each['loc'])}: {_problem(each)}" for each in error.errors()]
        raise KelpieError(f"{name} has mistakes:\n  " + first_few(problems, 20, "\n  ")) from None


def _as_in_toml(value: Any, key: str = "") -> Any:
    """Python has more types than TOML: paths, tuples, None and NumPy's."""
    if isinstance(value, xr.Dataset):
        return value
    if isinstance(value, Mapping):
        return {name: _as_in_toml(each, name) for name, each in value.items() if each is not None}
    items = value if isinstance(value, list | tuple) else [value]
    if key == "mask" and not any(isinstance(each, str | os.PathLike) for each in items):
        return np.argwhere(sensor_mask(value)[0]).tolist()
    if key == "analyses" and items is not value:
        return value.replace(",", " ").split() if isinstance(value, str) else items
    if key in ("a", "b") and isinstance(value, tuple):  # as a list, np.where's answer would pass for pixels
        return pixel_list(key, value).tolist()
    if isinstance(value, list | tuple | range):
        return [_as_in_toml(each) for each in value]
    if isinstance(value, np.ndarray | np.generic | xr.DataArray):
        return np.asarray(value).tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def choices_of_flags(flags: Mapping[str, Any], recipe: Any, spelt: Callable[[str], str]) -> Choices:
    """Flags have the names of a recipe's keys, which messages show `spelt`. None means not given."""
    beside = [Path(recipe).expanduser().absolute().parent] if isinstance(recipe, str | os.PathLike) else []
    given = _as_in_toml({_OF_OPEN_RUN.get(key, key): value for key, value in flags.items()})
    try:
        return Choices.model_validate(given, context={"modules": [*beside, Path.cwd()]})
    except ValidationError as error:
        problems = [
            f"{spelt(str(each['loc'][0]))}: {_problem({**each, 'loc': ('defaults', *each['loc'])})}"
            for each in error.errors()
        ]
        raise KelpieError("\n".join(problems)) from None


def _place(location: tuple[int | str, ...]) -> str:
    table, *rest = location
    if table in _LISTS and rest:
        table = f"[[{table}]] number {int(rest.pop(0)) + 1}"
    elif rest:
        table = f"[{table}]"
    return ", ".join([str(table), *(key for key in rest if isinstance(key, str) and key != "[key]")])


def _problem(error: Mapping[str, Any]) -> str:
    table, key = error["loc"][0], str(error["loc"][-1])
    if error["type"] == "extra_forbidden":
        if len(error["loc"]) == 1 and key in Rule.model_fields:
            return "this key belongs under [defaults] or [[runs]]."
        known = list(_KEYS if len(error["loc"]) == 1 else _KEYS[table])
        close = get_close_matches(key.lower(), known, 1)
        return "unknown key. " + (f"Did you mean {close[0]}?" if close else f"Use {', '.join(known)}.")
    if error["type"] == "missing" and table == "fits":
        return 'missing. A fit needs, for example, result = "dcr", model = "breakdown" and along = "bias_v".'
    if error["type"] == "missing":
        return 'missing. Say which runs are meant, as in match = "dark/*".'
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "model_type" or (table in _LISTS and len(error["loc"]) == 1):
        return f"write it as a table, under {f'[[{table}]]' if table in _LISTS else f'[{table}]'}."
    return f"{error['msg']}, not {error['input']!r}."
