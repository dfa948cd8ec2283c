"""Splits the width of a coincidence peak among its causes, from the time differences themselves.

For a hit of pixel A at time t_A with code c_A, and one of B, the model is

    t_B - t_A = centre + (s_B t_B - s_A t_A) + k (g(c_B) - g(c_A)) + (d_B - d_A) + D(frame) + jitter.

s is the relative error of a pixel's lap, g what the other order of the codes would add to a time, d a
pixel's delay, and D a broken line through the run. Each half of the frames is fitted by itself, by weighted
least squares. The weights follow the shape of the peak in the other half, which shuts out accidentals and
tails. The variance that a cause adds is the covariance of the two halves' fits of it. Their noise is
independent, so it adds nothing, however many parameters there are. Times are in ps.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse import linalg

from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._physics.fitting.significance import log_chance, sigmas
from kelpiex._physics.peak.accidentals import Axis, Background, Flags, Floats, accidentals, half_window_ps
from kelpiex._physics.peak.alignment import align, centroid
from kelpiex._physics.peak.peak_floor import Bins, Floor, fit_floor
from kelpiex._physics.peak.peak_search import Bump, find_peak
from kelpiex._physics.timing.tdc import GROUP, LAP_RMS

Integers = NDArray[np.int64]

FITTED = ("laps", "code_order", "delays", "drift")
LAPS, CODE_ORDER, DELAYS, DRIFT, _CENTRE = range(5)
FOUND_SIGMAS = 3.1  # chance passes it once in 1,000 times
PEAK_SIGMAS = 4

_SEARCH_BIN_PS = 300
_MOST_SEARCH_BINS = 1024
_MOST_SEARCHED_PIXELS = 300  # each by itself, for delays that part the peak
_MARGIN = 1.5  # differences this far beyond the window may enter it once they are corrected
_ENOUGH_PAIRS, _ENOUGH_A_PIXEL = 10_000, 200
_FEWEST_A_SEGMENT, _SEGMENTS = 10, 12
_NARROWEST_PS = 40.0
_NARROWING = 1.6  # of the weights in one step; faster, and a pixel that lags would be left behind
_MOST_STEPS = 30
_DRAWS = 24
_MOST_DENSE = 400  # parameters; up to here, dense matrices are quicker
_NO_FREEDOM = 1e-9
_ONE_PULSE_PS = 2000


class Sample(NamedTuple):
    """A list of pairs of hits, in random order of their frames."""

    pair: Integers  # of pixels
    times: Floats  # (A or B, entry)
    codes: Integers  # likewise
    stretch: Integers  # where in the run it lies
    half: Integers  # 0 or 1, at random for each frame

    def take(self, chosen: Any) -> "Sample":
        return Sample._make(each[..., chosen] for each in self)


@dataclass(frozen=True, eq=False)
class Setup:
    ends: Integers  # (A or B, pair): the pixels, numbered from 0
    touching: Flags  # the pairs of neighbours
    file_of: Integers  # for each stretch of the run
    period: float | None  # of the clock
    span: float  # of the times
    code: float  # the width of one
    time_reversed: bool
    shifted_weight: float  # the frames over the pairs of successive frames; 0 if there are none

    def wrapped(self, differences: Floats) -> Floats:
        return differences - self.period * np.rint(differences / self.period) if self.period else differences

    def axis(self, delta: Floats) -> Axis:
        return Axis(delta, delta[1] - delta[0], self.span, self.period, True)


class Explanation(NamedTuple):
    """Arrays run along `FITTED`. Variances are in ps^2."""

    variance: Floats  # NaN for laps where one pulse makes them look like delays
    variance_error: Floats
    significance: Floats
    total: tuple[float, float]  # the variance of these causes and the floor together, and its error
    floor: Floor
    unresolved: float  # what the corrections left of the causes or added as noise; it was taken off the floor
    n_pixel_pairs: int
    share_used: float  # of the sample
    reach: float  # of the window on each side
    residuals: Floats  # for each difference near the peak, about its centre
    corrections: Floats  # (cause, difference), each from the other half of the frames


def explain(same: Sample, shifted: Sample, setup: Setup) -> Explanation | None:
    """None if there is no peak. `shifted` pairs each frame with the next, and holds accidentals only."""
    if (located := _locate(same, shifted, setup)) is None:
        return None
    problem = _Problem(same, shifted, setup, located)
    fit = problem.fitted_from_afar()
    if fit.gain < FOUND_SIGMAS**2:  # with few pairs or many accidentals, that can lose a narrow peak
        fit = max(fit, problem.fitted_nearby(), key=lambda each: each.gain)

    # The order is right or wrong, so k is 0 or 1 in size. A k between them fits the lattice of the codes.
    of_order = problem.cause == CODE_ORDER
    k = abs(fit.values[:, of_order].mean())
    k_variance = 1 / (1 + sum(each.diagonal()[of_order].item() for each in fit.information))
    is_in_order = k < 0.6 and (1 - k) ** 2 > FOUND_SIGMAS**2 * k_variance
    problem.correct_speeds(fit.values)
    fit = problem.refined(fit, np.where(of_order & is_in_order, _NO_FREEDOM, fit.priors))
    judged = _Judgement(problem, fit)
    variance, error, significance = judged.variance.copy(), judged.error.copy(), judged.significance.copy()
    significance[CODE_ORDER] = min(significance[CODE_ORDER], problem.improvement(fit, of_order))

    if (significance >= FOUND_SIGMAS).any() or located.delays.any():
        fit, floor, unresolved = _floor_without_causes(problem, fit, judged)
        total = (
            floor.variance - unresolved + judged.together[0],
            math.hypot(floor.variance_error, judged.together[1]),
        )
    else:  # corrections would add nothing but their noise
        fit = fit._replace(values=fit.values * (problem.cause == _CENTRE), shape=problem.raw)
        floor, unresolved = problem.floor(fit), judged.together[0]
        total = floor.variance, floor.variance_error
        floor = floor._replace(variance_error=math.hypot(floor.variance_error, judged.together[1]))
    floor = floor._replace(variance=floor.variance - unresolved)

    if is_in_order:
        variance[CODE_ORDER], significance[CODE_ORDER] = 0, 0
        error[CODE_ORDER] = k_variance * problem.order_variance
    elif problem.is_pulsed:
        # Pulses that are narrower than a group of codes tie a hit's code to its jitter, which mimics a k.
        jitter, group = (max(floor.variance, 0) + setup.code**2 / 6) / 2, GROUP * setup.code
        contrast = math.exp(-2 * math.pi**2 * jitter / group**2)
        mimicked = 8 * jitter * contrast / math.sqrt(problem.order_variance * len(located.delays))
        size = math.sqrt(max(variance[CODE_ORDER], 0))
        significance[CODE_ORDER] = min(significance[CODE_ORDER], size / max(mimicked, 1e-9))
        error[CODE_ORDER] = math.hypot(error[CODE_ORDER], 2 * size * mimicked)
    if problem.is_one_pulse:
        variance[LAPS] = error[LAPS] = significance[LAPS] = np.nan
    parts = np.array([problem.held_out(fit.values * (problem.cause == each)) for each in range(_CENTRE + 1)])
    means = parts @ fit.weights
    return Explanation(
        variance,
        error,
        significance,
        total,
        floor,
        unresolved,
        len(np.unique(problem.pair)),
        problem.share_used,
        problem.reach,
        problem.residuals - means.sum(),
        (parts - means[:, None])[:_CENTRE],
    )


def _floor_without_causes(
    problem: "_Problem", fit: "_Fit", judged: "_Judgement"
) -> tuple["_Fit", Floor, float]:
    """The last fit, the peak that it leaves, and how much of that peak's variance is still the causes'."""
    # Each cause now gets only the freedom that the data leaves it, so that absent ones add little noise.
    allowed = (judged.variance.clip(0) + judged.error / 2) / judged.prior_variance
    allowed = allowed.clip(1e-8, np.where(judged.significance >= FOUND_SIGMAS, 25, 1))
    fit = problem.refined(fit, fit.priors * np.append(np.sqrt(allowed), 1)[problem.cause])
    weights = fit.weights * problem.is_fitted
    floor, after = problem.floor(fit), _Judgement(problem, fit._replace(weights=weights / weights.sum()))
    missed = after.missed * judged.variance.clip(0)
    # A large cause has parts that only a few hits feel, and those stay out of the peak's core.
    missed = np.where(judged.significance >= FOUND_SIGMAS, missed.clip(max=after.noise), missed)
    unresolved = after.noise + missed.sum()
    error = math.hypot(floor.variance_error, unresolved / 3, *(after.missed * judged.error))
    return fit, floor._replace(variance_error=error), unresolved


class _Located(NamedTuple):
    used: Flags  # the pairs of pixels
    centre: float
    delays: Floats  # of the pixels, where their peaks lie apart
    reach: float  # of the window on each side
    n_pairs: float  # roughly


def _dither(n: int, setup: Setup) -> Floats:
    """Uncalibrated differences are whole codes. Spread over their code, they fill any bin evenly."""
    return np.asarray((np.arange(n) * (5**0.5 - 1) / 2 % 1 - 0.5) * setup.code)


def _locate(same: Sample, shifted: Sample, setup: Setup) -> _Located | None:
    """Where only neighbours have a peak, the other pairs are left out."""
    touching = setup.touching
    if touching.any() and not touching.all() and not _search(same, shifted, setup, ~touching):
        return _search(same, shifted, setup, touching)
    return _search(same, shifted, setup, np.ones(len(touching), bool))


def _search(same: Sample, shifted: Sample, setup: Setup, used: Flags) -> _Located | None:
    extent = setup.period or 2 * setup.span
    n_bins = int(np.clip(extent / _SEARCH_BIN_PS, 32, _MOST_SEARCH_BINS))
    axis = setup.axis((np.arange(n_bins) + 0.5) * extent / n_bins - extent / 2)
    ends = setup.ends[:, used]
    arms = tuple(ends) if not np.isin(*ends).any() else (np.arange(used.sum()),) * 2
    by_pixel = max(len(np.unique(arm)) for arm in arms) <= _MOST_SEARCHED_PIXELS and used.sum() <= 4096
    row_of, n_rows = (used.cumsum() - 1, used.sum()) if by_pixel else (np.zeros(len(used), int), 1)

    def histograms(sample: Sample, offsets: Floats) -> Integers:
        delta = sample.times[1] - sample.times[0] - offsets[sample.pair] + _dither(len(sample.pair), setup)
        cells = row_of[sample.pair] * n_bins + np.floor((delta / extent + 0.5) * n_bins).astype(int) % n_bins
        return np.bincount(cells[used[sample.pair]], minlength=n_rows * n_bins).reshape(n_rows, n_bins)

    weight, delays = setup.shifted_weight, np.zeros(setup.ends.max() + 1)
    counts, template = (histograms(each, np.zeros(len(used))) for each in (same, shifted))
    if not counts.any():
        return None
    if n_rows > 1 and template.any():
        shifts, placed = align(counts, np.asarray(weight * template), weight, (arms[0], arms[1]), axis)
        if shifts.any():
            rows = np.tile(np.arange(placed.sum()), 2)
            signs = np.repeat([-1.0, 1.0], placed.sum())
            design = sparse.csr_array((signs, (rows, ends[:, placed].ravel())), (placed.sum(), len(delays)))
            delays = linalg.lsqr(design, shifts[placed] * axis.bin_ps)[0]
            offsets = delays[setup.ends[1]] - delays[setup.ends[0]]
            counts, template = (histograms(each, offsets) for each in (same, shifted))
    if (peak := _peak(counts.sum(axis=0), template.sum(axis=0), weight, axis)) is None:
        return None
    bump, excess = peak
    centre = axis.delta[0] + axis.bin_ps * centroid(excess, bump)
    # The window also holds the difference of two unequal laps at the end of the period, out to 4 sigmas.
    reach = half_window_ps(setup.span, max(2 * bump.width * axis.bin_ps, 6 * LAP_RMS * setup.span))
    # The best box can be a small part of a strong peak, so the window grows while its rim holds pairs.
    distance, counts = axis.distance(centre), counts.sum(axis=0)
    while reach < extent / 2:
        inner, rim = distance < reach / 2, (distance >= reach / 2) & (distance < reach)
        if excess[rim].sum() < 0.02 * excess[inner].sum() + 5 * math.sqrt(counts[rim].sum() + 1):
            break
        reach *= 1.5
    n_pairs = max(_in_bump(excess, bump), excess[distance < reach / 2].sum(), 1)
    return _Located(used, centre, delays, min(reach, extent / 2), n_pairs)


def _peak(counts: Integers, shifted: Integers, weight: float, axis: Axis) -> tuple[Bump, Floats] | None:
    """With the excess over the accidentals.

    One lag is a noisy background. So a faint peak is also sought over the accidentals of steady light, and
    the shifted frames need only confirm it in that place.
    """
    backgrounds = [Background.measured(np.asarray(weight * shifted), weight, counts, axis)] if weight else []
    if not (weight and backgrounds[0].teeth):
        backgrounds.append(Background.noiseless(counts.sum(), axis))
    for background in backgrounds:
        bump = find_peak(counts, background, circular=bool(axis.period))
        chance = log_chance(_in_bump(counts, bump), _in_bump(shifted, bump), weight) if weight else -np.inf
        if bump.significance >= PEAK_SIGMAS and sigmas(chance, 1) >= FOUND_SIGMAS:
            return bump, counts - background.shape
    return None


def _in_bump(values: NDArray[Any], bump: Bump) -> float:
    return float(values.take(range(bump.start, bump.start + bump.width), mode="wrap").sum())


class _Shape:
    """The peak as a sum of Gaussians of fixed widths over even accidentals, fitted by EM."""

    N_CELLS = 96

    def __init__(self, residuals: Floats, reach: float, narrowest: float) -> None:
        n_widths = 1 + max(math.ceil(math.log(reach / 3.5 / narrowest, 1.7)), 0)
        self.reach, self.widths = reach, np.geomspace(narrowest, max(reach / 3.5, narrowest), n_widths)
        self.edges = reach * np.linspace(0, 1, self.N_CELLS + 1) ** 2
        counts = np.bincount(self.cells(residuals), minlength=self.N_CELLS + 1)[:-1]
        parts = np.diff([*special.erf(self.edges / (2**0.5 * self.widths[:, None])), self.edges / reach])
        shares = np.append(np.full(n_widths, 0.5 / n_widths), 0.5)
        for _ in range(100):
            shares *= parts @ (counts / (shares @ parts + 1e-300)) / max(counts.sum(), 1)
        self.share = float(np.clip(shares[:-1].sum(), 1e-6, 1 - 1e-6))
        # Every width keeps some weight, to draw in the pixels that are still far off.
        self.parts = (shares[:-1] / self.share + 0.02 / n_widths) / 1.02
        # These are relative to the accidentals' density, with a last cell for all beyond the window.
        gaussians = parts[:-1] / parts[-1] * self.parts[:, None]
        self.density = np.append(gaussians.sum(axis=0), 0)
        self.precision = np.append(self.widths**-2.0 @ gaussians / (self.density[:-1] + 1e-300), 0)
        self.rms = math.sqrt(self.parts @ self.widths**2)
        self.core = float(self.parts @ (1 / self.widths)) ** -1

    def cells(self, residuals: Floats) -> Integers:
        return np.minimum(np.sqrt(abs(residuals) / self.reach) * self.N_CELLS, self.N_CELLS).astype(np.int64)

    def chance(self, cells: Any, odds: Any) -> Floats:
        """That a difference belongs to the peak, where its pixels have these odds of pairs to accidentals."""
        ratio = odds * self.density[cells]
        return np.asarray(ratio / (1 + ratio))

    def score(self, residuals: Floats) -> Floats:
        """The log-likelihood of each."""
        return np.asarray(np.log(1 - self.share + self.share * self.density[self.cells(residuals)]))

    def efficiency(self, odds: Floats) -> Floats:
        """The Fisher information over the sum of the weights. Accidentals get weight, and tell nothing."""
        grid, cells = np.geomspace(1e-4, 1e4, 17)[:, None], np.arange(self.N_CELLS)
        middles, precision = (self.edges[1:] + self.edges[:-1]) / 2, self.precision[:-1]
        weights = np.diff(self.edges) * self.density[:-1] * precision
        ratios = (self.chance(cells, grid) * precision * middles**2) @ weights / weights.sum()
        return np.interp(np.log(odds), np.log(grid[:, 0]), ratios)


class _Fit(NamedTuple):
    values: Floats  # (half, parameter)
    odds: Floats  # of each pair of pixels
    shape: _Shape
    weights: Floats  # for a mean over the pairs in the peak's core; they add up to 1
    information: list[Any]  # of each half
    priors: Floats
    gain: float  # in chi-square, of each half's fit on the other half


class _Problem:
    """The differences near the peak, and the linear model of them."""

    def __init__(self, same: Sample, shifted: Sample, setup: Setup, located: _Located) -> None:
        self.setup, self.located, self.reach = setup, located, located.reach
        n_pixels, self.direction = len(located.delays), -1 if setup.time_reversed else 1
        self.share_used = kept = min(1, max(_ENOUGH_PAIRS, _ENOUGH_A_PIXEL * n_pixels) / located.n_pairs)
        self.n_segments = located.n_pairs * kept / _FEWEST_A_SEGMENT
        near, self.residuals, beside = self._near(same, kept)
        self.shifted, self.shifted_residuals, shifted_beside = self._near(shifted, kept)
        self.sample, self.pair, self.half = near, near.pair, near.half
        self.is_pulsed = self._has_tooth()
        quartiles = np.quantile(near.times[0, abs(self.residuals) < self.reach], [0.25, 0.75])
        self.is_one_pulse = self.is_pulsed and quartiles[1] - quartiles[0] < _ONE_PULSE_PS
        self.scale = setup.shifted_weight
        if shifted_beside > len(self.shifted_residuals) and not self.is_one_pulse:
            self.scale = float(accidentals(1, shifted_beside, beside).scale)

        self.halves = [np.flatnonzero(self.half == half) for half in range(2)]
        self.design, self.cause = self._design(near, self.residuals)
        self.designs = [self.design[rows] for rows in self.halves]
        # Across the clock's edge, the further two accidentals are apart the more there are, which would
        # pull at the laps. Such hits are fitted only where a pulse on the edge makes them many.
        across = abs(near.times[1] - near.times[0]) > (setup.period or np.inf) / 2
        across &= abs(setup.wrapped(located.centre + self._offsets(near))) < self.reach / 3
        self.is_fitted = ~across | (
            self.is_pulsed and across[abs(self.residuals) < self.reach / 4].mean() > 0.1
        )
        self.order_variance = 2 * np.var(self._other_order(np.arange(GROUP)))
        self.start = np.zeros((2, len(self.cause)))
        self.start[:, self.cause == DELAYS] = located.delays
        self.raw = _Shape(self.residuals - self.held_out(self.start), self.reach, _NARROWEST_PS)

    def correct_speeds(self, values: Floats) -> None:
        """A fast TDC also stretches the difference itself, which the linear model leaves out."""
        speeds = values[::-1, self.cause == LAPS]
        speeds = speeds - speeds.mean(axis=1, keepdims=True)
        of_pair = speeds[self.half, self.setup.ends[:, self.pair]].mean(axis=0)
        self.residuals = self.residuals - self.direction * of_pair * self.held_out(values - self.start)

    def _offsets(self, sample: Sample) -> Floats:
        return np.asarray(np.diff(self.located.delays[self.setup.ends], axis=0)[0, sample.pair])

    def _near(self, sample: Sample, kept: float) -> tuple[Sample, Floats, int]:
        """Those near the peak, their distance from its centre, and the number of the others."""
        setup, located = self.setup, self.located
        sample = sample.take(np.flatnonzero(located.used[sample.pair[: round(kept * len(sample.pair))]]))
        offsets = self._offsets(sample)
        apart = setup.wrapped(sample.times[1] - sample.times[0] - located.centre - offsets)
        near = np.flatnonzero(abs(apart) < _MARGIN * self.reach)
        return sample.take(near), (apart + offsets)[near], len(apart) - len(near)

    def _has_tooth(self) -> bool:
        """Whether the accidentals themselves peak, as those of a laser that is locked to the clock do."""
        setup, apart = self.setup, self.shifted_residuals - self._offsets(self.shifted)
        counts, edges = np.histogram(apart + _dither(len(apart), setup), 64, (-self.reach, self.reach))
        axis = setup.axis(self.located.centre + (edges[1:] + edges[:-1]) / 2)
        even = counts * axis.triangle.min() / np.maximum(axis.triangle, 1e-9)
        return bool(counts.any() and find_peak(even).significance >= PEAK_SIGMAS)

    def _other_order(self, codes: Integers) -> Floats:
        return np.asarray(self.setup.code * (GROUP - 1 - 2 * ((codes - 1) % GROUP)))

    def _design(self, sample: Sample, residuals: Floats) -> tuple[Any, Integers]:
        """A row for each difference, and the cause of each column. The last column is the centre."""
        a, b = self.setup.ends[:, sample.pair]
        n_pixels, (segment, along) = len(self.located.delays), self._segments()
        sizes = [n_pixels, 1, n_pixels, 2 * (segment.max() + 1), 1]
        laps, order, delays, drift, centre = np.cumsum([0, *sizes[:-1]])
        # A lap's error grows from code 0. The residual is taken out of the times, or it would explain itself.
        since, left = self.setup.code * (sample.codes - 0.5), residuals - self._offsets(sample)
        since = (since + self.direction * np.array([[0.5], [-0.5]]) * left) * (not self.is_one_pulse)
        entries = [
            (laps + a, -since[0]),
            (laps + b, since[1]),
            (order, np.diff(self._other_order(sample.codes), axis=0)[0]),
            (delays + a, -1.0),
            (delays + b, 1.0),
            (drift + 2 * segment[sample.stretch], 1.0),
            (drift + 2 * segment[sample.stretch] + 1, along[sample.stretch]),
            (centre, 1.0),
        ]
        columns, values = (
            np.stack([np.broadcast_to(each, len(a)) for each in part], axis=1).ravel()
            for part in zip(*entries, strict=True)
        )
        starts = np.arange(len(a) + 1) * len(entries)
        return sparse.csr_array((values, columns, starts), (len(a), sum(sizes))), np.arange(
            len(sizes)
        ).repeat(sizes)

    def _segments(self) -> tuple[Integers, Floats]:
        """The straight piece of the drift that each stretch lies on, and where on it, from -1 to 1.

        Files are not contiguous in time, so each has pieces of its own if the pairs suffice.
        """
        _, first, file, sizes = np.unique(
            self.setup.file_of, return_index=True, return_inverse=True, return_counts=True
        )
        piece: NDArray[Any]
        if self.n_segments < len(sizes):
            piece = file * int(np.clip(self.n_segments, 1, 2 * _SEGMENTS)) // len(sizes)
        else:
            pieces = max(int(min(_SEGMENTS, self.n_segments / 8) / len(sizes)), 1)
            piece = file * pieces + (np.arange(len(file)) - first[file]) * pieces // sizes[file]
        _, first, segment, sizes = np.unique(
            piece, return_index=True, return_inverse=True, return_counts=True
        )
        along = (2 * (np.arange(len(file)) - first[segment]) + 1) / sizes[segment] - 1
        return segment, along * (len(sizes) <= 2 * _SEGMENTS)

    def held_out(self, values: Floats) -> Floats:
        """What the fit of each half predicts for the other."""
        predicted = np.empty(len(self.half))
        for rows, design, others in zip(self.halves, self.designs, values[::-1], strict=True):
            predicted[rows] = design @ others
        return predicted

    def fitted_from_afar(self) -> _Fit:
        """The weights start out wide and narrow step by step, since the start may be far off."""
        return self._fitted(2 * LAP_RMS, max(self.raw.rms, 200), self.reach / 4)

    def fitted_nearby(self) -> _Fit:
        """No cause is taken to be wider than the core of the peak as it is."""
        return self._fitted(self.raw.core / self.setup.span, self.raw.core / 2, 0)

    def _fitted(self, laps: float, spread: float, first_width: float) -> _Fit:
        """Gaussian priors of these sizes hold the parameters that the pairs do not determine."""
        delays = math.hypot(spread, 3 * self.located.delays.std())
        priors = np.array([laps, 1, delays, spread, 10 * self.reach])[self.cause]
        odds = np.full(self.setup.ends.shape[1], self.raw.share / (1 - self.raw.share))
        return self._steps(self.start, odds, priors, first_width)

    def refined(self, fit: _Fit, priors: Floats) -> _Fit:
        return self._steps(fit.values, fit.odds, priors, 0)

    def _steps(self, values: Floats, odds: Floats, priors: Floats, width: float) -> _Fit:
        values = values * (priors > _NO_FREEDOM)
        stride, last_moved = 1.0, math.inf
        for _ in range(_MOST_STEPS):
            left = self.residuals - self.held_out(values)
            shape = _Shape(left, self.reach, max(width, _NARROWEST_PS))
            odds = self._odds(shape, shape.cells(left), odds)
            efficiency, information, moved = shape.efficiency(odds)[self.pair], [], 0.0
            for rows, design, own in zip(self.halves, self.designs, values, strict=True):
                left = self.residuals[rows] - design @ own
                cells = shape.cells(left)
                weights = (
                    shape.chance(cells, odds[self.pair[rows]]) * shape.precision[cells] * self.is_fitted[rows]
                )
                information.append(_gram(design, weights * efficiency[rows]))
                # Where accidentals prevail, a full step of Fisher's scoring would overshoot.
                damped = information[-1] * max(
                    1, 0.35 * weights.sum() / (weights @ efficiency[rows] + 1e-300)
                )
                pull = design.T @ (weights * left) - own / priors**2
                own += (step := stride * _solver(damped, priors)(pull))
                moved += step @ pull
            if width < shape.core / 2:
                if moved < 0.02 * len(priors) + 0.2:
                    break
                if last_moved * 0.8 < moved < len(priors):  # it swings about the answer, within its errors
                    stride /= 2
                last_moved = moved
            width /= _NARROWING
        left = self.residuals - self.held_out(values)
        shape = _Shape(left, self.reach, _NARROWEST_PS)
        gain = 2 * (shape.score(left) - self.raw.score(self.residuals - self.held_out(self.start))).sum()
        cells = shape.cells(left)
        in_core = shape.chance(cells, odds[self.pair]) * np.exp(-((left / shape.core) ** 2) / 18)
        return _Fit(values, odds, shape, in_core / max(in_core.sum(), 1e-300), information, priors, gain)

    def _odds(self, shape: _Shape, cells: Integers, odds: Floats) -> Floats:
        """A hot pixel has more accidentals than the others. Pairs of few counts lean on the mean."""
        counts = np.bincount(self.pair, cells < shape.N_CELLS, len(odds))
        for _ in range(3):
            chance = shape.chance(cells, odds[self.pair])
            share = (np.bincount(self.pair, chance, len(odds)) + 2 * shape.share) / (counts + 2)
            odds = share / (1 - share)
        return odds

    def improvement(self, fit: _Fit, parameters: Flags) -> float:
        """By how many sigmas these parameters raise the likelihood of the other half."""
        scores = [fit.shape.score(self.residuals - self.held_out(fit.values * on)) for on in (~parameters, 1)]
        gains = scores[1] - scores[0]
        return float(gains.sum() / math.sqrt(gains @ gains + 1e-9))

    def floor(self, fit: _Fit) -> Floor:
        left = self.residuals - self.held_out(fit.values)
        bins = Bins(min(self.reach, max(5000, 12 * fit.shape.core)), fit.shape.core, self.setup.code)
        steady = self.setup.axis(self.located.centre + bins.centres).triangle + 1e-9

        def counted(differences: Floats) -> Floats:
            inside = abs(differences + _dither(len(differences), self.setup)) < bins.centres[-1] - bins.code
            return bins.count(differences[inside])

        steady *= np.clip((bins.centres[-1] - bins.code - abs(bins.centres)) / bins.code + 0.5, 1e-3, 1)
        if not self.is_pulsed:
            return fit_floor(counted(left), bins, steady)
        design = self._design(self.shifted, self.shifted_residuals)[0]
        predicted = np.where(self.shifted.half, *(design @ each for each in fit.values))
        tooth = fit_floor(counted(self.shifted_residuals - predicted), bins, steady)
        floor = fit_floor(counted(left), bins, steady, self.scale * tooth.curve)
        share = self.scale * tooth.n_pairs / floor.n_pairs
        return floor._replace(
            variance_error=floor.variance_error * math.sqrt(1 + self.scale * share / (1 + share)),
            n_pairs_error=math.hypot(floor.n_pairs_error, self.scale * tooth.n_pairs_error),
        )


def _gram(design: Any, weights: Floats) -> Any:
    """X' W X, for a sparse design whose rows are equally full."""
    half = np.zeros(2 * design.shape[1:])
    if len(weights):
        _add_products(
            design.indices.reshape(len(weights), -1), design.data.reshape(len(weights), -1), weights, half
        )
    triangle = half if len(half) <= _MOST_DENSE else sparse.csr_array(half)
    return triangle + triangle.T


@kernel
def _add_products(columns: Array, values: Array, weights: Array, half: Array) -> None:
    for row in range(len(weights)):
        for one in range(columns.shape[1] if weights[row] else 0):
            weighted, line = weights[row] * values[row, one], half[columns[row, one]]
            line[columns[row, one]] += weighted * values[row, one] / 2
            for other in range(one):
                line[columns[row, other]] += weighted * values[row, other]


def _solver(information: Any, priors: Floats) -> Any:
    if len(priors) <= _MOST_DENSE:
        unit = information * np.outer(priors, priors) + np.eye(len(priors))
        factors = lu_factor(unit, check_finite=False)
        return lambda pull: (lu_solve(factors, (pull.T * priors).T, check_finite=False).T * priors).T
    matrix = information + sparse.diags_array(priors**-2.0)
    options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return linalg.splu(sparse.csc_array(matrix), **options).solve


class _Judgement:
    """The variance of each cause over the pairs, from the covariance of the two halves' fits.

    Given one half's fit, that covariance is linear in the other's noise. So without the cause it is Gaussian
    about zero, with a variance that follows from the other half's information.
    """

    def __init__(self, problem: _Problem, fit: _Fit) -> None:
        self.fit, self.weights = fit, fit.weights
        self.design = problem.design
        self.gram, self.mean = _gram(self.design, self.weights), self.design.T @ self.weights
        self.solvers = [_solver(each, fit.priors) for each in fit.information]
        masks = [problem.cause == cause for cause in range(len(FITTED))]
        draws = np.random.default_rng(0).standard_normal((len(fit.priors), _DRAWS)) * fit.priors[:, None]

        # With few pairs among many accidentals, the halves differ by more than their information says.
        apart = fit.values[0] - fit.values[1]
        freedom = np.sum(np.prod(self._recovered(draws), axis=0) / fit.priors[:, None] ** 2) / _DRAWS
        self.excess_noise = max(1, sum(apart @ each @ apart for each in fit.information) / 4 / freedom)
        self.noise = float(apart @ self.gram @ apart) / 2
        measured, errors, chance_errors = np.transpose([self._covariance(mask) for mask in masks])

        # The priors shrink each cause, and pass a part of it to the others. Known causes show by how much.
        response, self.missed = np.eye(len(masks)), np.zeros(len(masks))
        self.prior_variance = np.ones(len(masks))
        for cause, mask in enumerate(masks):
            true = draws * mask[:, None]
            if (size := self._product(true, true)) > 1e-6:
                found = self._recovered(true)
                shown = [self._product(*(each * part[:, None] for each in found)) for part in masks]
                response[:, cause], self.prior_variance[cause] = np.array(shown) / size, size / _DRAWS
                self.missed[cause] = self._product(true - found[0], true - found[1]) / size
        inverse = np.linalg.pinv(response, 1e-6)
        self.variance = inverse @ measured
        # The fit of few pixels shrinks in its own way, so the correction is only roughly known.
        correction = abs(inverse - np.eye(len(masks))) @ abs(measured) / 2
        self.error = np.hypot(np.sqrt(inverse**2 @ errors**2), correction)
        passed = (response - np.diag(np.diag(response))).clip(0) @ self.variance.clip(0)
        self.significance = (measured - passed) / (np.hypot(chance_errors, 2 * passed) + 1e-9)
        total, total_error, _ = self._covariance(problem.cause < len(FITTED))
        shrunk = self.variance.sum() - measured.sum()
        self.together = total + shrunk, math.hypot(total_error, shrunk / 2)

    def _recovered(self, true: Floats) -> list[Floats]:
        """What each half's fit would make of these parameters, without noise."""
        return [solve(each @ true) for solve, each in zip(self.solvers, self.fit.information, strict=True)]

    def _centred(self, values: Floats) -> Floats:
        return np.asarray(self.gram @ values - np.multiply.outer(self.mean, self.mean @ values))

    def _product(self, one: Floats, other: Floats) -> float:
        return float(np.sum(one * self._centred(other)))

    def _covariance(self, mask: Flags) -> tuple[float, float, float]:
        """With its error, and with the error that it would have without the cause."""
        values = self.fit.values * mask
        covariance, slopes = self._product(*values), (self._centred(values.T) * mask[:, None])
        # For each half's noise: its variance along the slopes that the two fits give.
        solved = [solve(slopes) for solve in self.solvers]
        noise = [
            self.excess_noise * y.T @ (each @ y) for y, each in zip(solved, self.fit.information, strict=True)
        ]
        given_other, both = noise[0][1, 1] + noise[1][0, 0], max(noise[0][0, 1] + noise[1][0, 1], 0)
        squares = np.prod([self.design @ each - self.mean @ each for each in values], axis=0)
        sampling = self.weights**2 @ (squares - covariance) ** 2
        return covariance, math.sqrt((given_other + both) / 2 + sampling), math.sqrt(given_other / 2)
