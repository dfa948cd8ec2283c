"""A figure of the catalogue against a setting."""

from __future__ import annotations

from itertools import cycle
from typing import TYPE_CHECKING

import pandas as pd

from kelpiex._errors import KelpieError
from kelpiex._layout.catalog import COLUMNS
from kelpiex._plot.style import COLOURS, Caption, capitalised, finish_chart, literal, log_y, say

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURES = ("median_dcr", "crosstalk", "peak_sigma", "car")
_SETTINGS = ("shutter_s", "clock_period_s")
_MOST_LABELS = 12
# Units in which the figures read well, and the factors that lead to them.
_SCALED = {
    "crosstalk": ("%", 100),
    "hot_fraction": ("%", 100),
    "shutter_s": ("µs", 1e6),
    "clock_period_s": ("ns", 1e9),
}


def scanned(runs: pd.DataFrame) -> list[str]:
    """The settings that take several values: the recipe's scan variables first."""
    own = [
        name for name in runs if name not in COLUMNS and not runs[name].map(pd.api.types.is_list_like).any()
    ]
    return [
        name for name in (*own, "bias_voltage_v", *_SETTINGS) if name in runs and runs[name].nunique() > 1
    ]


def scan(
    ax: Axes,
    runs: pd.DataFrame,
    *,
    x: str | None = None,
    y: str | None = None,
    by: str | None = None,
    log: bool | None = None,
) -> Caption:
    if runs.index.name is not None and runs.index.name not in runs:
        runs = runs.reset_index()
    if y is None:
        y = next((name for name in FIGURES if name in runs and runs[name].notna().any()), FIGURES[0])
    _require_column(runs, "y", y)
    if not pd.api.types.is_numeric_dtype(runs[y]):
        raise KelpieError(f"y is {y!r}, which holds no numbers. Choose a column such as median_dcr.")
    if x is None:
        x = next((name for name in scanned(runs[runs[y].notna()]) if name not in (y, by)), "bias_voltage_v")
    _require_column(runs, "x", x)
    if by is None and "program" in runs and x != "program":
        by = "program"  # one SPAD and the OR of four have different rates
    if by is not None:
        _require_column(runs, "by", by)

    shown = runs[runs[x].notna() & runs[y].notna()]
    on_a_scale = pd.api.types.is_numeric_dtype(runs[x]) or pd.api.types.is_datetime64_any_dtype(runs[x])
    # A scan variable may be a number in one run and a word in another.
    shown = shown.sort_values(x, key=lambda column: column if on_a_scale else column.astype(str))
    names = [] if on_a_scale else list(dict.fromkeys(shown[x]))
    series = [("", shown)] if by is None else list(shown.groupby(by, dropna=False, observed=True))
    looks = cycle((marker, colour) for marker in "osD^" for colour in COLOURS)
    for (name, its), (marker, colour) in zip(series, looks, strict=False):
        factor = _SCALED.get(y, ("", 1))[1]
        places = its[x] * _SCALED[x][1] if x in _SCALED else its[x]
        ax.errorbar(
            places.to_numpy() if on_a_scale else [names.index(each) for each in its[x]],
            its[y].to_numpy(float) * factor,
            its[f"{y}_error"].to_numpy(float) * factor if f"{y}_error" in its else None,
            marker=marker,
            markersize=5,
            color=colour,
            linestyle="-" if on_a_scale and its[x].is_unique else "none",
            label=literal(name if by == "program" else f"{by} {name}", 40)
            if len(series) <= _MOST_LABELS
            else None,
        )
    if not on_a_scale:
        ax.set_xticks(range(len(names)), [literal(name, 24) for name in names], rotation=30, ha="right")
    elif not pd.api.types.is_numeric_dtype(runs[x]):
        ax.tick_params(axis="x", labelrotation=30)
    if shown.empty:
        say(ax, "no data")
    if log or (log is None and 0 < 20 * shown[y].min() < shown[y].max()):
        log_y(ax)
    finish_chart(ax, _label(x), _label(y), loc="best", ncols=1 + (len(series) > 6))
    summary = f"{len(shown):,} run{'s' * (len(shown) != 1)}"
    if len(shown) < len(runs):
        summary += f"; {len(runs) - len(shown):,} more lack a value"
    if by == "program" and len(series) == 1:
        summary = literal(f"{series[0][0]}, {summary}").removeprefix(", ")
    return Caption(capitalised(_label(y).partition(" [")[0]), summary)


def _require_column(runs: pd.DataFrame, option: str, name: str) -> None:
    usable = [str(column) for column in runs if not runs[column].map(pd.api.types.is_list_like).any()]
    if name not in usable:
        raise KelpieError(
            f"{option} is {name!r}, which is no column of single values. Choose from {', '.join(usable)}."
        )


def _label(column: str) -> str:
    if column not in COLUMNS:
        return literal(column)
    units = _SCALED[column][0] if column in _SCALED else COLUMNS[column].units
    return COLUMNS[column].long_name + (f" [{units}]" if units else "")
