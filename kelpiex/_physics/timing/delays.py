"""Solves for each pixel's delay from the measured differences of pairs of pixels.

The peak of a pair lies at `delay_B - delay_A`. `ends` is (A or B, pair), and holds the pixels' numbers.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special
from scipy.sparse import csgraph, linalg

Floats = NDArray[np.float64]

_POOR_FIT = 1e-3
_OUTLIER_SIGMAS = 6


class Delays(NamedTuple):
    """Only differences are measured, so the delays average zero in each group that pairs connect."""

    pixels: NDArray[np.int64]
    delay: Floats
    error: Floats
    group: NDArray[np.int64]


def solve_delays(ends: NDArray[np.int64], centres: Floats, errors: Floats) -> Delays:
    """By weighted least squares. If the centres disagree beyond chance, the errors grow to cover that."""
    pixels, index = np.unique(ends, return_inverse=True)
    design, pulls = _design(index.reshape(2, -1), errors), centres / errors
    normal = design.T @ design
    n_groups, groups = csgraph.connected_components(normal, directed=False)
    # The pseudo-inverse gives the solution whose mean is zero in each group.
    covariance = np.linalg.pinv(normal.toarray(), 1e-11, hermitian=True)
    delays = covariance @ (design.T @ pulls)
    chi2, freedom = ((design @ delays - pulls) ** 2).sum(), len(pulls) - len(pixels) + n_groups
    scale = chi2 / freedom if freedom and special.chdtrc(freedom, chi2) < _POOR_FIT else 1
    return Delays(pixels, delays, np.sqrt(scale * np.diag(covariance)), groups)


def consistent(ends: NDArray[np.int64], centres: Floats, errors: Floats) -> NDArray[np.bool_]:
    """Flags the pairs that agree with the paths around them. Among thousands, chance gives some a peak."""
    widened = errors
    for _ in range(8):
        design = _design(ends, widened)
        normal = (design.T @ design + 1e-12 * sparse.identity(design.shape[1])).tocsc()
        delays = linalg.spsolve(normal, design.T @ (centres / widened))
        pulls = (delays[ends[1]] - delays[ends[0]] - centres) / errors
        widened = errors * np.hypot(1, pulls / 3)
    return np.asarray(abs(pulls) < _OUTLIER_SIGMAS * max(1, 2 * np.median(abs(pulls))))


def _design(ends: NDArray[np.int64], errors: Floats) -> Any:
    """A row for each pair, which takes the delay of B less that of A, in units of its error."""
    rows = np.tile(np.arange(len(errors)), 2)
    return sparse.csr_array((np.concatenate([-1 / errors, 1 / errors]), (rows, ends.ravel())))
