"""Reads a recipe, and names every mistake in it."""

import codecs
import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kelpiex._campaign.recipes.choices import SINGLE_QUOTES, Choices, Recipe, Rule
from kelpiex._parallel.batch_jobs import BatchJobs
from kelpiex._util.errors import KelpieError, first_few

MAX_BYTES = 10_000_000
_KEYS = {"defaults": Choices.model_fields, "runs": Rule.model_fields, "cluster": BatchJobs.model_fields}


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
    folder = path.absolute().parent
    try:
        return Recipe.model_validate(document, context={"folder": folder, "modules": [folder]})
    except ValidationError as error:
        problems = [f"{_place(each['loc'])}: {_problem(each)}" for each in error.errors()]
        raise KelpieError(f"The recipe {path} has mistakes:\n  " + first_few(problems, 20, "\n  ")) from None


def choices_of_flags(flags: Mapping[str, Any], recipe: Path | None) -> Choices:
    """Flags have the names of a recipe's keys. None means not given."""
    given = {key: value for key, value in flags.items() if value is not None}
    folders = [recipe.absolute().parent, Path.cwd()] if recipe else [Path.cwd()]
    try:
        return Choices.model_validate(given, context={"modules": folders})
    except ValidationError as error:
        problems = [f"--{str(each['loc'][0]).replace('_', '-')}: {_problem(each)}" for each in error.errors()]
        raise KelpieError("\n".join(problems)) from None


def _place(location: tuple[int | str, ...]) -> str:
    table, *rest = location
    if table == "runs" and rest:
        table = f"[[runs]] number {int(rest.pop(0)) + 1}"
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
    if error["type"] == "missing":
        return 'missing. Say which runs are meant, as in match = "dark/*".'
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "model_type" or error["loc"] == ("runs",):
        return f"write it as a table, under {'[[runs]]' if table == 'runs' else f'[{table}]'}."
    return f"{error['msg']}, not {error['input']!r}."
