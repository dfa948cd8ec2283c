"""Draws a column of a table of runs against a setting, with a curve for each value of the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from kelpiex._results.catalog import headline_columns, scan_variables
from kelpiex._results.catalog_layout import COLUMNS
from kelpiex._results.headlines import PLAIN_RATES
from kelpiex._style.style import COLOURS, GREY, Caption, capitalised, finish_chart, literal, log_y, say
from kelpiex._util.errors import KelpieError
from kelpiex._util.units import format_seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SETTINGS = {
    "bias_voltage_v": ("bias", "{:g} V".format),
    "shutter_s": ("shutter", lambda value: f"shutter {format_seconds(value) if value else 'default'}"),
    "clock_period_s": ("clock", lambda value: f"clock {format_seconds(value)}"),
}
_MOST_LABELS_INSIDE = 4
_LABELS_A_COLUMN = 18
_MOST_LABELS = 2 * _LABELS_A_COLUMN
_MARKERS = "osD^vP<>"
_LINES = ("-", "--", ":", "-.")
# Units in which the settings read well, and the factors that lead to them.
_SCALED = {"shutter_s": ("µs", 1e6), "clock_period_s": ("ns", 1e9)}


class Curve(NamedTuple):
    label: str
    runs: pd.DataFrame
    colour: str  # for the variable that has the most values
    look: int  # numbers the markers and lines, for the other variables and for colours that come again

    @property
    def style(self) -> dict[str, Any]:
        marker = _MARKERS[self.look % len(_MARKERS)]
        return {"color": self.colour, "marker": marker, "markersize": 5, "linestyle": "none"}


def scan(
    ax: Axes,
    runs: pd.DataFrame,
    *,
    x: str | None = None,
    y: str | None = None,
    by: str | Sequence[str] | None = None,
    log: bool | None = None,
) -> Caption:
    if runs.index.name is not None and runs.index.name not in runs:
        runs = runs.reset_index()
    by = [by] if isinstance(by, str) else by
    x, y = _columns(runs, x, y, by or ())
    (x_label, x_factor), (y_label, y_factor) = _axis(runs, x), _axis(runs, y)
    shown = runs[runs[x].notna() & runs[y].notna()]
    is_number, is_time = pd.api.types.is_numeric_dtype(runs[x]), pd.api.types.is_datetime64_any_dtype(runs[x])
    on_a_scale = is_number or is_time
    # A scan variable may be a number in one run and a word in another.
    shown = shown.sort_values(x, key=lambda column: column if on_a_scale else column.astype(str))
    names = [] if on_a_scale else list(dict.fromkeys(shown[x]))

    def points_of(its: pd.DataFrame) -> pd.DataFrame:
        places = its[x].astype(float) * x_factor if is_number else its[x]
        return pd.DataFrame(
            {
                "x": places.array if on_a_scale else [names.index(each) for each in its[x]],
                "y": its[y].to_numpy(float) * y_factor,
                "error": its[f"{y}_error"].to_numpy(float) * y_factor if f"{y}_error" in its else np.nan,
                "verdict": its["verdict"].to_numpy(object) if "verdict" in its else "",
            }
        )

    curves, points = curves_of(shown, x, y, by), points_of(shown)
    failed = points[points["verdict"] == "fail"]
    trusted = points.drop(failed.index)["y"]
    for curve in curves:
        _draw_curve(ax, curve, points_of(curve.runs), joined=on_a_scale)
    if log or (log is None and 0 < 20 * trusted.min() < trusted.max()):
        log_y(ax)
    if len(failed):
        _draw_failed(ax, failed, keep_scale=bool(len(trusted)))
    if not on_a_scale:
        ax.set_xticks(range(len(names)), [literal(name, 24) for name in names], rotation=30, ha="right")
    elif is_time:
        ax.tick_params(axis="x", labelrotation=30)
    if shown.empty:
        say(ax, "no data")
    finish_curves(ax, x_label, y_label)

    programs = shown["program"].unique() if "program" in shown and x != "program" else []
    said = [f"{len(shown):,} run{'s' * (len(shown) != 1)}"]
    if len(programs) == 1 and programs[0]:
        said = [f"{literal(programs[0])}, {said[0]}"]
    if len(shown) < len(runs):
        said.append(f"{len(runs) - len(shown):,} more lack a value")
    if (points["verdict"] == "warn").any():
        said.append("hollow: a check warns")
    if len(curves) > _MOST_LABELS:
        said.append(f"{len(curves)} curves, too many to label")
    return Caption(capitalised(y_label.partition(" [")[0]), "; ".join(said))


def _columns(runs: pd.DataFrame, x: str | None, y: str | None, by: Sequence[str]) -> tuple[str, str]:
    if y is None:
        figures = (name for name, column in headline_columns(runs).items() if column.scanned)
        y = next((name for name in figures if runs[name].notna().any()), "median_dcr")
    _require_column(runs, "y", y)
    if not pd.api.types.is_numeric_dtype(runs[y]):
        raise KelpieError(f"y is {y!r}, which holds no numbers. Choose a column such as median_dcr.")
    plain = PLAIN_RATES[y][0] if y in PLAIN_RATES else None
    if plain in runs and runs[y].isna().all() and runs[plain].notna().any():
        raise KelpieError(
            f"None of these runs is known to be dark, so none has {y}. Plot y={plain!r}, or set "
            "is_dark = true in the recipe and run kelpiex reprocess again."
        )
    if x is None:
        x = next((name for name in scanned(runs[runs[y].notna()]) if name not in (y, *by)), "bias_voltage_v")
    _require_column(runs, "x", x)
    for name in by:
        _require_column(runs, "by", name)
    return x, y


def _require_column(runs: pd.DataFrame, option: str, name: str) -> None:
    usable = [str(column) for column in runs if holds_single_values(runs[column])]
    if name not in usable:
        raise KelpieError(
            f"{option} is {name!r}, which is no column of single values. Choose from {', '.join(usable)}."
        )


def _axis(runs: pd.DataFrame, name: str) -> tuple[str, float]:
    """The label, and the factor that leads to its units."""
    headline = headline_columns(runs).get(name)
    if (described := headline or COLUMNS.get(name)) is None:
        return literal(name), 1
    units, factor = ("%", 100) if headline and headline.percent else _SCALED.get(name, (described.units, 1))
    return literal(described.long_name + (f" [{units}]" if units else "")), factor


def _draw_curve(ax: Axes, curve: Curve, points: pd.DataFrame, *, joined: bool) -> None:
    points = points[points["verdict"] != "fail"]
    if points.empty:
        return
    look, style = curve.look, curve.style
    x, y, error = (points[name].to_numpy() for name in ("x", "y", "error"))
    error = abs(error) if np.isfinite(error).any() else None
    ax.errorbar(x, y, error, elinewidth=1, label=literal(curve.label, 48), **style)
    if joined:
        means = points.groupby("x")["y"].mean()  # of the runs that repeat a setting
        line = {"color": style["color"], "linestyle": _LINES[look % len(_LINES)], "linewidth": 1.2}
        ax.plot(means.index.to_numpy(), means.to_numpy(), zorder=1.5, **line)
    if (warned := (points["verdict"] == "warn").to_numpy()).any():
        ax.plot(x[warned], y[warned], markerfacecolor="white", zorder=3, **style)


def _draw_failed(ax: Axes, points: pd.DataFrame, *, keep_scale: bool) -> None:
    """Those beyond the scale of the others stand at its edge, and point outwards."""
    from matplotlib.markers import CARETDOWN, CARETUP

    low, high = ax.set_ylim(ax.get_ylim()) if keep_scale else (-np.inf, np.inf)
    x, y = points["x"].to_numpy(), points["y"].to_numpy()
    for chosen, marker, label in (
        ((low <= y) & (y <= high), "x", "fails a check"),
        (y > high, CARETUP, "fails a check; above the scale"),
        (y < low, CARETDOWN, "fails a check; below the scale"),
    ):
        if chosen.any():
            style: dict[str, Any] = {"color": GREY, "linestyle": "none", "markersize": 9, "clip_on": False}
            ax.plot(x[chosen], y[chosen].clip(low, high), marker=marker, label=label, **style)


def finish_curves(ax: Axes, x_label: str, y_label: str, most_inside: int = _MOST_LABELS_INSIDE) -> None:
    finish_chart(ax, x_label, y_label, legend=False)
    entries = list(zip(*ax.get_legend_handles_labels(), strict=True))
    curves = [entry for entry in entries if entry[0] in ax.containers]
    entries = (curves if len(curves) <= _MOST_LABELS else []) + [
        each for each in entries if each not in curves
    ]
    if entries:
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handletextpad": 0.2}
        ax.legend(
            *zip(*entries, strict=True),
            frameon=False,
            fontsize="small" if len(entries) <= 12 else "x-small",
            ncols=math.ceil(len(entries) / (_LABELS_A_COLUMN + 2)),
            **(beside if len(entries) > most_inside else {"loc": "best"}),
        )


def holds_single_values(column: pd.Series) -> bool:
    return column.dtype != object or not column.map(pd.api.types.is_list_like).any()


def scanned(runs: pd.DataFrame) -> list[str]:
    """The settings that take several values: the recipe's scan variables first."""
    return [name for name in _variables(runs) if runs[name].nunique() > 1]


def _variables(runs: pd.DataFrame) -> list[str]:
    own = [name for name in scan_variables(runs) if not str(name).endswith("_error")]
    return [name for name in (*own, *_SETTINGS) if name in runs and holds_single_values(runs[name])]


def curves_of(runs: pd.DataFrame, x: str, y: str, by: Sequence[str] | None = None) -> list[Curve]:
    """One for each combination of `by`, or else of the program and the other settings."""
    names = _separating(runs, x, y) if by is None else list(by)
    if runs.empty or not names:
        return [Curve("", runs, COLOURS[0], 0)] * (not runs.empty)
    codes = {name: _codes(runs[name]) for name in names}
    widest = max(names, key=lambda name: codes[name].max())
    shapes: dict[tuple[int, ...], int] = {}
    n_rounds, curves = codes[widest].max() // len(COLOURS) + 1, []
    for key, its in runs.groupby([codes[name] for name in names]):
        of = dict(zip(names, key, strict=True))
        rounds, colour = divmod(of.pop(widest), len(COLOURS))
        label = ", ".join(filter(None, (_phrase(name, its[name].iloc[0]) for name in names)))
        look = shapes.setdefault(tuple(of.values()), len(shapes)) * n_rounds + rounds
        curves.append(Curve(label or "others", its, COLOURS[colour], look))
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
    if name == "program":
        return str(value)
    if name in _SETTINGS:
        return str(_SETTINGS[name][1](value))
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
