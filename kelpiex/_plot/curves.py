"""Sorts the runs of a scan into curves, along each of which only the scanned setting changes."""

from typing import Any, NamedTuple

import pandas as pd

from kelpiex._results.catalog import scan_variables
from kelpiex._util.units import format_seconds

QUALIFIER = "(qualifier)"  # the report's column of words such as "uncalibrated"; no recipe can name it
_SETTINGS = {
    "bias_voltage_v": ("bias", "{:g} V".format),
    "shutter_s": ("shutter", lambda value: f"shutter {format_seconds(value) if value else 'default'}"),
    "clock_period_s": ("clock", lambda value: f"clock {format_seconds(value)}"),
}


class Curve(NamedTuple):
    label: str
    runs: pd.DataFrame
    colour: int  # numbers the values of the variable that has the most
    shape: int  # numbers the combinations of the others


def holds_single_values(column: pd.Series) -> bool:
    return column.dtype != object or not column.map(pd.api.types.is_list_like).any()


def scanned(runs: pd.DataFrame) -> list[str]:
    """The settings that take several values: the recipe's scan variables first."""
    return [name for name in _variables(runs) if runs[name].nunique() > 1]


def _variables(runs: pd.DataFrame) -> list[str]:
    own = [name for name in scan_variables(runs) if not str(name).endswith("_error")]
    return [name for name in (*own, *_SETTINGS) if name in runs and holds_single_values(runs[name])]


def curves_of(runs: pd.DataFrame, x: str, y: str, by: str | None = None) -> list[Curve]:
    """One for each value of `by`, or else for each combination of the program and the other settings."""
    names = _separating(runs, x, y) if by is None else [by]
    if runs.empty or not names:
        return [Curve("", runs, 0, 0)] * (not runs.empty)
    codes = {name: _codes(runs[name]) for name in names}
    widest = max(names, key=lambda name: codes[name].max())
    shapes: dict[tuple[int, ...], int] = {}
    curves = []
    for key, its in runs.groupby([codes[name] for name in names]):
        of = dict(zip(names, key, strict=True))
        colour = of.pop(widest)
        label = ", ".join(filter(None, (_phrase(name, its[name].iloc[0]) for name in names)))
        curves.append(
            Curve(label or "others", its, colour, shapes.setdefault(tuple(of.values()), len(shapes)))
        )
    return curves


def _codes(column: pd.Series) -> Any:
    """A variable may be a number in one run, a word in another, and missing in a third."""
    is_number = pd.api.types.is_numeric_dtype(column)
    return pd.factorize(
        column if is_number else column.map(str).astype(str), sort=True, use_na_sentinel=False
    )[0]


def _separating(runs: pd.DataFrame, x: str, y: str) -> list[str]:
    # One SPAD and the OR of four have different rates.
    others = ["program"] * ("program" in runs and x != "program")
    others += [name for name in _variables(runs) if name not in (x, y) and not _goes_along(runs, name, x)]
    names: list[str] = []
    n_curves = 1
    for name in others:
        if (n := len(runs[[*names, name]].drop_duplicates())) > n_curves:
            names, n_curves = [*names, name], n
    return names


def _goes_along(runs: pd.DataFrame, name: str, x: str) -> bool:
    """Whether it is `x` by another name, or a number of the run. Either would give each point a curve."""
    given = runs.loc[runs[name].notna(), [name, x]]
    n_values = given[name].nunique()
    if n_values < (2 if pd.api.types.is_numeric_dtype(given[name]) else 3):
        return False
    n_places = given[x].nunique()
    return n_places > 1 and (
        n_values == len(given) > 2 or n_values == n_places == len(given.drop_duplicates())
    )


def _phrase(name: str, value: Any) -> str:
    if pd.isna(value):
        return f"no {_SETTINGS.get(name, (name,))[0]} given"
    if name in ("program", QUALIFIER):
        return str(value)
    if name in _SETTINGS:
        return str(_SETTINGS[name][1](value))
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
