"""Finds the pixels whose rate jumps between two levels, as a random telegraph signal does.

The input is each pixel's photons in consecutive blocks of frames. They are compared with the drift that the
whole sensor shares. A pixel that scatters more over long times than from block to block is then fitted by a
hidden Markov model: Poisson counts at a low or a high rate, and stays of exponential length in each. It
blinks if that model beats a constant rate and a smooth trend, and neither light nor heat explains it.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage, optimize, special

from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._physics.peak.accidentals import Flags, Floats

FEWEST_PIXELS = 8  # with fewer, the drift that they share is unknown
LEAST_GAIN = 13.0  # in log-likelihood; steady pixels reach it in under one run in a hundred
_FEWEST_BLOCKS, _FEWEST_PHOTONS = 8, 20
_DRIFT_PHOTONS = 25  # a block that shows the drift has so many
_SUSPECT = 4.0  # sigmas of `_unrest`, from which a pixel is fitted
_SHORTEST_STAY = 1.0  # blocks; quicker jumps cannot be told from noise
_MOST_MIXTURES = 256
_LARGE_JUMP = 1.5  # high over low; hot pixels that follow the temperature in their own way stay below it
_CROSSTALK = 0.15  # of a pixel's change; its neighbours together get no more by cross-talk


class Series(NamedTuple):
    """Consecutive blocks of frames."""

    photons: Floats  # (block, pixel)
    frames: Floats  # (block, pixel)
    block_frames: int


class Telegraph(NamedTuple):
    """The fit of one pixel. Rates are photons a frame at the run's mean drift, and times are frames."""

    gain: float  # in log-likelihood, over a constant rate
    low: float
    low_error: float
    high: float
    high_error: float
    dwell: float  # the mean stay in a state
    dwell_error: float
    block_frames: int
    trace: Floats  # the rate in each block


def blinking_pixels(series: list[Series], touching: Flags, *, first_photon: bool) -> dict[int, Telegraph]:
    """By pixel. The first series covers the run, and each further one its start in shorter blocks."""
    whole = series[0]
    rates = np.nan_to_num(whole.photons.sum(axis=0) / whole.frames.sum(axis=0))
    if np.count_nonzero(rates) < FEWEST_PIXELS:
        return {}
    # No bright pixel may outweigh the others, since it is those that blink.
    weights = np.minimum(1, np.median(rates[rates > 0]) / np.where(rates > 0, rates, np.inf))
    found: dict[int, Telegraph] = {}
    for each in series:
        resolved = [pixel for pixel, fit in found.items() if fit.dwell > 4 * fit.block_frames]
        found |= _in_series(each, weights, rates, touching, resolved, first_photon)
    return found


def _in_series(
    series: Series, weights: Floats, rates: Floats, touching: Flags, resolved: list[int], first_photon: bool
) -> dict[int, Telegraph]:
    merged = int(np.ceil(_DRIFT_PHOTONS / (weights @ rates * series.block_frames)))
    photons, frames = (_merged(each, merged) for each in series[:2])
    block_frames = merged * series.block_frames
    for _ in range(2):  # the second time without the pixels that are not steady
        drift = (photons @ weights) / (frames @ (weights * rates))
        blocks = np.flatnonzero(drift > 0)
        if len(blocks) < _FEWEST_BLOCKS:
            return {}
        counts, exposure = photons[blocks], frames[blocks] * drift[blocks, None]
        expected = exposure * np.nan_to_num(counts.sum(axis=0) / exposure.sum(axis=0))
        unrest, noise = _unrest(residuals := counts - expected, expected)
        suspects = np.flatnonzero((unrest > _SUSPECT) & (counts.sum(axis=0) >= _FEWEST_PHOTONS))
        steady = weights * (unrest < 3 * _SUSPECT)
        if steady @ rates == weights @ rates or steady @ rates < weights @ rates / 2:
            break
        weights = steady

    # The variance of a steady pixel over its mean: of first photons, of the drift, and of afterpulses.
    of_drift = rates * (weights**2 @ rates) / (weights @ rates) ** 2
    dispersion = (special.exprel(rates) if first_photon else 1) + of_drift
    dispersion *= max(1, noise[weights > 0].sum() / (dispersion * expected.sum(axis=0))[weights > 0].sum())
    found = {}
    shared = suspects[_shared(residuals[:, suspects], expected[:, suspects], unrest[suspects])]
    for pixel in np.setdiff1d(suspects, resolved).tolist():
        # Pixels that jump between files often do so together. Light would reach their neighbours too.
        if pixel in shared and _neighbours_follow(residuals, expected, pixel, touching[pixel]):
            continue
        its = counts[:, pixel] / dispersion[pixel], exposure[:, pixel] / dispersion[pixel]
        gain, values, errors = _fit(*its)
        # The pixel's own noise decides, in case it has more afterpulses than the others.
        scale = min(1, dispersion[pixel] * expected[:, pixel].sum() / noise[pixel])
        is_jumpy = gain > _gain_of_trend(*its, drift[blocks]) and values[2] > _SHORTEST_STAY
        if pixel in shared:  # and heat would move most pixels that are as hot
            as_hot = rates > values[0] / _LARGE_JUMP
            is_jumpy &= values[1] > _LARGE_JUMP * values[0] and (unrest[as_hot] > _SUSPECT).mean() < 0.5
        if is_jumpy and gain * scale > LEAST_GAIN:
            trace = np.full(len(drift), np.nan)
            trace[blocks] = its[0] / its[1]
            figures = np.transpose([values, errors]) * [[1], [1], [block_frames]]
            found[pixel] = Telegraph(gain * scale, *figures.ravel().tolist(), block_frames, trace)  # type: ignore[call-arg]
    return found


def _merged(values: Floats, n_blocks: int) -> Floats:
    if n_blocks == 1:
        return values
    whole = len(values) // n_blocks * n_blocks
    sums = values[:whole].reshape(-1, n_blocks, values.shape[1]).sum(axis=1)
    return np.vstack([sums, values[whole:].sum(axis=0)]) if whole < len(values) else sums


def _unrest(residuals: Floats, expected: Floats) -> tuple[Floats, Floats]:
    """By how many sigmas each column scatters more over long times than from block to block.

    Also the sum of its squares if it did not: half that of the successive differences.
    """
    steps = np.diff(residuals, axis=0)
    total, n_blocks = expected.sum(axis=0), len(residuals)
    noise = np.einsum("ij,ij->j", steps, steps) / 2 * n_blocks / len(steps)
    unrest = np.zeros(len(total))
    while len(residuals) >= _FEWEST_BLOCKS:
        residuals = _merged(residuals, 2)
        ratio = np.einsum("ij,ij->j", residuals, residuals) / np.maximum(noise, 0.9 * total)
        free = len(residuals) - 1
        sigmas = (np.cbrt(ratio * (free + 1) / free) - 1) * np.sqrt(4.5 * free)  # Wilson and Hilferty
        unrest = np.fmax(unrest, np.where(total >= free, sigmas, 0))
    return unrest, noise


def _shared(residuals: Floats, expected: Floats, unrest: Floats) -> Flags:
    """Whether a pixel is steady once either of two others is taken off."""
    # Products of different blocks hold the signal without the noise.
    last_eight = ndimage.uniform_filter1d(residuals, 8, axis=0, mode="constant", origin=3)
    covariance = residuals[1:].T @ last_eight[:-1]
    covariance += covariance.T
    signal = np.abs(np.diag(covariance))
    likeness = covariance / np.sqrt(np.outer(signal, signal))
    np.fill_diagonal(likeness, -np.inf)
    # A much weaker partner proves nothing, and may be a neighbour that cross-talk fires.
    unfit = (signal < 0.01 * signal[:, None]) | (unrest < np.minimum(unrest, 20)[:, None] / 2)
    partners = np.argsort(np.where(unfit, np.inf, -likeness), axis=1)[:, :4]
    pixels, n_alike = np.arange(len(signal)), np.zeros(len(signal), int)
    for other in partners.T:
        slope = covariance[pixels, other] / signal[other]
        left, _ = _unrest(residuals - slope * residuals[:, other], expected + slope**2 * expected[:, other])
        n_alike += (left < _SUSPECT - 1) & (slope > 0) & ~unfit[pixels, other] & (other != pixels)
    return n_alike >= 2


def _neighbours_follow(residuals: Floats, expected: Floats, pixel: int, touching: Flags) -> bool:
    """Or might do so unseen, as where they are masked or dark."""
    near = np.setdiff1d(np.flatnonzero(touching), pixel)
    own, theirs, variance = residuals[:, pixel], residuals[:, near].sum(axis=1), expected[:, near].sum(axis=1)
    least = max(_CROSSTALK * own @ own, 3 * np.sqrt(variance @ own**2))
    return bool(own @ theirs >= least or not variance.any())


def _gain(counts: Floats, mean: Floats, exposure: Floats) -> float:
    constant = exposure * counts.sum() / exposure.sum()
    return float((special.xlogy(counts, mean) - special.xlogy(counts, constant) - mean + constant).sum())


def _gain_of_trend(counts: Floats, exposure: Floats, drift: Floats) -> float:
    """Of a rate that follows the drift more or less than other pixels do, and a parabola in time."""
    time = np.linspace(-1, 1, len(counts))
    smooth = ndimage.uniform_filter1d(drift, len(drift) // 16 + 1)
    terms, weight = np.stack([time**0, time, time**2, smooth], axis=1), np.sqrt(exposure)
    rate = terms @ np.linalg.lstsq(terms * weight[:, None], np.nan_to_num(counts / weight))[0]
    return _gain(counts, exposure * np.maximum(rate, 0.01 * rate.mean()), exposure) - 3


def _fit(counts: Floats, exposure: Floats) -> tuple[float, Floats, Floats]:
    """The gain in log-likelihood, then (low, high, dwell in blocks), then their errors."""
    mean, total = counts.sum() / exposure.sum(), exposure.sum()
    residuals = counts - mean * exposure
    # The start: split the blocks by a running mean, at the width for which the model fits best.
    starts = []
    for width in 4 ** np.arange(np.log(len(counts) / 2) // np.log(4) + 1).astype(int):
        smooth = ndimage.uniform_filter1d(residuals, width)
        is_high = smooth > (smooth.min() + smooth.max()) / 2
        if 0 < is_high.sum() < len(counts):
            levels = [(counts[each].sum() + 1) / exposure[each].sum() for each in (~is_high, is_high)]
            stays = np.bincount(is_high) / max(np.count_nonzero(np.diff(is_high)) / 2, 1)
            starts.append(np.append(np.sqrt(np.array(levels) * total), np.log(stays)))
    # A block in which the rate jumps has any mixture of the two, and these must be finer than its noise.
    n_mixtures = int(np.clip(2 * np.ptp(np.sqrt(counts)), 3, _MOST_MIXTURES))
    own = special.xlogy(counts, counts / np.where(exposure > 0, exposure, 1)) - counts

    def cost(parameters: Floats) -> float:
        levels, stays = parameters[:2] ** 2 / total, np.exp(parameters[2:])
        return -_log_likelihood(counts, exposure, own, *levels, *stays, n_mixtures)

    bounds: Any = [(1e-3, None)] * 2 + [(np.log(_SHORTEST_STAY / 2), np.log(100 * len(counts)))] * 2
    best = optimize.minimize(cost, min(starts, key=cost), method="L-BFGS-B", bounds=bounds, tol=1e-6)
    gain = -best.fun + own.sum() - (special.xlogy(counts, mean) - mean * exposure).sum()
    covariance = np.linalg.pinv(_curvature(cost, best.x, [0.3, 0.3, 0.05, 0.05]))
    roots, stays = best.x[:2], np.exp(best.x[2:])
    sigmas = np.sqrt(np.diag(covariance)[:2])
    order = np.argsort(roots)
    values = np.append(roots[order] ** 2 / total, stays.mean())
    level_errors = (2 * roots + sigmas * (roots < sigmas)) * sigmas / total
    return gain, values, np.append(level_errors[order], np.sqrt(stays @ covariance[2:, 2:] @ stays) / 2)


def _curvature(cost: Any, at: Floats, steps: list[float]) -> Floats:
    moves = np.diag(steps)
    rises = [
        [cost(at + a + b) + cost(at - a - b) - cost(at + a - b) - cost(at - a + b) for b in moves[: row + 1]]
        for row, a in enumerate(moves)
    ]
    lower = np.array([np.pad(row, (0, len(at) - len(row))) for row in rises]) / (4 * np.outer(steps, steps))
    return np.asarray(lower + np.tril(lower, -1).T)


@kernel
def _log_likelihood(
    counts: Array,
    exposure: Array,
    own: Array,
    low: float,
    high: float,
    low_stay: float,
    high_stay: float,
    n_mixtures: int,
) -> float:
    """The forward algorithm. `own` is each block's log-likelihood at its own rate, which is taken off."""
    up, down = 1 / low_stay, 1 / high_stay
    relaxed = (1 - np.exp(-up - down)) / (up + down)
    rises, falls, stays_low, stays_high = up * relaxed, down * relaxed, np.exp(-up), np.exp(-down)
    rates = np.append(low + (high - low) * (np.arange(n_mixtures) + 0.5) / n_mixtures, [low, high]) + 1e-300
    logs, chances = np.log(rates), np.empty(len(rates))
    is_low, is_high, total = down / (up + down), up / (up + down), 0.0
    for block in range(len(counts)):
        for each in range(len(rates)):
            log_chance = counts[block] * logs[each] - exposure[block] * rates[each] - own[block]
            # A block that fits no rate, as at a third level, costs this much and no more.
            chances[each] = np.exp(log_chance) if log_chance > -20 else 2e-9
        mixed = chances[:-2].mean()
        is_low, is_high = (
            is_low * (stays_low * chances[-2] + (1 - rises - stays_low) * mixed) + is_high * falls * mixed,
            is_high * (stays_high * chances[-1] + (1 - falls - stays_high) * mixed) + is_low * rises * mixed,
        )
        chance = is_low + is_high
        is_low, is_high, total = is_low / chance, is_high / chance, total + np.log(chance)
    return total
