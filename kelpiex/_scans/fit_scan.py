"""Fits a model along one dimension of a scan, at every other coordinate."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from scipy import constants

from kelpiex._camera.metadata import readout_share
from kelpiex._compat.xarray_internals import dataset_of
from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import KINDS
from kelpiex._physics.fitting.curve_fit import Fits, Model, fit_curves
from kelpiex._physics.fitting.likelihood import CountedPoints, Floats, Points
from kelpiex._physics.fitting.scan_models import MODELS, model_of_function
from kelpiex._schema.labelled import as_dataset
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import PAIRS, shared_part, statistical_error_of
from kelpiex._schema.spec import Counting
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import require_memory

FIT = "scan_fit"
ALONG_THE_SCAN = ("data", "data_error", "model", "residual")
_OF_EVERY_FIT = (*ALONG_THE_SCAN, "reduced_chi2", "error_scale", "nan_reason")
_EQUAL_LENGTH = 1e-3  # runs whose frames differ by more than this share have no comparable sums
_LARGEST_SHARE = 0.99
_STEP = 1e-3  # of a parameter's error, for its slope
_METHODS = {
    "counts": "The fit maximises the likelihood of the counts.",
    "errors": "The fit is by least squares, with the stated errors.",
    "scatter": "The variable has no errors. The points weigh the same, and their scatter gives the errors.",
}


def fit_scan(
    scan: xr.Dataset | xr.DataTree,
    variable: str,
    model: str | Callable[..., Any],
    *,
    along: str,
    fixed: Mapping[str, float] | None = None,
) -> xr.Dataset:
    """Fit a curve along one dimension of a scan, for each pixel and each value of the other dimensions.

    A variable that rests on counts is fitted by their Poisson likelihood, so that counts near zero do
    not bias it. Any other is fitted by least squares with its `_error`. Where it has a
    `_statistical_error`, that weighs the points, and the rest enters the errors of the parameters it moves.

    | model | curve | parameters |
    |---|---|---|
    | `"arrhenius"` | A exp(-E / kT) | `activation_energy` (eV), `log_prefactor` |
    | `"breakdown"` | zero, then linear | `breakdown_voltage`, `slope` |
    | `"fringe"` | mean (1 + V cos(2 pi (x - phase) / period)) | `visibility`, `phase`, `period`, `mean` |
    | `"dip"` | top (1 - V Gaussian) | `visibility`, `centre`, `width` (sigma), `top` |
    | `"dead_time"` | r / (1 + r dead_time), r linear in x | `dead_time` (ps), `slope`, `dark_rate` |

    The Poisson likelihood serves `dcr`, the hitmap's variables, `pair_rate` and `n_coincidences`. It also
    serves a variable of your own that is a count, or a multiple of one whose `_error` is the same multiple
    of its root. For a variable without an `_error`, the scatter of the points gives the errors.

    Where a parameter rests on a count or two, the breakdown voltage's error is up to 1.7 times too large. A
    visibility near 1 has a larger error downwards than upwards, and with noise it can exceed 1.

    Args:
        scan: A scan from `load_scan`, a selection of one, or a Dataset of your own.
        variable: The variable to fit, such as `"dcr"` or `"pair_rate"`.
        model: A name from the table, or a function `f(x, name=start, ...)` whose keywords are fitted.
        along: The dimension, or a coordinate along one. For `"arrhenius"`, a name that ends in `_c` is
            in Celsius, and one that ends in `_k` in kelvin.
        fixed: Parameters to hold at a known value, as in `{"period": 180}`.

    Returns:
        Each parameter with its `_error`, and `reduced_chi2`. Along the scan there are the `data`, the
        fitted `model` and the `residual` in standard deviations. Where the points scatter more than their
        noise allows, the errors are widened by `error_scale`. A fit that the data does not determine is
        NaN, and `nan_reason` says why.

    Examples:
        >>> scan = kx.load_scan("demo/results", "pair_statistics", by="power_mw")
        >>> fit = kx.fit_scan(scan, "pair_rate", lambda x, brightness=1: brightness * x, along="power_mw")
        >>> bool(fit.brightness > 10 * fit.brightness_error)
        True
    """
    ds = as_dataset(scan)
    values = _numbers(ds, variable)
    dim, places = _axis(ds, values, along)
    name = model if isinstance(model, str) else getattr(model, "__name__", "function")
    if not callable(model) and not (isinstance(model, str) and model in MODELS):
        raise KelpieError(f"model is {model!r}. Choose from {', '.join(MODELS)}, or give a function.")
    x = model_x(name if isinstance(model, str) else "", along, places)
    chosen = MODELS[model] if isinstance(model, str) else model_of_function(model, x)
    held = _held(chosen, fixed or {})
    values = values.transpose(..., dim)
    coords = {
        key: each.variable.compute()
        for key, each in ds[variable].coords.items()
        if key in (*values.dims, along, *PAIRS) or not each.ndim
        if key not in ("nan_reason", "result_file")
    }
    names = [key + end for key in chosen.parameters for end in ("", "_error")]
    if taken := [
        key for key in names if key in (*_OF_EVERY_FIT, *values.dims, along) or names.count(key) > 1
    ]:
        raise KelpieError(f"The fit has a variable {taken[0]} already. Give that parameter another name.")

    require_memory(120 * values.size, f"Fitting {variable}", "Select some of its pixels or bins first.")
    points, method, labels = _points(ds, variable, values, dim, as_rate=model == "dead_time")
    fits = fit_curves(chosen, x, points, held, errors_known=method != "scatter")
    if (shares := _shared_range(ds, variable, values, dim, as_rate=model == "dead_time")).any():
        fits = fits._replace(errors=np.hypot(fits.errors, _moved(chosen, x, fits, shares)))
    units = {
        "x": coords[along].attrs.get("units", "") if along in coords else "",
        "y": labels.get("units", ""),
    }
    variables = _labelled(fits, points, method, chosen, values, labels, units)
    for key in ALONG_THE_SCAN:
        variables[key] = variables[key].transpose(*ds[variable].dims)

    record = Provenance.of(ds.attrs).noting(_METHODS[method], kind="method")
    record = record.noting(*(f"{key} is held at {value:g}." for key, value in held.items()), kind="method")
    if n_missing := int((~points.known)[points.known.any(axis=1) | ~points.known.any()].sum()):
        causes = (
            {str(text).partition("\n")[0] for text in ds["nan_reason"].values.flat}
            if "nan_reason" in ds
            else set()
        )
        cause = f" The scan's nan_reason has: {first_few(sorted(causes - {''}), 2, ' ')}" * any(causes)
        record = record.noting(f"{n_missing:,} points have no value or no error, and are left out.{cause}")
    if n_widened := int((fits.error_scale > 1).sum()):
        record = record.noting(
            f"{n_widened:,} of {len(fits.reason):,} curves scatter more than their noise allows, so their "
            "errors are multiplied by error_scale."
        )
    attrs = record.attrs() | {"analysis": FIT, "variable": variable, "along": along}
    attrs |= {"fit_model" if isinstance(model, str) else "fit_function": name}
    attrs |= {"fit_parameters": " ".join(chosen.parameters)}
    return dataset_of(
        coords | variables, {*coords, "nan_reason"} - (variables.keys() - {"nan_reason"}), attrs
    )


def model_x(model: str, along: str, places: Floats) -> Floats:
    """The values of `along` as the model of this name takes them."""
    if model != "arrhenius":
        return places
    if not along.lower().endswith(("_c", "_k")):
        raise KelpieError(
            f"{along} does not tell its unit of temperature. Give it a name that ends in _c for Celsius "
            f'or _k for kelvin, as by scan.rename({along}="{along}_c").'
        )
    kelvin = places + constants.zero_Celsius * along.lower().endswith("_c")
    if kelvin.min() <= 0:
        raise KelpieError(
            f"{along} reaches {places.min():g}, which is not above absolute zero. Check its unit."
        )
    return kelvin


def kind_behind(scan: xr.Dataset) -> Kind | None:
    return KINDS.get(str(scan.attrs.get("scan_kind", "")))


def _numbers(ds: xr.Dataset, name: str) -> xr.Variable:
    choices = [str(key) for key, each in ds.data_vars.items() if each.dtype.kind in "iuf"]
    if name not in choices:
        shown = first_few([key for key in choices if not key.endswith("_error")], 30)
        raise KelpieError(f"The scan has no numbers called {name!r}. Choose from {shown}.")
    if not ds.variables[name].size:
        raise KelpieError(f"The selection holds no value of {name}. Select at least one.")
    return ds.variables[name]


def _axis(ds: xr.Dataset, values: xr.Variable, along: str) -> tuple[Any, Floats]:
    """The dimension that `along` runs along, and its values."""
    found = ds.coords.get(along) if isinstance(along, str) else None
    if found is None or found.ndim != 1 or found.dims[0] not in values.dims:
        choices = ", ".join(str(dim) for dim in values.dims if dim in ds.coords) or "none"
        raise KelpieError(
            f"along is {along!r}, which is no labelled dimension of the variable. It has {choices}."
        )
    if found.dtype.kind not in "iuf" or not np.isfinite(found.values).all():
        shown = first_few(found.values.tolist())
        raise KelpieError(f"{along} is {shown}, and a fit needs numbers. Assign a coordinate of numbers.")
    return found.dims[0], found.values.astype(float)


def _held(model: Model, fixed: Mapping[str, Any]) -> dict[str, float]:
    is_valid = isinstance(fixed, Mapping) and fixed.keys() < model.parameters.keys()
    if not is_valid or not all(
        isinstance(each, Real) and np.isfinite(float(each)) for each in fixed.values()
    ):
        raise KelpieError(
            f"fixed is {fixed!r}. Give numbers for some, but not all, of {', '.join(model.parameters)}."
        )
    return {name: float(value) for name, value in fixed.items()}


def _curves(values: xr.Variable, dim: Any, each: Any) -> Floats:
    """A number or a DataArray as (curve, point), like `values`."""
    labelled = each.variable if isinstance(each, xr.DataArray) else xr.Variable((), each)
    return labelled.set_dims(values.sizes).values.astype(float).reshape(-1, values.sizes[dim])


def _shared_range(ds: xr.Dataset, name: str, values: xr.Variable, dim: Any, *, as_rate: bool) -> Floats:
    """The shares (curve, point) by which open questions about the camera may move all points together.

    They are enlarged, so that a shift to first order covers the whole range.
    """
    curves, names = partial(_curves, values, dim), (name, f"{name}_error", statistical_error_of(name))
    settings = ("shutter_s", "frame_period_s")
    if as_rate:  # the dead time is fitted, which leaves the readout
        if not kind_behind(ds) or not all(each in ds.variables for each in settings):
            return np.zeros(1)
        share = curves(
            xr.apply_ufunc(readout_share, *(ds[each].compute() for each in settings), vectorize=True)
        )
        return share / (1 - share)
    if not all(each in ds and set(ds[each].dims) <= set(values.dims) for each in names):
        return np.zeros(1)
    y, error, statistical = (curves(ds[each]) for each in names)
    with np.errstate(all="ignore"):
        share = shared_part(error, statistical) / np.where(y > 0, y, np.nan)
    share = np.where(np.isnan(share), np.fmin.reduce(share, axis=1, keepdims=True), share)
    return np.asarray(-np.log1p(-np.nan_to_num(share).clip(max=_LARGEST_SHARE)))


def _moved(model: Model, x: Floats, fits: Fits, shares: Floats) -> Floats:
    """How far the parameters (curve, parameter) follow when the points move by these shares."""
    good = np.isfinite(fits.errors).all(axis=1)
    values, errors, moved = fits.values[good], fits.errors[good], np.zeros_like(fits.errors)
    if not good.any():
        return moved

    def curve(step: Floats) -> Any:
        columns = (values + errors * step).T[..., None]
        return model.function(x, **dict(zip(model.parameters, columns, strict=True)))

    # In units of the errors, so a held parameter has no slope and stays.
    with np.errstate(all="ignore"):
        steps, sigma = _STEP * np.eye(values.shape[1]), fits.sigma[good]
        slopes = np.stack([(curve(each) - curve(-each)) / (2 * _STEP * sigma) for each in steps], axis=1)
        slopes, pulls = np.nan_to_num(slopes), np.nan_to_num(shares[good] * fits.model[good] / sigma)
    normal = slopes @ slopes.swapaxes(1, 2) + 1e-12 * np.eye(len(steps))
    moved[good] = errors * np.linalg.solve(normal, slopes @ pulls[..., None])[..., 0]
    return moved


def _points(
    ds: xr.Dataset, name: str, values: xr.Variable, dim: Any, *, as_rate: bool
) -> tuple[Points, str, dict[str, Any]]:
    """The curves with their noise, the key of the method, and the labels of the values."""
    curves = partial(_curves, values, dim)
    y, stated = curves(ds[name]), ds.get(statistical_error_of(name), ds.get(f"{name}_error"))
    error = curves(stated) if stated is not None and set(stated.dims) <= set(values.dims) else None
    labels = {"long_name": name} | {
        key: values.attrs[key] for key in ("long_name", "units") if key in values.attrs
    }
    kind = kind_behind(ds)
    field = kind.fields.get(name) if kind else None
    counting, per_open_second, is_total = None, None, bool(field and field.adds)
    if kind and field and field.counting:
        with suppress(KeyError, AttributeError), np.errstate(all="ignore"):  # a selection may lack the sums
            found = field.counting(ds.reset_coords())
            # Repeats that are not pooled are averaged, and so are their counts.
            n = np.maximum(curves(ds["n_runs"]), 1) if "n_runs" in ds and not kind.computation.derive else 1
            step, background, variance, per_open_second = map(curves, found[:4])
            counting, is_total = Counting(step / n, background * n, variance * n), is_total or found.is_total
    # Values that no count could give were changed by the user, as by taking off another scan.
    if counting is None or (y < -counting.step * (1.5 * counting.background + 0.5)).any():
        counting = _recognised_counts(y, error, is_whole=values.dtype.kind in "iu" or is_total)
    if is_total or (not field and counting and np.allclose(counting.step, 1)):
        _require_equal_runs(ds, name, curves, y)

    if as_rate:
        if per_open_second is None and not field and labels.get("units", "1/s") in ("1/s", "Hz", "cps"):
            per_open_second = np.ones_like(y)
        if per_open_second is None or not np.isfinite(per_open_second).any():
            raise KelpieError(
                f"{name} is no rate of counts in the open shutter, so it gives no dead time. "
                "Fit the rate of a hitmap, or the dcr, of a count program."
            )
        y, error = y * per_open_second, None if error is None else error * per_open_second
        counting = counting and counting._replace(step=counting.step * per_open_second)
        labels = {"long_name": "count rate in the open shutter", "units": "1/s"}
    if counting:
        noise = counting.step, counting.background, counting.background_variance
        return CountedPoints(y, *(np.broadcast_to(each, y.shape) for each in noise)), "counts", labels
    if error is not None:
        return Points(y, error), "errors", labels
    size = np.nan_to_num(abs(y), posinf=0).max(axis=1, keepdims=True)
    return Points(y, np.broadcast_to(1e-4 * np.where(size > 0, size, 1), y.shape)), "scatter", labels


def _recognised_counts(y: Floats, error: Floats | None, *, is_whole: bool) -> Counting | None:
    """A user's variable rests on counts if it is one, or if (value / error)^2 is always a whole number."""
    known = np.isfinite(y)
    if (y[known] < 0).any():
        return None
    if error is None:
        return Counting(np.ones_like(y)) if is_whole or (y[known] % 1 == 0).all() else None
    with np.errstate(all="ignore"):
        seen = known & (y > 0) & np.isfinite(error)
        counts, step = (y / error)[seen] ** 2, np.where(seen, error**2 / y, 0)
        # An error of 1 % gives whole numbers too, but always the same.
        if not seen.any() or not np.allclose(counts, counts.round(), 0, 1e-4) or np.ptp(counts.round()) == 0:
            return None
        # So do whole values with one error for all, but then the step is in proportion to 1 / value.
        if np.ptp(error[seen]) <= 1e-9 * error[seen].max():
            return None
        # A point without counts takes the step of the other curves there, or else of its own curve.
        means = (step.sum(axis, keepdims=True) / seen.sum(axis, keepdims=True) for axis in (0, 1))
        of_point, of_curve = means
        return Counting(np.where(seen, step, np.where(np.isnan(of_point), of_curve, of_point)))


def _require_equal_runs(ds: xr.Dataset, name: str, curves: Callable[[Any], Floats], y: Floats) -> None:
    if "run_frames" in ds and set(ds["run_frames"].dims) <= set(ds[name].dims):
        frames = np.where(np.isfinite(y), curves(ds["run_frames"]), np.nan)
        least, most = np.fmin.reduce(frames, axis=1), np.fmax.reduce(frames, axis=1)
        if (uneven := most > least * (1 + _EQUAL_LENGTH)).any():
            raise KelpieError(
                f"{name} grows with the length of a run, and the points have from {least[uneven][0]:,.0f} to "
                f"{most[uneven][0]:,.0f} frames. Fit a rate. For a count of your own, divide it and its "
                "square root, as the _error, by scan.run_frames."
            )


def _labelled(
    fits: Fits,
    points: Points,
    method: str,
    model: Model,
    values: xr.Variable,
    labels: Mapping[str, Any],
    units: Mapping[str, str],
) -> dict[Any, xr.Variable]:
    def labelled(array: Any, long_name: str, its_units: str = "") -> xr.Variable:
        n_dims = values.ndim - (array.ndim == 1)
        attrs = {"long_name": long_name} | ({"units": its_units} if its_units else {})
        return xr.Variable(
            values.dims[:n_dims], array.reshape(values.shape[:n_dims]).copy(), attrs, fastpath=True
        )

    variables = {}
    for column, (name, (long_name, template)) in enumerate(model.parameters.items()):
        unit = "unspecified" if "{x}" in template and not units["x"] else template.format(**units)
        unit = "1" * unit.startswith("/") + unit
        variables[name] = labelled(fits.values[:, column], long_name, unit)
        variables[f"{name}_error"] = labelled(fits.errors[:, column], f"error of the {long_name}", unit)
        if name in model.bounded:
            variables[f"{name}_upper"] = labelled(
                fits.upper[:, column], f"upper bound of the {long_name}", unit
            )
    with np.errstate(all="ignore"):
        own = np.nan if method == "scatter" else np.sqrt(points.variance(points.values))
    return variables | {
        "reduced_chi2": labelled(fits.reduced_chi2, "reduced chi-square"),
        "error_scale": labelled(fits.error_scale, "factor by which the errors were widened"),
        "data": labelled(points.values, labels["long_name"], units["y"]),
        "data_error": labelled(
            np.where(np.isnan(fits.sigma), own, fits.sigma), "noise of the data", units["y"]
        ),
        "model": labelled(fits.model, "fitted curve", units["y"]),
        "residual": labelled((points.values - fits.model) / fits.sigma, "residual in standard deviations"),
        "nan_reason": labelled(fits.reason, "why a fit is NaN"),
    }
