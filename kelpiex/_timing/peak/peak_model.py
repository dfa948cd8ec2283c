"""The Poisson likelihood fit of one or two Gaussians on a scaled background. Lengths are in bins."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from kelpiex._timing.peak.peak_background import Background, Floats
from kelpiex._timing.peak.peak_search import Bump

SCALE, AREA, CENTRE, SIGMA, WIDE_SHARE, SIGMA_WIDE = range(6)
NARROWEST = 0.2
_CELLS_PER_WIDTH = 16
_CHI2_COUNTS = 10  # expected in each term of the chi-square
_SECOND_GAUSSIAN_GAIN = 12  # in deviance: about three sigmas for its two parameters


def peak_in(edges: Floats, values: Floats) -> tuple[Floats, Floats]:
    """The peak's counts between `edges`, and their derivatives (parameter, cell)."""
    two = len(values) > WIDE_SHARE
    share = values[WIDE_SHARE] if two else 0.0
    derivatives = np.zeros((len(values), len(edges) - 1))
    for index, part, sign in [(SIGMA, 1 - share, -1), (SIGMA_WIDE, share, 1)][: 1 + two]:
        z = (edges - values[CENTRE]) / values[index]
        inside = np.diff(special.ndtr(z))
        slope = -values[AREA] * part * np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * values[index])
        derivatives[AREA] += part * inside
        derivatives[CENTRE] += np.diff(slope)
        derivatives[index] = np.diff(slope * z)
        if two:
            derivatives[WIDE_SHARE] += sign * values[AREA] * inside
    return values[AREA] * derivatives[AREA], derivatives


def fwhm(values: Floats) -> float:
    if len(values) <= WIDE_SHARE:
        return float(np.sqrt(8 * np.log(2)) * values[SIGMA])
    widths = values[[SIGMA, SIGMA_WIDE]]
    heights = np.array([1 - values[WIDE_SHARE], values[WIDE_SHARE]]) / widths

    def above_half(x: float) -> Any:
        return heights @ (np.exp(-((x / widths) ** 2) / 2) - 0.5)

    return float(2 * optimize.brentq(above_half, 0, 2 * widths.max()))


@dataclass(frozen=True)
class Fit:
    values: Floats
    covariance: Floats
    chi2: float
    degrees_of_freedom: int


class Likelihood:
    """Bins merge into cells that widen away from the bump: a few hundred, however long the histogram."""

    def __init__(self, counts: NDArray[np.int64], background: Background, bump: Bump) -> None:
        self.background, self.bump, self.n_bins = background, bump, len(counts)
        middle, reach = bump.start + bump.width // 2, [0]
        while reach[-1] < len(counts):
            reach.append(reach[-1] + max(1, max(bump.width, reach[-1]) // _CELLS_PER_WIDTH))
        self.edges = np.unique(np.clip(middle + np.outer([-1, 1], reach), 0, len(counts)))
        starts = self.edges[:-1]
        self.used = np.add.reduceat(background.sidebands, starts) > np.diff(self.edges) / 2
        self.used |= abs(starts - middle) <= 3 * bump.width
        self.counts = np.add.reduceat(counts, starts)[self.used]
        self.shape = np.add.reduceat(background.shape, starts)[self.used]
        self.in_bump = counts[bump.start : bump.start + bump.width].sum()

    def expected(self, values: Floats) -> tuple[Floats, Floats]:
        peak, derivatives = peak_in(self.edges.astype(float), values)
        derivatives = derivatives[:, self.used]
        derivatives[SCALE] = self.shape
        return np.maximum(peak[self.used] + values[SCALE] * self.shape, 1e-200), derivatives

    def _residuals(self, values: Floats) -> Floats:
        """Their squares add up to the deviance, so least squares maximises the Poisson likelihood."""
        expected = self.expected(values)[0]
        return np.asarray(
            np.sign(expected - self.counts) * np.sqrt(2 * abs(special.kl_div(self.counts, expected)))
        )

    def _jacobian(self, values: Floats) -> Floats:
        (expected, derivatives), residuals = self.expected(values), self._residuals(values)
        tiny = abs(residuals) < 1e-4
        slope = np.where(tiny, expected**-0.5, (1 - self.counts / expected) / np.where(tiny, 1, residuals))
        return np.asarray((derivatives * slope).T)

    def _maximise(self, start: list[float]) -> Any:
        # The scale stays above zero, so that one stray count cannot stretch the Gaussian.
        least_scale = 1e-3 / self.shape.sum()
        low = np.array([least_scale, 0, 0, NARROWEST, 0, NARROWEST])[: len(start)]
        high = np.array([np.inf, np.inf, self.n_bins, self.n_bins, 1, self.n_bins])[: len(start)]
        inside = np.clip(start, low, high)
        typical = np.array([*inside[:CENTRE], inside[SIGMA], *inside[SIGMA:]])
        return optimize.least_squares(
            self._residuals, inside, self._jacobian, (low, high), x_scale=typical, ftol=1e-7, max_nfev=300
        )

    def fit(self, n_gaussians: int, code_bins: float) -> Fit | None:
        """None if it fails. A second Gaussian that the data does not need is left out."""
        bump = self.bump
        under = self.background.shape[bump.start : bump.start + bump.width].sum()
        scale = max(self.counts.sum() - self.in_bump, 1) / max(self.shape.sum() - under, under)
        area = max(self.in_bump - scale * under, 1)
        # Two rings of equal laps give a comb with teeth a code apart. From a narrow start alone,
        # the fit would settle on one tooth.
        sigmas = max(bump.width / 2.8, 0.5), max(1.5 * bump.width, code_bins)
        trials = [self._maximise([scale, area, bump.start + bump.width / 2, sigma]) for sigma in sigmas]
        best = min(trials, key=lambda trial: (not trial.success, trial.cost))
        if n_gaussians == 2:
            one = best.x
            two = self._maximise([*one[:SIGMA], 0.7 * one[SIGMA], 0.3, 2.5 * one[SIGMA]])
            if two.success and 2 * (best.cost - two.cost) > _SECOND_GAUSSIAN_GAIN:
                best = two
                if two.x[SIGMA] > two.x[SIGMA_WIDE]:
                    best.x[SIGMA:] = two.x[SIGMA_WIDE], 1 - two.x[WIDE_SHARE], two.x[SIGMA]
        if not best.success:
            return None
        try:
            return Fit(best.x, self._covariance(best.x), *self._chi2(best.x))
        except np.linalg.LinAlgError:
            return None

    def _covariance(self, values: Floats) -> Floats:
        """The inverse of the Fisher information, plus what the background's own noise moves."""
        expected, derivatives = self.expected(values)
        scores = derivatives / expected
        inverse = np.linalg.inv(scores @ derivatives.T)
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
        return float(((counts - expected) ** 2 / (expected + noise)).sum()), len(starts) - len(values)
