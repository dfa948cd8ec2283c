"""The curves that are fitted along a scan: their equations, starting values and limits."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from scipy import constants

from kelpiex._physics.fitting.curve_fit import Fitted, Model, Parameter, best_linear_fit
from kelpiex._physics.fitting.likelihood import Floats
from kelpiex._util.errors import KelpieError

BOLTZMANN_EV = constants.k / constants.e
_PS = 1e-12
_MOST_PLACES = 48  # at which the search for a starting value tries a threshold or a dip
Fixed = Mapping[str, float]


def _places(x: Floats) -> Floats:
    """The values of x, and those halfway between them."""
    distinct = np.unique(x)
    return np.quantile(distinct, np.linspace(0, 1, min(2 * len(distinct) - 1, 2 * _MOST_PLACES)))


def _spacing_and_span(x: Floats) -> tuple[float, float]:
    distinct = np.unique(x)
    return (float(np.median(np.diff(distinct))), float(np.ptp(x))) if len(distinct) > 1 else (1, 1)


def _tried(name: str, fixed: Fixed, values: Any) -> Floats:
    return np.array([fixed[name]]) if name in fixed else np.asarray(values)


def _needs_two_points(fit: Fitted) -> dict[str, Any]:
    text = "signal: Fewer than two points lie clearly above zero. Extend the scan, or take longer runs."
    return {text: fit.over_zero < 1}


def arrhenius(kelvin: Floats, activation_energy: Floats, log_prefactor: Floats) -> Floats:
    """A exp(-E / kT), with E in eV."""
    return np.exp(log_prefactor - activation_energy / (BOLTZMANN_EV * kelvin))


def _arrhenius_start(kelvin: Floats, values: Floats, weights: Floats, fixed: Fixed) -> dict[str, Any]:
    energies = _tried("activation_energy", fixed, np.linspace(-0.5, 2, 26))
    hottest = kelvin.max() * BOLTZMANN_EV
    best, level = best_linear_fit(
        (arrhenius(kelvin, e, e / hottest)[None] for e in energies), values, weights
    )
    energy = energies[best]
    return {"activation_energy": energy, "log_prefactor": np.log(abs(level[:, 0])) + energy / hottest}


def breakdown(bias: Floats, breakdown_voltage: Floats, slope: Floats) -> Floats:
    """Zero up to the breakdown voltage, and then a straight line."""
    return slope * np.maximum(bias - breakdown_voltage, 0)


def _breakdown_start(bias: Floats, values: Floats, weights: Floats, fixed: Fixed) -> dict[str, Any]:
    below = bias.min() - np.ptp(bias) * np.geomspace(0.03, 10, 8)
    voltages = _tried("breakdown_voltage", fixed, np.append(below, _places(bias)))
    best, slope = best_linear_fit((np.maximum(bias - each, 0)[None] for each in voltages), values, weights)
    return {"breakdown_voltage": voltages[best], "slope": slope[:, 0]}


def _breakdown_restarts(bias: Floats, /, breakdown_voltage: Floats, slope: Floats) -> list[dict[str, Any]]:
    """A point at which the curve is zero does not pull on it, so each gap between points has a minimum."""
    spacing, _ = _spacing_and_span(bias)
    return [{"breakdown_voltage": breakdown_voltage + steps * spacing} for steps in (-1, -2, 1)]


def _breakdown_objections(fit: Fitted) -> dict[str, Any]:
    text = "slope: The values do not clearly rise along the scan. Widen it, or take longer runs."
    return _needs_two_points(fit) | {text: fit.value.slope < 3 * fit.error.slope}


def fringe(x: Floats, visibility: Floats, phase: Floats, period: Floats, mean: Floats) -> Floats:
    """mean (1 + V cos(2 pi (x - phase) / period))."""
    return mean * (1 + visibility * np.cos(2 * np.pi * (x - phase) / period))


def _fringe_start(x: Floats, values: Floats, weights: Floats, fixed: Fixed) -> dict[str, Any]:
    """Evenly spaced points cannot tell a period from its aliases, so it must span two steps or more."""
    spacing, span = _spacing_and_span(x)
    cycles = np.arange(0.25, max(min(span / spacing, 8 * len(x)) / 2, 0.3), 0.125)
    periods = _tried("period", fixed, span / cycles)
    middle = x.mean()
    angles = (2 * np.pi * (x - middle) / each for each in periods)
    best, terms = best_linear_fit((np.array([x**0, np.cos(a), np.sin(a)]) for a in angles), values, weights)
    mean, cosine, sine = terms.T
    return {
        "visibility": np.hypot(cosine, sine) / mean,
        "phase": middle + np.arctan2(sine, cosine) / (2 * np.pi) * periods[best],
        "period": periods[best],
        "mean": mean,
    }


def _fringe_canonical(x: Floats, fixed: Fixed, /, **p: Floats) -> dict[str, Floats]:
    """The phase is the first maximum from zero on, or from the nearest place that the scan covers."""
    period = abs(p["period"])
    if "phase" in fixed:
        return p | {"period": period}
    # The margin keeps a phase of about zero from jumping by a period with the noise.
    start = np.clip(0, x.min(), np.maximum(x.min(), x.max() - period)) - period / 20
    phase = start + (p["phase"] + period / 2 * (p["visibility"] < 0) - start) % period
    return p | {"visibility": abs(p["visibility"]), "phase": phase, "period": period}


_NO_FRINGE = (
    "fringe: There is no significant fringe, so visibility has only an upper bound. Take longer runs."
)


def _fringe_objections(fit: Fitted) -> dict[str, Any]:
    return {
        _NO_FRINGE: fit.over_constant < 1,
        "period: The scan does not determine the period. Widen it, or give the period with fixed=.": (
            fit.value.period < 5 * fit.error.period
        ),
        "mean: The mean is not clearly above zero. Take longer runs.": fit.value.mean < 3 * fit.error.mean,
    }


def dip(x: Floats, visibility: Floats, centre: Floats, width: Floats, top: Floats) -> Floats:
    """top (1 - V exp(-(x - centre)^2 / (2 width^2)))."""
    return top * (1 - visibility * np.exp(-(((x - centre) / width) ** 2) / 2))


def _dip_start(x: Floats, values: Floats, weights: Floats, fixed: Fixed) -> dict[str, Any]:
    spacing, span = _spacing_and_span(x)
    widths = _tried("width", fixed, np.geomspace(spacing * 0.7, max(span / 3, spacing), 5))
    shapes = np.array(list(product(_tried("centre", fixed, _places(x)), widths)))
    bases = (np.array([x**0, -np.exp(-(((x - centre) / width) ** 2) / 2)]) for centre, width in shapes)
    best, terms = best_linear_fit(bases, values, weights)
    top, depth = terms.T
    return {"visibility": depth / top, "centre": shapes[best, 0], "width": shapes[best, 1], "top": top}


def _dip_objections(fit: Fitted) -> dict[str, Any]:
    value, error = fit.value, fit.error
    is_inside = (fit.x < value.centre[:, None]).any(axis=1) & (fit.x > value.centre[:, None]).any(axis=1)
    return {
        "dip: There is no significant dip. Check the range of the scan, or take longer runs.": (
            fit.over_constant < 1
        ),
        "centre: The bottom of the dip lies outside the scan. Extend the scan.": ~is_inside,
        "width: The scan does not resolve the dip's width. Take finer steps, and reach past both flanks.": (
            value.width < 3 * error.width
        ),
        "top: The level beside the dip is not determined. Reach further past its flanks.": (
            value.top < 3 * error.top
        ),
    }


def dead_time(power: Floats, dead_time: Floats, slope: Floats, dark_rate: Floats) -> Floats:
    """r / (1 + r dead_time), with the true rate r = dark_rate + slope power in 1/s and the time in ps."""
    rate = dark_rate + slope * power
    return rate / np.maximum(1 + rate * dead_time * _PS, 1e-6)


def _dead_time_start(power: Floats, values: Floats, weights: Floats, fixed: Fixed) -> dict[str, Any]:
    """The equation is linear in 1, power and power times the measured rate."""
    roots = np.sqrt(weights)
    terms = np.stack(np.broadcast_arrays(1, power, -power * values), axis=-1) * roots[..., None]
    norms = np.linalg.norm(terms, axis=1, keepdims=True).clip(1e-300)
    solved = (np.linalg.pinv(terms / norms) @ (values * roots)[..., None])[..., 0] / norms[:, 0]
    offset, slope, bend = solved.T
    longest = 0.9 / values.max(axis=1)
    return {"dead_time": np.clip(bend / slope, 0, longest) / _PS, "slope": slope, "dark_rate": offset}


def _dead_time_fano(rate: Floats, dead_time: Floats, **others: Floats) -> Floats:
    """Dead time evens out the gaps between counts. This holds in a shutter of many dead times."""
    return np.clip(1 - rate * dead_time * _PS, 0.03, 1) ** 2


def _dead_time_objections(fit: Fitted) -> dict[str, Any]:
    text = "slope: The rate does not clearly rise with the power. Include lower powers, or take longer runs."
    return {text: (fit.over_constant < 1) | (fit.value.slope < 3 * fit.error.slope)}


MODELS = {
    "arrhenius": Model(
        function=arrhenius,
        parameters={
            "activation_energy": Parameter("activation energy", "eV"),
            "log_prefactor": Parameter("natural logarithm of the prefactor"),
        },
        start=_arrhenius_start,
        objections=_needs_two_points,
    ),
    "breakdown": Model(
        function=breakdown,
        parameters={
            "breakdown_voltage": Parameter("breakdown voltage", "{x}"),
            "slope": Parameter("slope above breakdown", "{y}/{x}"),
        },
        start=_breakdown_start,
        restarts=_breakdown_restarts,
        has_threshold=True,
        objections=_breakdown_objections,
    ),
    "fringe": Model(
        function=fringe,
        parameters={
            "visibility": Parameter("visibility"),
            "phase": Parameter("position of a maximum", "{x}"),
            "period": Parameter("period", "{x}"),
            "mean": Parameter("mean level", "{y}"),
        },
        start=_fringe_start,
        has_visibility=True,
        canonical=_fringe_canonical,
        objections=_fringe_objections,
        bounded={"visibility": _NO_FRINGE},
    ),
    "dip": Model(
        function=dip,
        parameters={
            "visibility": Parameter("visibility"),
            "centre": Parameter("centre of the dip", "{x}"),
            "width": Parameter("width of the dip (sigma)", "{x}"),
            "top": Parameter("level beside the dip", "{y}"),
        },
        start=_dip_start,
        has_visibility=True,
        canonical=lambda x, fixed, /, **p: p | {"width": abs(p["width"])},
        objections=_dip_objections,
    ),
    "dead_time": Model(
        function=dead_time,
        parameters={
            "dead_time": Parameter("dead time", "ps"),
            "slope": Parameter("true rate over power", "{y}/{x}"),
            "dark_rate": Parameter("true rate at zero power", "{y}"),
        },
        start=_dead_time_start,
        objections=_dead_time_objections,
        fano=_dead_time_fano,
    ),
}


def model_of_function(function: Callable[..., Any], x: Floats) -> Model:
    """The model of a user's `f(x, name=start, ...)`. It need not accept arrays of parameters."""
    name = getattr(function, "__name__", "The model")
    try:
        keywords = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:
        keywords = []
    starts = {each.name: each.default for each in keywords}
    if not starts or not all(isinstance(each, Real) and np.isfinite(float(each)) for each in starts.values()):
        raise KelpieError(
            f"{name} must take x and then keywords whose defaults are the starting values, as in "
            "def line(x, slope=1.0, offset=0.0)."
        )

    def curve_by_curve(x: Floats, /, **parameters: Floats) -> Floats:
        curves = np.full((len(next(iter(parameters.values()))), len(x)), np.nan)
        for row, curve in enumerate(curves):
            try:
                curve[:] = function(x.copy(), **{key: each[row, 0] for key, each in parameters.items()})
            except (ArithmeticError, ValueError):
                continue  # the fit has tried values outside the function's domain
        return curves

    def all_at_once(x: Floats, /, **parameters: Floats) -> Floats:
        found = function(x.copy(), **{key: each.copy() for key, each in parameters.items()})
        return np.asarray(found, float)

    trial = {
        key: start + (abs(start) or 1) * np.array([[0], [0.01], [-0.3]]) for key, start in starts.items()
    }
    with np.errstate(all="ignore"):
        first = np.asarray(function(x.copy(), **{key: float(each) for key, each in starts.items()}))
        if first.shape not in ((), x.shape) or first.dtype.kind not in "iuf" or not np.isfinite(first).all():
            raise KelpieError(f"At its starting values, {name} must return one finite number for each x.")
        expected = curve_by_curve(x, **trial)
        try:
            broadcasts = np.allclose(all_at_once(x, **trial), expected, rtol=1e-9, atol=0, equal_nan=True)
        except Exception:  # whatever it is, the function is not written for arrays of parameters
            broadcasts = False
    evaluate = all_at_once if broadcasts else curve_by_curve
    return Model(
        function=evaluate,
        parameters={key: Parameter(key) for key in starts},
        start=partial(_scaled_start, evaluate, starts),
    )


def _scaled_start(
    function: Callable[..., Floats], starts: Fixed, x: Floats, values: Floats, weights: Floats, fixed: Fixed
) -> dict[str, Any]:
    """Solves for the amplitudes and offsets, since no one starting value suits both dim and hot pixels."""
    starts = {**starts, **fixed}

    def shifted(names: list[str], by: float = 1) -> Floats:
        moved = {key: np.array([[each + by * (key in names)]], float) for key, each in starts.items()}
        return np.broadcast_to(function(x, **moved), (1, len(x)))[0]

    base, slopes = shifted([]), dict[str, Floats]()
    for name in (name for name in starts if name not in fixed):
        trial = slopes | {name: shifted([name]) - base}
        change, expected = shifted(list(trial), 2.5) - base, 2.5 * np.sum(list(trial.values()), axis=0)
        if abs(change - expected).max() < 1e-9 * abs(expected).max() and trial[name].any():
            slopes = trial
    if not slopes:
        return starts
    _, shifts = best_linear_fit([np.array(list(slopes.values()))], values - base, weights)
    return starts | {name: starts[name] + shift for name, shift in zip(slopes, shifts.T, strict=True)}
