"""A figure of the catalogue against a setting."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kelpiex._plot.curves import Curve, curves_of, holds_single_values, scanned
from kelpiex._results.catalog import headline_columns
from kelpiex._results.catalog_layout import COLUMNS
from kelpiex._style.style import COLOURS, GREY, Caption, capitalised, finish_chart, literal, log_y, say
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS_INSIDE = 4
_LABELS_A_COLUMN = 18
_MOST_LABELS = 2 * _LABELS_A_COLUMN
_MARKERS = "osD^vP<>"
_LINES = ("-", "--", ":", "-.")
# Units in which the settings read well, and the factors that lead to them.
_SCALED = {"shutter_s": ("µs", 1e6), "clock_period_s": ("ns", 1e9)}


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
    x, y = _columns(runs, x, y, by)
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
    doubtful = points[points["verdict"] == "fail"]
    trusted = points.drop(doubtful.index)["y"]
    n_rounds = math.ceil((1 + max((curve.colour for curve in curves), default=0)) / len(COLOURS))
    for curve in curves:
        _draw_curve(ax, curve, points_of(curve.runs), n_rounds, joined=on_a_scale)
    if log or (log is None and 0 < 20 * trusted.min() < trusted.max()):
        log_y(ax)
    if len(doubtful):
        _draw_doubtful(ax, doubtful, keep_scale=bool(len(trusted)))
    if not on_a_scale:
        ax.set_xticks(range(len(names)), [literal(name, 24) for name in names], rotation=30, ha="right")
    elif is_time:
        ax.tick_params(axis="x", labelrotation=30)
    if shown.empty:
        say(ax, "no data")
    _finish(ax, x_label, y_label)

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


def _columns(runs: pd.DataFrame, x: str | None, y: str | None, by: str | None) -> tuple[str, str]:
    if y is None:
        figures = (name for name, column in headline_columns(runs).items() if column.scanned)
        y = next((name for name in figures if runs[name].notna().any()), "median_dcr")
    _require_column(runs, "y", y)
    if not pd.api.types.is_numeric_dtype(runs[y]):
        raise KelpieError(f"y is {y!r}, which holds no numbers. Choose a column such as median_dcr.")
    if x is None:
        x = next((name for name in scanned(runs[runs[y].notna()]) if name not in (y, by)), "bias_voltage_v")
    _require_column(runs, "x", x)
    if by is not None:
        _require_column(runs, "by", by)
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


def _draw_curve(ax: Axes, curve: Curve, points: pd.DataFrame, n_rounds: int, *, joined: bool) -> None:
    """`n_rounds` is how often the colours are used up. Each round has its own markers."""
    points = points[points["verdict"] != "fail"]
    if points.empty:
        return
    look = curve.shape * n_rounds + curve.colour // len(COLOURS)
    style: dict[str, Any] = {
        "color": COLOURS[curve.colour % len(COLOURS)],
        "marker": _MARKERS[look % len(_MARKERS)],
        "markersize": 5,
        "linestyle": "none",
    }
    x, y, error = (points[name].to_numpy() for name in ("x", "y", "error"))
    error = abs(error) if np.isfinite(error).any() else None
    ax.errorbar(x, y, error, elinewidth=1, label=literal(curve.label, 48), **style)
    if joined:
        means = points.groupby("x")["y"].mean()  # of the runs that repeat a setting
        line = {"color": style["color"], "linestyle": _LINES[look % len(_LINES)], "linewidth": 1.2}
        ax.plot(means.index.to_numpy(), means.to_numpy(), zorder=1.5, **line)
    if (warned := (points["verdict"] == "warn").to_numpy()).any():
        ax.plot(x[warned], y[warned], markerfacecolor="white", zorder=3, **style)


def _draw_doubtful(ax: Axes, points: pd.DataFrame, *, keep_scale: bool) -> None:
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


def _finish(ax: Axes, x_label: str, y_label: str) -> None:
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
            **(beside if len(entries) > _MOST_LABELS_INSIDE else {"loc": "best"}),
        )
