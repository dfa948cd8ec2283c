"""Draws scans and their fits, and lists the fitted parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._physics.scan_models import MODELS
from kelpiex._scans.fit_scan import FIT, kind_behind, model_x
from kelpiex._scans.load_scan import SCAN
from kelpiex._style.maps import draw_map
from kelpiex._style.style import (
    COLOURS,
    GREY,
    Caption,
    capitalised,
    finish_chart,
    label_of,
    literal,
    log_y,
    say,
    short,
    with_error,
)
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_CURVES = 18
_MARKERS = "osD"
_MAP = ("row", "col")


def is_fit(result: xr.Dataset) -> bool:
    return result.attrs.get("analysis") == FIT and "fit_parameters" in result.attrs


def scan_views(result: xr.Dataset) -> dict[str, Callable[..., Caption]]:
    """The views of a scan or a fit, the default first. Any other Dataset has none."""
    if is_fit(result):
        names = [*_parameters(result), *(name for name in ("reduced_chi2", "error_scale") if name in result)]
        views = {name: partial(_parameter, name=name) for name in names if result[name].ndim}
        if _dim_along(result) is None:
            return views  # type: ignore[return-value]
        has_room = result["data"].size <= MOST_CURVES * result.sizes[_dim_along(result)]
        return {"curves": _fitted_curves, **views} if has_room else {**views, "curves": _fitted_curves}
    by = set(_scanned(result)) if result.attrs.get("analysis") == SCAN else set()
    fields = kind.fields if (kind := kind_behind(result)) else {}
    names = [
        str(name)
        for name, each in result.data_vars.items()
        if each.dtype.kind in "biuf" and by & set(each.dims)
    ]
    names.sort(
        key=lambda name: (f"{name}_error" not in result, not (name in fields and fields[name].counting))
    )
    return {name: partial(_variable, name=name) for name in names}


def _scanned(scan: xr.Dataset) -> list[str]:
    return [name for name in str(scan.attrs.get("by", "")).splitlines() if name in scan.dims]


def _parameters(fit: xr.Dataset) -> list[str]:
    return [name for name in str(fit.attrs["fit_parameters"]).split() if name in fit]


def _dim_along(fit: xr.Dataset) -> Any:
    """None if a selection has left no curves."""
    along = fit.coords.get(fit.attrs["along"])
    is_whole = along is not None and along.ndim and {"data", "data_error", "model", "residual"} <= set(fit)
    return along.dims[0] if is_whole and along is not None else None


def _each_curve(result: xr.Dataset, dims: list[Any]) -> Iterator[tuple[str, xr.Dataset, dict[str, Any]]]:
    """The label, the selection and the style of each."""
    for number, index in enumerate(np.ndindex(*(result.sizes[dim] for dim in dims))):
        label = ", ".join(_phrase(result[dim], i) for dim, i in zip(dims, index, strict=True))
        rounds, colour = divmod(number, len(COLOURS))
        style = {"color": COLOURS[colour], "marker": _MARKERS[rounds % len(_MARKERS)], "markersize": 4}
        yield label, result.isel(dict(zip(dims, index, strict=True))), style


def _phrase(axis: xr.DataArray, position: int) -> str:
    value, units = axis.values[position], axis.attrs.get("units", "")
    text = f"{value:g}" if axis.dtype.kind in "iuf" else str(value)
    return f"{axis.attrs.get('long_name', axis.name)} {text} {'' if units == 'pixel' else units}".strip()


def _legend(ax: Axes, n_curves: int) -> None:
    if 1 < n_curves <= MOST_CURVES:
        ax.legend(
            frameon=False, fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0.2
        )


def _median(values: xr.DataArray, dims: list[Any]) -> xr.DataArray:
    """NumPy would warn of each pixel without a value."""
    values = values.reset_coords(drop=True).astype(float)
    has_any = values.notnull().any(dims)
    return values.where(has_any, 0).median(dims).where(has_any).rename(values.name).assign_attrs(values.attrs)


def _against(ax: Axes, result: xr.Dataset, name: str, dims: list[Any], log: bool | None) -> Caption:
    """Along the first of `dims`, with a curve for the others. The median over any further dimension."""
    values, further = result[name], [dim for dim in result[name].dims if dim not in dims]
    drawn = xr.Dataset({"y": _median(values, further) if further else values.reset_coords(drop=True)})
    if not further and f"{name}_error" in result:
        drawn["error"] = result[f"{name}_error"].variable
    axis, n_curves = result[dims[0]], math.prod(result.sizes[dim] for dim in dims[1:])
    x = axis.values if axis.dtype.kind in "iufM" else [literal(each, 24) for each in axis.values]
    for label, curve, style in _each_curve(drawn.compute(), dims[1:]):
        error = abs(curve["error"].values) if "error" in curve and curve["error"].notnull().any() else None
        ax.errorbar(x, curve["y"].values.astype(float), error, label=literal(label, 40), linewidth=1, **style)
    low, high = float(drawn["y"].min()), float(drawn["y"].max())
    if log or (log is None and 0 < 50 * low < high):
        log_y(ax)
    if np.isnan(high):
        say(ax, "no data")
    finish_chart(ax, label_of(axis), label_of(values), legend=False)
    _legend(ax, n_curves)
    return Caption(_title(values), f"median over {literal(', '.join(map(str, further)))}" * bool(further))


def _title(values: xr.DataArray) -> str:
    return capitalised(label_of(values).partition(" [")[0])


def _variable(
    ax: Axes, scan: xr.Dataset, name: str, *, x: str | None = None, log: bool | None = None
) -> Caption:
    dims = [dim for dim in _scanned(scan) if dim in scan[name].dims]
    if x is not None and x not in dims:
        raise KelpieError(f"x is {x!r}, which is not scanned here. Choose from {', '.join(dims)}.")
    dims.sort(key=lambda dim: (dim != x, -scan.sizes[dim]))
    return _against(ax, scan, name, dims, log)


def _parameter(ax: Axes, fit: xr.Dataset, name: str, *, log: bool | None = None) -> Caption:
    values = fit[name]
    if set(_MAP) <= set(values.dims):
        further = [dim for dim in values.dims if dim not in _MAP]
        draw_map(ax, _median(values, further) if further else values, log=bool(log), clip=True)
        said = f"median over {literal(', '.join(map(str, further)))}" * bool(further)
    else:
        said = _against(
            ax, fit, name, sorted(values.dims, key=lambda dim: -fit.sizes[dim]), bool(log)
        ).summary
    n_lacking = int(values.isnull().sum())
    lacking = f"{n_lacking:,} of {values.size:,} have no fit" * bool(n_lacking)
    return Caption(_title(values), "; ".join(filter(None, (said, lacking))))


def _fitted_curves(ax: Axes, fit: xr.Dataset, *, log: bool | None = None) -> Caption:
    dim, along, model = _dim_along(fit), fit.attrs["along"], fit.attrs.get("fit_model", "")
    dims = [each for each in fit["data"].dims if each != dim]
    if (n_curves := math.prod(fit.sizes[each] for each in dims)) > MOST_CURVES:
        raise KelpieError(
            f"The fit has {n_curves:,} curves, and a figure holds {MOST_CURVES}. "
            f"Select some, as in fit.isel({dims[-1]}=0)."
        )
    fit = fit.sortby(along)
    x, below = fit[along].values.astype(float), ax.inset_axes((0, -0.32, 1, 0.27), sharex=ax)
    for label, curve, style in _each_curve(fit, dims):
        error = curve["data_error"].values if curve["data_error"].notnull().any() else None
        points: dict[str, Any] = style | {"linestyle": "none"}
        ax.errorbar(x, curve["data"].values, error, elinewidth=1, label=literal(label, 40), **points)
        below.plot(x, curve["residual"].values, **points)
        fine, line = x, curve["model"].values  # a user's function is not stored
        if model in MODELS and _parameters(fit) == list(MODELS[model].parameters):
            fine = np.linspace(x[0], x[-1], 400)
            parameters = {name: curve[name].values for name in _parameters(fit)}
            line = MODELS[model].function(model_x(model, along, fine), **parameters)
        ax.plot(fine, line, color=style["color"], linewidth=1.2)
    if log or (log is None and model == "arrhenius" and (fit["data"] != 0).all()):
        log_y(ax)
    below.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    reach = 1.15 * max(2.5, float(abs(fit["residual"]).fillna(0).max()))
    below.set_ylim(-reach, reach)
    ax.tick_params(labelbottom=False)
    finish_chart(ax, "", label_of(fit["data"]), legend=False)
    finish_chart(below, label_of(fit[along]), "residual [\N{GREEK SMALL LETTER SIGMA}]")
    _legend(ax, n_curves)
    return Caption(f"Fit of {literal(model_name(fit))}", _summary(fit, n_curves))


def model_name(fit: xr.Dataset) -> str:
    return str(fit.attrs.get("fit_model") or fit.attrs.get("fit_function", ""))


def _summary(fit: xr.Dataset, n_curves: int) -> str:
    reasons = [text for text in fit["nan_reason"].values.flat if text] if "nan_reason" in fit else []
    if n_curves > 1:
        return f"{len(reasons)} of {n_curves} curves have no fit" * bool(reasons)
    if reasons:
        return literal("no fit: " + reasons[0].partition(": ")[2].partition(". ")[0], 90)
    said = [f"{name} {_stated(fit, name)} {_units(fit[name])}".strip() for name in _parameters(fit)[:4]]
    if "reduced_chi2" in fit and np.isfinite(chi2 := fit["reduced_chi2"].item()):
        said.append(f"reduced χ² {chi2:.2f}")
    return "\n".join(literal(", ".join(said[start : start + 2]), 70) for start in range(0, len(said), 2))


def _units(values: xr.DataArray) -> str:
    return str(values.attrs.get("units", "")).replace("unspecified", "")


def _stated(curve: xr.Dataset, name: str) -> str:
    value, error, upper = (
        curve[name + end].item() if name + end in curve else np.nan for end in ("", "_error", "_upper")
    )
    if np.isnan(value):
        return "" if np.isnan(upper) else f"< {short(upper)}"
    return with_error(value, error)


def parameter_table(fit: xr.Dataset) -> pd.DataFrame:
    """A row for each curve. Of more than a figure holds, a row for each parameter's spread."""
    names = _parameters(fit)
    headings = [name + (f" [{units}]" if (units := _units(fit[name])) else "") for name in names]
    if fit["reduced_chi2"].size <= MOST_CURVES:
        rows = [
            {"Curve": label}
            | {heading: _stated(curve, name) for heading, name in zip(headings, names, strict=True)}
            | {"Reduced χ²": f"{curve['reduced_chi2'].item():.2f}".replace("nan", "")}
            | {"No fit": curve["nan_reason"].item().partition(": ")[2]}
            for label, curve, _ in _each_curve(fit, list(fit["reduced_chi2"].dims))
        ]
        table = pd.DataFrame(rows)
        return table.loc[:, (table != "").any()]
    rows = []
    for heading, name in zip([*headings, "Reduced χ²"], [*names, "reduced_chi2"], strict=True):
        values = pd.Series(fit[name].values.ravel()).dropna()
        errors = pd.Series(fit[f"{name}_error"].values.ravel() if f"{name}_error" in fit else [], dtype=float)
        low, median, high = values.quantile([0.16, 0.5, 0.84])
        rows.append(
            {"Parameter": heading, "Fits": f"{len(values):,} of {fit[name].size:,}"}
            | ({"Median": f"{median:.4g}", "Central 68 %": f"{low:.4g} to {high:.4g}"} if len(values) else {})
            | ({"Median error": f"{errors.median():.2g}"} if errors.notna().any() else {})
        )
    return pd.DataFrame(rows).fillna("")
