"""Fits one model to many curves at once by maximum likelihood, and judges each fit.

The deviance is minimised by Levenberg-Marquardt steps on the Fisher matrix J' W J, where J is the model's
Jacobian and W holds the inverse variances that the model implies. The covariance is that matrix's inverse.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from kelpiex._physics.fitting.likelihood import CountedPoints, Floats, Points

_POINTS_AT_ONCE = 50_000
_MOST_STEPS = 200
_CONVERGED = 1e-5  # the fall in deviance that a further step promises
_LEAST_EIGENVALUE = 1e-11  # of the Fisher matrix with a unit diagonal
_MISFIT_CHANCE = 1e-3
_FEWEST_COUNTS = 10
# In deviance. Noise gives a fringe or a dip this much, somewhere in a scan, in under one curve of 10,000.
_LEAST_GAIN = 30

TOO_FEW_POINTS = "points: The curve has fewer points with a value than the fit needs. Take more runs."
TOO_FEW_COUNTS = f"counts: The whole curve has under {_FEWEST_COUNTS} counts. Take longer runs."
NO_MINIMUM = "fit: The fit found no best values. Check the model and its starting values, or widen the scan."
UNDETERMINED = "fit: The points do not determine every parameter. Widen the scan, or hold one with fixed=."
MISFIT = "model: The model leaves most of the curve's variation unexplained. Look at the plot."


class Parameter(NamedTuple):
    long_name: str
    units: str = ""  # in which {x} and {y} stand for those of the axes


class Fitted(NamedTuple):
    """What a model's own checks look at. The parameters are attributes of `value` and `error`."""

    x: Floats  # (curve, point), NaN where the point is missing
    value: SimpleNamespace
    error: SimpleNamespace
    # In units of the square of the least significance that counts, so that 1 is the threshold:
    over_constant: Floats  # how much better the model fits than a constant
    over_zero: Floats  # how much better than zero, without the value of x that shows it best


@dataclass(frozen=True, kw_only=True)
class Model:
    """`function(x, **parameters)` gets x along the last axis and parameters of the shape (curve, 1)."""

    function: Callable[..., Floats]
    parameters: Mapping[str, Parameter]
    # From x, the values, their weights and the fixed parameters to a starting value of each parameter.
    start: Callable[[Floats, Floats, Floats, Mapping[str, float]], Mapping[str, Any]]
    # From x and the first fit's parameters to further starts, where there may be a better minimum nearby.
    restarts: Callable[..., Iterable[Mapping[str, Any]]] = lambda x, /, **parameters: ()
    # Of the parameters that give the same curve, this chooses the ones to state.
    canonical: Callable[..., Mapping[str, Floats]] = lambda x, fixed, /, **parameters: parameters
    # The reasons to withhold a fit, each with the curves to which it applies. The first counts.
    objections: Callable[[Fitted], Mapping[str, Any]] = lambda fit: {}
    # For a parameter: the reason with which a fit still gives an upper bound on it.
    bounded: Mapping[str, str] = field(default_factory=dict)
    has_threshold: bool = False  # below which the curve is zero
    # A visibility rests on the few counts at the minimum. Their error is larger upwards, and that is stated.
    has_visibility: bool = False
    # The variance of a count over its mean, from the model's value and parameters.
    fano: Callable[..., Floats] | None = None


class Fits(NamedTuple):
    """The first axis is the curve. `values`, `errors` and `model` are NaN where there is a `reason`."""

    values: Floats  # (curve, parameter)
    errors: Floats
    upper: Floats  # two errors above the best value, where the model gives a bound
    model: Floats  # (curve, point)
    sigma: Floats  # the scatter that the model implies for each point
    reduced_chi2: Floats
    error_scale: Floats  # by which the errors were multiplied, since the points scatter too much
    reason: NDArray[np.object_]


def fit_curves(
    model: Model, x: Floats, points: Points, fixed: Mapping[str, float], *, errors_known: bool = True
) -> Fits:
    """Fit each curve of `points`. Unless `errors_known`, the errors follow from the scatter."""
    size = max(1, _POINTS_AT_ONCE // len(x))
    with np.errstate(all="ignore"):
        blocks = [
            _fit_block(model, x, points[start : start + size], fixed, errors_known)
            for start in range(0, len(points.values), size)
        ]
    return Fits(*map(np.concatenate, zip(*blocks, strict=True)))


def best_linear_fit(bases: Iterable[Floats], values: Floats, weights: Floats) -> tuple[Any, Floats]:
    """For each curve, the number of the basis (term, point) that fits it best, and the coefficients."""
    gain, best, coefficients = np.full(len(values), -np.inf), np.zeros(len(values), int), np.zeros(1)
    weighted = weights * values
    for number, basis in enumerate(bases):
        normal = np.tensordot(weights, basis[:, None] * basis, (1, 2))
        projected = weighted @ basis.T
        found = _solve(normal, projected, 1e-9)
        its_gain = (found * projected).sum(axis=1)
        better = its_gain > gain
        gain[better], best[better] = its_gain[better], number
        coefficients = np.where(better[:, None], found, coefficients)
    return best, coefficients


def _solve(matrix: Floats, vector: Floats, damping: Any) -> Floats:
    unit, scale = _with_unit_diagonal(matrix)
    unit = unit + np.multiply.outer(damping, np.eye(vector.shape[1]))
    return np.linalg.solve(unit, np.nan_to_num(vector * scale)[..., None])[..., 0] * scale


def _with_unit_diagonal(matrix: Floats) -> tuple[Floats, Floats]:
    scale = np.nan_to_num(np.einsum("cii->ci", matrix) ** -0.5, posinf=0)
    unit = matrix * scale[:, :, None] * scale[:, None, :]
    return np.where(np.isfinite(unit).all(axis=(1, 2), keepdims=True), unit, 0), scale


class _Curves:
    """A block of curves, with the parameters that the fit has reached."""

    def __init__(self, model: Model, x: Floats, points: Points, fixed: Mapping[str, float]) -> None:
        self.model, self.x, self.points, self.known = model, x, points, points.known
        self.free = [number for number, name in enumerate(model.parameters) if name not in fixed]
        values = np.where(self.known, points.values, 0)
        self.mean = values.sum(axis=1, keepdims=True) / self.known.sum(axis=1, keepdims=True)
        weights = np.where(self.known, 1 / points.variance((values + self.mean) / 2), 0)
        self.set({**model.start(x, values, np.nan_to_num(weights), fixed), **fixed})
        # The steps of the numerical derivatives adapt, so that no parameter's unit matters.
        self.steps = np.where(self.values == 0, 1e-9, 1e-6 * abs(self.values))[:, self.free]
        for _ in range(2):
            self._linearised(slice(None))

    def set(self, parameters: Mapping[str, Any]) -> None:
        columns = [np.broadcast_to(parameters[name], len(self.known)) for name in self.model.parameters]
        self.values = np.stack(columns, axis=1).astype(float)

    def named(self, columns: Floats) -> dict[str, Floats]:
        return dict(zip(self.model.parameters, columns.swapaxes(0, 1), strict=True))

    def curve(self, values: Floats) -> Floats:
        found = self.model.function(self.x, **self.named(values[..., None]))
        return np.broadcast_to(found, (len(values), len(self.x)))

    def total(self, each: Floats, rows: Any = slice(None)) -> Floats:
        return np.where(self.known[rows], each, 0).sum(axis=1)

    def deviance(self) -> Floats:
        return self.total(self.points.deviance(self.curve(self.values)))

    def _linearised(self, rows: Any) -> tuple[Floats, Floats, Floats]:
        """The curve, its Jacobian (curve, parameter, point), and the points' weights."""
        values, steps, known = self.values[rows], self.steps[rows], self.known[rows]
        curve, slopes = self.curve(values), []
        for column, step in zip(self.free, steps.T, strict=True):
            shift = np.outer(step, np.arange(values.shape[1]) == column)
            slopes.append((self.curve(values + shift) - self.curve(values - shift)) / (2 * step[:, None]))
        jacobian = np.where(known[:, None], np.stack(slopes, axis=1), 0)
        weights = np.where(known, 1 / self.points[rows].variance(curve), 0)
        resolution = (jacobian**2 * weights[:, None]).sum(axis=2) ** -0.5
        size = abs(values[:, self.free])
        wanted = np.clip(1e-3 * resolution, 1e-10 * size, 1e-2 * np.maximum(size, 1))
        self.steps[rows] = np.where(wanted > 0, wanted, steps / 1000)
        return curve, jacobian, weights

    def minimise(self, wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Returns which curves have converged."""
        deviance = self.deviance()
        damping, converged = np.full(len(deviance), 1e-2), np.zeros(len(deviance), bool)
        rows = np.flatnonzero(wanted & np.isfinite(deviance))
        for _ in range(_MOST_STEPS):
            if not rows.size:
                break
            points = self.points[rows]
            curve, jacobian, weights = self._linearised(rows)
            fisher = (jacobian * weights[:, None]) @ jacobian.swapaxes(1, 2)
            pull = np.where(self.known[rows], (points.values - curve) * weights, 0)
            score = (jacobian * pull[:, None]).sum(axis=2)
            promised = (score * _solve(fisher, score, 1e-12)).sum(axis=1)
            trial = self.values[rows]
            step = _solve(fisher, score, damping[rows])
            trial[:, self.free] += step
            reached = self.total(points.deviance(self.curve(trial)), rows)
            fall = deviance[rows] - reached
            better = fall > 0
            self.values[rows[better]], deviance[rows[better]] = trial[better], reached[better]
            # A step that gains far less than the quadratic approximation expects has overshot.
            expected = (step * (2 * score - (fisher @ step[..., None])[..., 0])).sum(axis=1)
            factor = np.select([fall > 0.6 * expected, fall > 0.3 * expected], [0.1, 1], 10)
            damping[rows] = np.maximum(damping[rows] * factor, 1e-12)
            # At a kink of the model no step helps, although the slope does not vanish.
            tolerance = _CONVERGED * np.maximum(1, deviance[rows] / len(self.x))
            converged[rows] = (
                (promised < tolerance) | (damping[rows] > 1e6) | (better & (fall < tolerance / 100))
            )
            rows = rows[~converged[rows]]
        return converged

    def retry(self, start: Mapping[str, Any], wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Minimise from another start. Returns the curves that it has improved, and leaves the others."""
        values, deviance = self.values, self.deviance()
        self.set({**self.named(values), **start})
        improved = self.minimise(wanted) & (self.deviance() < deviance)
        self.values = np.where(improved[:, None], self.values, values)
        return improved

    def errors(self) -> Floats:
        """NaN for a curve that leaves some combination of the parameters open."""
        curve, jacobian, weights = self._linearised(slice(None))
        if self.model.has_threshold:
            # A point that may as well be zero limits the threshold on one side only, and gives no error.
            jacobian = jacobian * (curve**2 * weights > 1.5)[:, None]
        level = curve
        for _ in range(4 if isinstance(self.points, CountedPoints) else 1):
            weights = np.where(self.known, 1 / self.points.variance(level), 0)
            unit, scale = _with_unit_diagonal((jacobian * weights[:, None]) @ jacobian.swapaxes(1, 2))
            eigenvalues, vectors = np.linalg.eigh(unit)
            eigenvalues[eigenvalues[:, 0] < _LEAST_EIGENVALUE] = np.nan
            root = scale[:, :, None] * vectors / np.sqrt(eigenvalues)[:, None]
            # No count at all is not a certain zero. So the curve is taken to be at least its own error.
            spread = np.linalg.norm(root.swapaxes(1, 2) @ jacobian, axis=1)
            level = np.fmax(curve + spread / 2 * self.model.has_visibility, spread)
        errors = np.zeros_like(self.values)
        errors[:, self.free] = np.linalg.norm(root, axis=2)
        return errors


def _fit_block(
    model: Model, x: Floats, points: Points, fixed: Mapping[str, float], errors_known: bool
) -> Fits:
    curves = _Curves(model, x, points, fixed)
    known, n_free = curves.known, len(curves.free)
    at_x = x[:, None] == np.unique(x)  # (point, distinct x)
    too_few = (known @ at_x).sum(axis=1) < n_free
    too_few |= known.sum(axis=1) < n_free + (not errors_known)
    too_dim = (
        curves.total(points.counts) < _FEWEST_COUNTS - 0.5 if isinstance(points, CountedPoints) else False
    )
    wanted = ~(too_few | too_dim)
    converged = curves.minimise(wanted)
    for start in model.restarts(x, **curves.named(curves.values)):
        converged |= curves.retry({**start, **fixed}, wanted)
    if model.fano and isinstance(points, CountedPoints):
        fano = model.fano(curves.curve(curves.values), **curves.named(curves.values[..., None]))
        points = curves.points = replace(points, step=points.step * np.nan_to_num(fano, nan=1))
        converged = curves.minimise(converged)
    curves.set(model.canonical(x, fixed, **curves.named(curves.values)))

    curve = curves.curve(curves.values)
    sigma = np.sqrt(points.variance(curve))
    chi2 = curves.total(((points.values - curve) / sigma) ** 2)
    mean, variance = map(curves.total, points.chi2_moments(curve))
    freedom = np.where(mean > n_free + 0.5, mean - n_free, np.nan)
    # With few counts chi-square has a wider distribution than usual. This one has its mean and variance.
    widening = variance / (2 * mean)
    scatters = special.chdtrc(freedom / widening, chi2 / widening) < _MISFIT_CHANCE
    scale = np.where(scatters | (not errors_known), np.sqrt(chi2 / freedom), 1)
    errors = curves.errors() * scale[:, None]

    deviance = points.deviance(curve)
    over_constant = curves.total(points.deviance(np.broadcast_to(curves.mean, curve.shape)) - deviance)
    over_zero = np.where(known, points.deviance(0 * curve) - deviance, 0) @ at_x
    # A scatter that was estimated from few points may be far too small.
    student = np.where(scale == 1, 0, special.stdtrit(freedom, _MISFIT_CHANCE / 2) ** 2)
    least_gain = 3**2 if errors_known else scale**2 * np.maximum(3**2, student)
    fitted = Fitted(
        np.where(known, x, np.nan),
        SimpleNamespace(**curves.named(curves.values)),
        SimpleNamespace(**curves.named(errors)),
        over_constant / scale**2 / np.maximum(_LEAST_GAIN, student),
        (over_zero.sum(axis=1) - over_zero.max(axis=1)) / least_gain,
    )
    is_misfit = scatters & errors_known & (scale > 2) & (over_constant < curves.total(deviance))
    objections = {TOO_FEW_POINTS: too_few, TOO_FEW_COUNTS: too_dim, MISFIT: is_misfit}
    objections |= model.objections(fitted)
    objections |= {NO_MINIMUM: ~converged, UNDETERMINED: ~np.isfinite(errors).all(axis=1)}
    reason = np.full(len(curve), "", object)
    for text, applies in reversed(objections.items()):
        reason[np.broadcast_to(applies, len(curve))] = text

    good = (reason == "")[:, None]
    is_bound = np.stack([reason == model.bounded.get(name) for name in model.parameters], axis=1)
    return Fits(
        np.where(good, curves.values, np.nan),
        np.where(good, errors, np.nan),
        np.where(is_bound, curves.values + 2 * errors, np.nan),
        np.where(good, curve, np.nan),
        np.where(good & known, sigma * (1 if errors_known else scale[:, None]), np.nan),
        np.where(converged & errors_known, chi2 / freedom, np.nan),
        np.where(good[:, 0], scale if errors_known else 1, np.nan),
        reason,
    )
