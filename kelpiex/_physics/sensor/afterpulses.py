"""Estimates afterpulsing from the products of a pixel's counts in one frame and in nearby frames.

If each count is followed by an afterpulse with the chance p, counts come in clusters of geometric size, and
their variance over their mean is the Fano factor F = (1 + p) / (1 - p). So F - 1 is the excess of the mean
n (n - 1) over the product of independent counts, divided by the mean n.

That product is taken from frames a few lags apart, along a straight line back to lag 0. Drift and blinking
raise all these lags alike, and cancel.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize

from kelpiex._physics.sensor.rates import Floats, Summary

REFERENCE_SPAN = 3  # the reference lags reach this many times as far as those that are measured
_CLEARLY = 5  # sigmas


class Products(NamedTuple):
    """Sums over frames. The last axis runs over pixels, and the lags start at 0."""

    hits: NDArray[Any]
    frame_pairs: NDArray[Any]  # (lag, pixel)
    own: NDArray[Any]  # (lag, pixel): n times the n that many frames later; at lag 0, n (n - 1)
    with_others: NDArray[Any]  # (lag, pixel): n times the other pixels' counts that many frames later


class Excess(NamedTuple):
    """What a pixel's products hold beyond those of independent counts, as (lag, pixel), per frame."""

    value: Floats
    variance: Floats  # that of independent counts
    of_light: Floats  # the error of what was taken off for flickering light


def excess_products(sums: Products) -> Excess:
    """For the lags from 0 to the last that is measured. NaN where the reference lags have no frames."""
    pairs = sums.frame_pairs.astype(float)
    lags, n_frames = np.arange(len(pairs)), pairs[0]
    weights = _excess_weights(pairs.max(axis=1, initial=0))
    own, others = (np.where(pairs > 0, each / pairs, 0) for each in (sums.own, sums.with_others))
    mean = sums.hits / n_frames
    # Where enough products are counted, they show how far a changing rate raises the mean square.
    square = np.where(n_frames * mean**2 > 100, np.maximum(own[-1], mean**2), mean**2)
    share = np.where(pairs > 0, np.where(lags, 1, 2)[:, None] / pairs, 0)
    # A lag leaves out as many frames at both ends of each stretch of frames, which lag 0 has.
    at_ends = 2 * np.einsum("kl,lm,km->k", weights, np.minimum.outer(lags, lags), weights)
    variance = weights**2 @ share * square + at_ends[:, None] * mean**3 * (n_frames - pairs[1]) / n_frames**2
    flicker, flicker_error = _flicker(weights @ others, np.nan_to_num(mean), n_frames.max(initial=0))
    return Excess(weights @ own - flicker, variance, flicker_error)


def _excess_weights(frame_pairs: Floats) -> Floats:
    """A row for each measured lag, which takes the line through the reference lags off that lag."""
    lags = np.arange(len(frame_pairs))
    measured = lags[: lags[-1] // REFERENCE_SPAN + 1]
    counted = np.where(lags > measured[-1], frame_pairs, 0)
    if np.count_nonzero(counted) < 2:
        return np.full((len(measured), len(lags)), np.nan)
    from_middle = lags - np.average(lags, weights=counted)
    slope = counted * from_middle / (counted @ from_middle**2)
    weights = np.eye(len(lags))[measured] - counted / counted.sum() - np.outer(from_middle[measured], slope)
    return np.where(frame_pairs[measured, None] > 0, weights, np.nan)


def _flicker(with_others: Floats, mean: Floats, n_frames: float) -> tuple[Floats, Floats]:
    """The part of each pixel's excess that light which changes from frame to frame gives it.

    Such light correlates pixels i and j by v l_i l_j, where l is the light on a pixel, and so a pixel with
    itself by v l_i^2. Photon pairs and cross-talk correlate pixels too, but not a pixel with itself. They
    can give at most one partner to each count, and that much of the correction is its error.
    """
    common, total = with_others.sum(axis=1), mean.sum()
    if not common[0] > _CLEARLY * 2 * total / np.sqrt(n_frames):
        return np.zeros((2, *with_others.shape))  # type: ignore[return-value]
    squared_share = (with_others[0] ** 2 - 2 * mean * total / n_frames) / common[0] ** 2
    flicker = np.outer(common, squared_share / max(1 - squared_share.sum(), 0.5))
    return flicker, abs(flicker) * min(1, total / common[0])


def recorded_fano(excess: Excess, hits: NDArray[Any], n_frames: NDArray[Any]) -> float:
    """The Fano factor of the whole sensor, without drift but with dead time."""
    fano, recorded = 1 + excess.value[0] / (hits / n_frames), 1.0
    if not (used := np.isfinite(fano)).any():
        return np.nan
    for _ in range(3):  # the weights depend on the result
        variance = _fano_variance(excess, hits, n_frames, _chance(recorded))
        recorded = float(np.average(fano[used], weights=1 / variance[used]))
    return recorded


def _fano_variance(excess: Excess, hits: NDArray[Any], n_frames: NDArray[Any], chance: Any) -> Floats:
    chance = np.maximum(chance, 1 / (np.nansum(hits) + 1))  # no afterpulse at all has the error of one
    of_clusters = 4 * chance * (1 + chance) / (1 - chance) ** 3 / hits
    return np.asarray(_fano(chance) ** 2 * excess.variance[0] / (hits / n_frames) ** 2 + of_clusters)


def within_frame(
    excess: Excess, hits: NDArray[Any], n_frames: NDArray[Any], dead_share: float
) -> tuple[Floats, Floats, Summary]:
    """The afterpulsing probability of each pixel, its error, and that of the sensor.

    A dead time that is the share x of the shutter lowers F by the factor (1 - x n)^2. It is fitted to the
    way F falls from dim to bright pixels. Where they are too alike to show it, x is 0 +- `dead_share`.
    """
    mean, recorded = hits / n_frames, recorded_fano(excess, hits, n_frames)
    fano = 1 + excess.value[0] / mean
    if not (used := np.isfinite(fano)).any():
        return fano, fano, Summary()
    variance = _fano_variance(excess, hits, n_frames, _chance(recorded))
    (pooled, dead), covariance = _with_dead_time(fano[used], variance[used], mean[used], recorded, dead_share)
    live = 1 - dead * mean
    corrected = fano / live**2

    # A pixel's own value gives its error only as far as the pixels truly differ.
    weight = 1 / variance[used] ** 2
    spread = max(np.average((corrected - pooled)[used] ** 2 - variance[used], weights=weight), 0)
    likely = _chance(pooled + (corrected - pooled) * spread / (spread + variance))
    of_light = excess.of_light[0] / mean
    of_dead_time = (2 * corrected * mean / live) ** 2 * covariance[1, 1]
    errors = np.sqrt(_fano_variance(excess, hits, n_frames, likely) + of_light**2 + of_dead_time)
    pooled_error = np.sqrt(covariance[0, 0] + np.average(of_light[used], weights=1 / variance[used]) ** 2)
    chance = _chance(pooled)
    summary = Summary(float(chance), float(pooled_error * (1 - chance) ** 2 / 2))
    return _chance(corrected), errors * (1 - likely) ** 2 / 2, summary


def _with_dead_time(
    fano: Floats, variance: Floats, mean: Floats, start: float, dead_share: float
) -> tuple[Floats, Floats]:
    """The sensor's Fano factor without dead time and the dead share of the shutter, with their covariance."""

    def misses(parameters: Floats) -> Floats:
        true, dead = parameters
        return np.append((true * (1 - dead * mean) ** 2 - fano) / np.sqrt(variance), dead / dead_share)

    fit = optimize.least_squares(
        misses, [start, 0], bounds=([-np.inf, 0], [np.inf, 0.95 / mean.max()]), method="dogbox", x_scale="jac"
    )
    return fit.x, np.linalg.inv(fit.jac.T @ fit.jac)


def in_later_frames(
    excess: Excess, hits: NDArray[Any], n_frames: NDArray[Any], fano: float | None
) -> tuple[Floats, Floats]:
    """For each lag from 1, the sensor's chance of an afterpulse that many frames later, and its error.

    The Yule-Walker equations take the afterpulses of afterpulses out of the correlations. `fano` is None for
    timestamps. A pixel that fires in the share h of the frames then has -ln(1 - h) photons a frame, and
    their covariance is that of its hits over (1 - h)^2.
    """
    mean = hits / n_frames
    scale = -np.log1p(-mean) * (1 - mean) ** 2 if fano is None else mean * fano
    noise = ((1 - mean) if fano is None else fano) ** 2
    correlation, of_light = excess.value[1:] / scale, excess.of_light[1:] / scale
    if not (used := np.isfinite(correlation).all(axis=0)).any():
        return np.full((2, len(correlation)), np.nan)  # type: ignore[return-value]
    pooled = np.zeros(len(correlation))
    for _ in range(3):
        of_afterpulses = np.maximum(pooled, 1 / hits[used].sum())[:, None] / (scale * n_frames)
        weight = 1 / (noise * excess.variance[1:] / scale**2 + of_afterpulses)[:, used]
        pooled = np.average(correlation[:, used], axis=1, weights=weight)
    error = np.hypot(weight.sum(axis=1) ** -0.5, np.average(of_light[:, used], axis=1, weights=weight))
    first = 1 if fano is None else 1 - _chance(fano)  # of a cluster's counts, the share that began one
    return first * linalg.solve_toeplitz(np.append(1, pooled[:-1]), pooled), first * error


def _fano(chance: Any) -> Any:
    return (1 + chance) / (1 - chance)


def _chance(fano: Any) -> Any:
    fano = np.maximum(fano, 0)
    return (fano - 1) / (fano + 1)
