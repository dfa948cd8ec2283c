"""Fits a peak on a scaled background by Poisson likelihood.

The peak is a Gaussian core, alone or with a wide part about the same centre. Lengths are in bins.
The fit minimises the deviance 2 sum[m - n + n ln(n / m)] of the counts n under the model m.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from kelpiex._physics.peak.accidentals import Background, Floats, running_mean
from kelpiex._physics.peak.peak_search import Bump

_BEYOND_REACH = 0.005
SCALE, AREA, CENTRE, SIGMA, WIDE_SHARE, WIDE = range(6)
# "tails" is the core spread by a two-sided exponential, whose time constant is WIDE.
Wide = Literal["gaussian", "tails"] | None


def _gaussian(x: Floats, sigma: float) -> tuple[Floats, Floats, Floats]:
    """The share below x, the density at x, and the share's derivative by sigma."""
    density = np.exp(-((x / sigma) ** 2) / 2) / (np.sqrt(2 * np.pi) * sigma)
    return special.ndtr(x / sigma), density, -density * x / sigma


def _wide_part(x: Floats, values: Floats, wide: Wide) -> tuple[Any, Any, Any, Any]:
    """The share below x, the density at x, and the share's derivatives by SIGMA and by WIDE."""
    if wide == "gaussian":
        below, density, by_width = _gaussian(x, values[WIDE])
        return below, density, 0 * x, by_width
    sigma, tail = values[SIGMA], values[WIDE]
    z, a = x / sigma, sigma / tail
    late, early = (np.exp(a**2 / 2 - a * side + special.log_ndtr(side - a)) / 2 for side in (z, -z))
    density, by_sigma = (late + early) / tail, (early - late) * a / tail
    # Stretching x, sigma and the tail alike changes nothing, which gives the last derivative.
    return special.ndtr(z) + early - late, density, by_sigma, -(x * density + sigma * by_sigma) / tail


def counts_in(edges: Floats, values: Floats, wide: Wide) -> tuple[Floats, Floats]:
    """The peak's counts between `edges`, and their derivatives (parameter, cell)."""
    x = edges - values[CENTRE]
    core = np.array(_gaussian(x, values[SIGMA]))
    rows = np.zeros((len(values), len(edges)))
    rows[[AREA, CENTRE, SIGMA]] = core
    if len(values) > WIDE_SHARE:
        *outer, by_width = _wide_part(x, values, wide)
        rows[[AREA, CENTRE, SIGMA]] += values[WIDE_SHARE] * (outer - core)
        rows[WIDE_SHARE], rows[WIDE] = outer[0] - core[0], values[WIDE_SHARE] * by_width
    rows[CENTRE] *= -1
    rows[CENTRE:] *= values[AREA]
    derivatives = np.diff(rows)
    return values[AREA] * derivatives[AREA], derivatives


def density(x: float, values: Floats, wide: Wide) -> float:
    """Of a peak with an area of 1, at x from its centre."""
    core = _gaussian(np.asarray(x), values[SIGMA])[1]
    if len(values) <= WIDE_SHARE:
        return float(core)
    return float(core + values[WIDE_SHARE] * (_wide_part(np.asarray(x), values, wide)[1] - core))


def fwhm(values: Floats, wide: Wide) -> float:
    if len(values) <= WIDE_SHARE:
        return float(np.sqrt(8 * np.log(2)) * values[SIGMA])
    half = density(0, values, wide) / 2
    return float(2 * optimize.brentq(lambda x: density(x, values, wide) - half, 0, reach(values, wide)))


def reach(values: Floats, wide: Wide) -> float:
    """How far from its centre the peak goes: four sigmas, or until its tails hold only 0.5 % of it."""
    if len(values) > WIDE_SHARE and wide == "tails":
        tails = values[WIDE] * np.log(max(values[WIDE_SHARE] / _BEYOND_REACH, 1))
        return float(max(4 * values[SIGMA], np.hypot(tails, 2.8 * values[SIGMA])))
    return float(4 * values[-1])


def half_maximum_width(excess: Floats, counts: Any, smoothing: float) -> tuple[float, float]:
    """The full width at half maximum of a histogram's excess, without a model, and its error.

    `smoothing` is the length of a running mean.
    """
    box = int(smoothing) // 2 * 2 + 1
    smooth = running_mean(excess, box)
    top = int(smooth.argmax())
    above = np.flatnonzero(smooth >= smooth[top] / 2)
    if above[0] == 0 or above[-1] == len(smooth) - 1 or smooth[top] <= 0:
        return np.nan, np.nan
    width = float(above[-1] - above[0])
    for inner, outer in ((above[0], above[0] - 1), (above[-1], above[-1] + 1)):
        width += (smooth[inner] - smooth[top] / 2) / (smooth[inner] - smooth[outer])
    noise = np.sqrt(running_mean(counts, box)[top] / box) / smooth[top]
    return width, float(width * np.hypot(1.5 * noise, 0.02))


NARROWEST = 0.2
# Beyond both, a tail is no detector's: it is a ripple of the accidentals, or bunching.
_LONGEST_TAIL_SIGMAS, _LONGEST_TAIL_CODES = 10, 27
_CELLS_PER_WIDTH = 16
_CHI2_COUNTS = 10  # expected in each term of the chi-square
_WIDE_PART_GAIN = 9  # in deviance: chance gives its two parameters that much once in 100 fits
_ODDS_AGAINST_WIDE_PART = 20
_NARROWEST_CORE_CODES = 0.4  # two pixels' rounding to whole codes


@dataclass(frozen=True)
class Fit:
    values: Floats
    covariance: Floats
    chi2: float
    degrees_of_freedom: int
    gaussian: "Fit | None" = None  # the fit of one Gaussian, where this one has a wide part
    # The values with a wide part that was not significant, and the chance that it is there all the same.
    rival: tuple[Floats, float] | None = None


def fitted_peak(
    counts: NDArray[np.int64], background: Background, bump: Bump, wide: Wide, code_bins: float
) -> Fit | None:
    """None if the fit fails. A wide part that the data does not need is left out."""
    fit, cell = _Likelihood(counts, background, bump, wide).fit(code_bins), bump.width // _CELLS_PER_WIDTH
    if not fit or cell < 2 or fit.values[SIGMA] > 2 * cell:
        return fit
    # Tails, or the gaps between pulses, have made the bump far wider than its core, which needs finer cells.
    width = max(round(4 * fit.values[SIGMA]), _CELLS_PER_WIDTH)
    core = bump._replace(start=max(round(fit.values[CENTRE] - width / 2), 0), width=width)
    return _Likelihood(counts, background, core, wide).fit(code_bins) or fit


class _Likelihood:
    """Bins merge into cells that widen away from the bump: a few hundred, however long the histogram."""

    def __init__(self, counts: NDArray[np.int64], background: Background, bump: Bump, wide: Wide) -> None:
        self.background, self.bump, self.wide, self.n_bins = background, bump, wide, len(counts)
        middle, reach = bump.middle, [0]
        # Without sidebands, a free scale could not be told from the peak.
        self.fixed_scale = background.lacks_sidebands(abs(np.arange(len(counts)) - middle) <= 2 * bump.width)
        self.free = slice(int(self.fixed_scale), None)
        while reach[-1] < len(counts):
            reach.append(reach[-1] + max(1, max(bump.width, reach[-1]) // _CELLS_PER_WIDTH))
        self.edges = np.unique(np.clip(middle + np.outer([-1, 1], reach), 0, len(counts)))
        starts = self.edges[:-1]
        self.used = np.add.reduceat(background.usable, starts) > np.diff(self.edges) / 2
        self.used |= abs(starts - middle) <= 3 * bump.width
        self.counts = np.add.reduceat(counts, starts)[self.used]
        self.shape = np.add.reduceat(background.shape, starts)[self.used]
        self.in_bump = counts[bump.start : bump.start + bump.width].sum()

    def expected(self, values: Floats) -> tuple[Floats, Floats]:
        peak, derivatives = counts_in(self.edges.astype(float), values, self.wide)
        derivatives = derivatives[:, self.used]
        derivatives[SCALE] = self.shape
        return np.maximum(peak[self.used] + values[SCALE] * self.shape, 1e-200), derivatives

    def _residuals(self, values: Floats) -> tuple[Floats, Floats]:
        """With their Jacobian. Their squares add up to the deviance, so least squares maximises the
        Poisson likelihood.
        """
        expected, derivatives = self.expected(values)
        residuals = np.sign(expected - self.counts) * np.sqrt(2 * abs(special.kl_div(self.counts, expected)))
        tiny = abs(residuals) < 1e-4
        slope = np.where(tiny, expected**-0.5, (1 - self.counts / expected) / np.where(tiny, 1, residuals))
        return residuals, (derivatives * slope).T

    def _maximise(self, start: list[float], narrowest: float = NARROWEST) -> Any:
        # The scale stays above zero, so that one stray count cannot stretch the Gaussian.
        least_scale = 1e-3 / self.shape.sum()
        low = np.array([least_scale, 0, 0, narrowest, 0, NARROWEST])[: len(start)]
        high = np.array([np.inf, np.inf, self.n_bins, self.n_bins, 1, self.n_bins])[: len(start)]
        inside = np.clip(start, low, high)
        typical = np.array([*inside[:CENTRE], inside[SIGMA], *inside[SIGMA:]])
        fixed, free = inside[: self.free.start], self.free
        # The Jacobian is asked for at the point of the last residuals.
        at = lru_cache(1)(lambda *x: self._residuals(np.array([*fixed, *x])))
        found = optimize.least_squares(
            lambda x: at(*x)[0].copy(),
            inside[free],
            lambda x: at(*x)[1][:, free].copy("K"),
            (low[free], high[free]),
            x_scale=typical[free],
            ftol=1e-7,
            max_nfev=300,
        )
        found.x = np.append(fixed, found.x)
        return found

    def fit(self, code_bins: float) -> Fit | None:
        bump = self.bump
        under = self.background.shape[bump.start : bump.start + bump.width].sum()
        scale = max(self.counts.sum() - self.in_bump, 1) / max(self.shape.sum() - under, under)
        scale = self.background.scale if self.fixed_scale else scale
        area = max(self.in_bump - scale * under, 1)
        # Two rings of equal laps give a comb with teeth a code apart. From a narrow start alone,
        # the fit would settle on one tooth.
        sigmas = max(bump.width / 2.8, 0.5), max(1.5 * bump.width, code_bins)
        trials = [self._maximise([scale, area, bump.start + bump.width / 2, sigma]) for sigma in sigmas]
        best = min(trials, key=lambda trial: (not trial.success, trial.cost))
        ambiguity, single, rival = 0.0, best, None
        if self.wide:
            one, narrowest = best.x, max(NARROWEST, _NARROWEST_CORE_CODES * code_bins)
            starts = [(0.7, 0.3, 2.5), (0.2, 0.98, 0.75)][: 1 + (self.wide == "tails")]
            trials = [
                self._maximise([*one[:SIGMA], core * one[SIGMA], share, wide * one[SIGMA]], narrowest)
                for core, share, wide in starts
            ]
            two = min(trials, key=lambda trial: (not trial.success, trial.cost))
            longest = max(_LONGEST_TAIL_SIGMAS * one[SIGMA], _LONGEST_TAIL_CODES * code_bins)
            credible = two.success and (self.wide == "gaussian" or two.x[WIDE] <= longest)
            gain = 2 * (best.cost - two.cost)
            if credible and gain <= _WIDE_PART_GAIN:
                rival = two.x, float(special.expit(gain / 2 - np.log(_ODDS_AGAINST_WIDE_PART)))
            elif credible:
                best = two
                # A narrow core that is all tails can fit about as well as a wide one with few.
                chances = special.softmax([-trial.cost for trial in trials])
                apart = np.array([trial.x - best.x for trial in trials])
                ambiguity = (apart.T * chances) @ apart
                if self.wide == "gaussian" and two.x[SIGMA] > two.x[WIDE]:
                    best.x[SIGMA:] = two.x[WIDE], 1 - two.x[WIDE_SHARE], two.x[SIGMA]
        if not best.success:
            return None
        try:
            gaussian = Fit(single.x, self._covariance(single.x), *self._chi2(single.x), rival=rival)
            if best is single:
                return gaussian
            return Fit(best.x, self._covariance(best.x) + ambiguity, *self._chi2(best.x), gaussian)
        except np.linalg.LinAlgError:
            return None

    def _covariance(self, values: Floats) -> Floats:
        """The inverse of the Fisher information, plus what the background's own noise moves."""
        expected, derivatives = self.expected(values)
        scores = derivatives / expected
        inverse = np.zeros((len(values), len(values)))
        inverse[self.free, self.free] = np.linalg.inv((scores @ derivatives.T)[self.free, self.free])
        gradients = np.zeros((len(values), len(self.used)))
        gradients[:, self.used] = -values[SCALE] * inverse @ scores
        return np.asarray(inverse + self.background.covariance(gradients.repeat(np.diff(self.edges), axis=1)))

    def _chi2(self, values: Floats) -> tuple[float, int]:
        """Pearson's, over cells merged until each expects enough counts for it to hold."""
        expected = self.expected(values)[0]
        starts, held = [0], 0.0
        for cell, count in enumerate(expected.tolist()):
            held += count
            if held >= _CHI2_COUNTS:
                starts.append(cell + 1)
                held = 0.0
        starts = starts[:-1] or [0]  # the remainder joins the last term
        counts, expected, shape, bins = (
            np.add.reduceat(each, starts)
            for each in (self.counts, expected, self.shape, np.diff(self.edges)[self.used])
        )
        noise = (
            values[SCALE] ** 2 * self.background.weight * shape * np.minimum(1, bins / self.background.box)
        )
        return float(((counts - expected) ** 2 / (expected + noise)).sum()), len(starts) - len(
            values[self.free]
        )
