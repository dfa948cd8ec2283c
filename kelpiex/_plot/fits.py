"""Draws the Datasets of `load_scan` and `fit_scan`, and lists the fitted parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._physics.fitting.scan_models import MODELS
from kelpiex._plot.scan import Curve, curves_of, finish_curves, scan
from kelpiex._results.catalog_layout import COLUMNS
from kelpiex._scans.fit_scan import ALONG_THE_SCAN, FIT, kind_behind, model_x
from kelpiex._scans.load_scan import SCAN
from kelpiex._schema.shared import MAP
from kelpiex._style.maps import draw_map
from kelpiex._style.style import (
    GREY,
    Caption,
    capitalised,
    finish_chart,
    label_of,
    literal,
    log_y,
    short,
    with_error,
)
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_CURVES = 18


def is_fit(result: xr.Dataset) -> bool:
    return result.attrs.get("analysis") == FIT and "fit_parameters" in result.attrs


def scan_views(result: xr.Dataset) -> dict[str, Callable[..., Caption]]:
    """The views of a scan or a fit, the default first. Any other Dataset has none."""
    if is_fit(result):
        names = [*_parameters(result), *(name for name in ("reduced_chi2", "error_scale") if name in result)]
        names += [f"{name}_error" for name in _parameters(result) if f"{name}_error" in result]
        views: dict[str, Any] = {name: partial(_parameter, name=name) for name in names if result[name].ndim}
        if _dim_along(result) is None:
            return views
        return {"curves": _curves, **views} if _has_few_curves(result) else {**views, "curves": _curves}
    by = set(_scanned(result)) if result.attrs.get("analysis") == SCAN else set()
    names = [
        str(key) for key, each in result.data_vars.items() if each.dtype.kind in "biuf" and by & {*each.dims}
    ]
    headlines = kind.display.headlines.values() if (kind := kind_behind(result)) else ()
    leading = [each.variable for each in headlines if each.scanned and each.variable in names]
    names.sort(key=lambda name: f"{name}_error" not in result)
    return {name: partial(_variable, name=name) for name in (*leading[:1], *names)}


def _scanned(result: xr.Dataset) -> list[str]:
    return [name for name in str(result.attrs.get("by", "")).splitlines() if name in result.dims]


def _parameters(fit: xr.Dataset) -> list[str]:
    return [name for name in str(fit.attrs["fit_parameters"]).split() if name in fit]


def _dim_along(fit: xr.Dataset) -> Any:
    """None if a selection has left no curves."""
    along = fit.coords.get(fit.attrs["along"])
    return along.dims[0] if along is not None and along.ndim and set(ALONG_THE_SCAN) <= set(fit) else None


def _has_few_curves(fit: xr.Dataset) -> bool:
    return bool(fit["data"].size <= MOST_CURVES * fit.sizes[_dim_along(fit)])


def _table(result: xr.Dataset, names: Sequence[str], dims: Sequence[Any]) -> pd.DataFrame:
    """A row for each entry along `dims`, with a column for each of these and of the variables."""
    sizes = {dim: result.sizes[dim] for dim in dims}
    columns = {
        name: result[name].variable.to_base_variable()
        for name in (*dims, *names)
        if name in (*dims, *result.variables)
    }
    return pd.DataFrame({name: each.set_dims(sizes).values.ravel() for name, each in columns.items()})


def _median(values: xr.DataArray, dims: list[Any]) -> xr.DataArray:
    """NumPy would warn of each pixel without a value."""
    values = values.reset_coords(drop=True).astype(float)
    has_any = values.notnull().any(dims)
    return values.where(has_any, 0).median(dims).where(has_any).rename(values.name).assign_attrs(values.attrs)


def _median_over(dims: Sequence[Any]) -> str:
    return f"median over {literal(', '.join(map(str, dims)))}" * bool(dims)


def _against(ax: Axes, result: xr.Dataset, name: str, dims: list[Any], log: bool | None) -> Caption:
    """Along the first of `dims`, with a curve for the others. The median over any further dimension."""
    values, further = result[name], [dim for dim in result[name].dims if dim not in dims]
    table = _table(
        _median(values, further).to_dataset() if further else result, [name, f"{name}_error"], dims
    )
    # Under these names the columns are not taken for those of the catalogue, which have other units.
    table = table.rename(columns={name: "(y)", f"{name}_error": "(y)_error"})
    scan(ax, table, x=dims[0], y="(y)", by=dims[1:], log=log)
    ax.set(
        xlabel=ax.get_xlabel() if dims[0] in COLUMNS else label_of(result[dims[0]]), ylabel=label_of(values)
    )
    return Caption(_title(values), _median_over(further))


def _title(values: xr.DataArray) -> str:
    return capitalised(label_of(values).partition(" [")[0])


def _variable(
    ax: Axes, result: xr.Dataset, name: str, *, x: str | None = None, log: bool | None = None
) -> Caption:
    dims = [dim for dim in _scanned(result) if dim in result[name].dims]
    if x is not None and x not in dims:
        raise KelpieError(f"x is {x!r}, which is not scanned here. Choose from {', '.join(dims)}.")
    dims.sort(key=lambda dim: (dim != x, -result.sizes[dim]))
    return _against(ax, result, name, dims, log)


def _parameter(ax: Axes, fit: xr.Dataset, name: str, *, log: bool | None = None) -> Caption:
    values = fit[name]
    if set(MAP) <= set(values.dims):
        further = [dim for dim in values.dims if dim not in MAP]
        draw_map(ax, _median(values, further) if further else values, log=bool(log), clip=True)
        said = _median_over(further)
    else:
        said = _against(
            ax, fit, name, sorted(values.dims, key=lambda dim: -fit.sizes[dim]), bool(log)
        ).summary
    n_lacking = int(values.isnull().sum())
    lacking = f"{n_lacking:,} of {values.size:,} have no fit" * bool(n_lacking)
    return Caption(_title(values), "; ".join(filter(None, (said, lacking))))


def _each_curve(fit: xr.Dataset, dim_along: Any = None) -> list[Curve]:
    """Each row of a curve repeats its parameters. Without `dim_along`, a curve has one row."""
    dims = [str(each) for each in fit["data" if dim_along else "reduced_chi2"].dims]
    names = [str(key) for key, each in fit.variables.items() if set(each.dims) <= set(dims)]
    return curves_of(_table(fit, names, dims), "", "", [each for each in dims if each != dim_along])


def _curves(ax: Axes, fit: xr.Dataset, *, log: bool | None = None) -> Caption:
    dim, along, model = _dim_along(fit), fit.attrs["along"], fit.attrs.get("fit_model", "")
    if not _has_few_curves(fit):
        other = [each for each in fit["data"].dims if each != dim][-1]
        raise KelpieError(
            f"The fit has {fit['data'].size // fit.sizes[dim]:,} curves, and a figure holds {MOST_CURVES}. "
            f"Select some, as in fit.isel({other}=0)."
        )
    curves, below = _each_curve(fit.sortby(along), dim), _strip_below(ax)
    for curve in curves:
        x, y, error, line, residual = (curve.runs[key].to_numpy(float) for key in (along, *ALONG_THE_SCAN))
        bars = error if np.isfinite(error).any() else None
        ax.errorbar(x, y, bars, elinewidth=1, label=literal(curve.label, 48), **curve.style)
        below.plot(x, residual, **curve.style)
        # A user's function is not stored, so its curve is known only at the points.
        if model in MODELS and _parameters(fit) == list(MODELS[model].parameters):
            x = np.linspace(x[0], x[-1], 400)
            parameters = {name: curve.runs[name].to_numpy()[0] for name in _parameters(fit)}
            line = MODELS[model].function(model_x(model, along, x), **parameters)
        ax.plot(x, line, color=curve.colour, linewidth=1.2)
    if log or (log is None and model == "arrhenius" and not (fit["data"] <= 0).any()):
        log_y(ax)
    below.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    reach = 1.15 * max(2.5, float(abs(fit["residual"]).fillna(0).max()))
    below.set_ylim(-reach, reach)
    ax.tick_params(labelbottom=False)
    finish_curves(ax, "", label_of(fit["data"]), most_inside=0)
    finish_chart(below, label_of(fit[along]), "residual [\N{GREEK SMALL LETTER SIGMA}]")
    name = fit.attrs.get("fit_model") or fit.attrs.get("fit_function", "")
    return Caption(capitalised(f"{literal(name.replace('_', ' '))} fit"), _summary(fit, curves))


def _strip_below(ax: Axes) -> Axes:
    if (room := ax.get_subplotspec()) is None:  # axes that were placed by hand
        return ax.inset_axes((0, -0.32, 1, 0.27), sharex=ax)
    parts = room.subgridspec(2, 1, height_ratios=(3.5, 1), hspace=0.06)
    ax.set_subplotspec(parts[0])
    return ax.figure.add_subplot(parts[1], sharex=ax)


def _summary(fit: xr.Dataset, curves: list[Curve]) -> str:
    rows = [curve.runs.iloc[0] for curve in curves]
    reasons = [row["nan_reason"] for row in rows if row.get("nan_reason")]
    if len(rows) != 1:
        return f"{len(reasons)} of {len(rows)} curves have no fit" * bool(reasons)
    if reasons:
        return literal("no fit: " + reasons[0].partition(": ")[2].partition(". ")[0], 90)
    said = [f"{name} {_stated(rows[0], name)} {_units(fit[name])}".strip() for name in _parameters(fit)[:4]]
    if np.isfinite(chi2 := rows[0].get("reduced_chi2", np.nan)):
        said.append(f"reduced χ² {chi2:.2f}")
    return "\n".join(literal(", ".join(said[start : start + 2]), 70) for start in range(0, len(said), 2))


def _units(values: xr.DataArray) -> str:
    return str(values.attrs.get("units", "")).replace("unspecified", "")


def _stated(row: pd.Series, name: str) -> str:
    value, error, upper = (row.get(name + end, np.nan) for end in ("", "_error", "_upper"))
    if np.isnan(value):
        return "" if np.isnan(upper) else f"< {short(upper)}"
    return with_error(value, error)


def parameter_table(fit: xr.Dataset) -> pd.DataFrame:
    """A row for each curve. Of more than a figure holds, a row for each parameter's spread."""
    headings = {
        name: name + (f" [{units}]" if (units := _units(fit[name])) else "") for name in _parameters(fit)
    }
    rows = []
    if fit["reduced_chi2"].size <= MOST_CURVES:
        for curve in _each_curve(fit):
            row = curve.runs.iloc[0]
            rows.append(
                {"Curve": curve.label}
                | {heading: _stated(row, name) for name, heading in headings.items()}
                | {"Reduced χ²": f"{row['reduced_chi2']:.2f}".replace("nan", "")}
                | {"No fit": row.get("nan_reason", "").partition(": ")[2]}
            )
        table = pd.DataFrame(rows)
        return table.loc[:, (table != "").any()]
    for name, heading in (headings | {"reduced_chi2": "Reduced χ²"}).items():
        table = _table(fit, [name, f"{name}_error"], fit[name].dims).dropna(subset=name)
        rows.append({"Parameter": heading, "Fits": f"{len(table):,} of {fit[name].size:,}"})
        if len(table):
            low, median, high = table[name].quantile([0.16, 0.5, 0.84])
            rows[-1] |= {"Median": f"{median:.4g}", "Central 68 %": f"{low:.4g} to {high:.4g}"}
            if f"{name}_error" in table:
                rows[-1]["Median error"] = f"{table[f'{name}_error'].median():.2g}"
    return pd.DataFrame(rows).fillna("")
