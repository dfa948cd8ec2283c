"""Fits a Gaussian spot to a projection, allowing for the size of the pixels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, optimize, special

Floats = NDArray[np.float64]

AREA, CENTRE, WIDTH = 0, slice(1, 3), slice(3, 5)
NARROWEST = 0.1
MIN_SIGMAS = 5  # some 5,000 places and widths are tried
_TRIED_WIDTHS = (0.6, 1.2, 2.5, 5, 10)
_LEAST_VARIANCE = 0.1
_DISPLACED_GAIN = 25  # in chi-square


class Spot(NamedTuple):
    values: Floats  # area, centre row and col, width row and col
    covariance: Floats
    model: Floats  # the map
    reduced_chi2: float
    response: Floats  # (value, fitted cell): how far a count in the cell moves the value


def _profile(cells: NDArray[np.int64], centre: float, width: float) -> Floats:
    """A Gaussian as two pixels see it. Each rounds a position, so their sum is blurred by a triangle."""
    x = cells - centre + np.array([[-1], [0], [1]])
    twice_integrated = x * special.ndtr(x / width) + width * np.exp(-((x / width) ** 2) / 2) / np.sqrt(
        2 * np.pi
    )
    return np.asarray(np.diff(twice_integrated, 2, axis=0)[0])


@dataclass(frozen=True, eq=False)
class SpotFit:
    """Maps hold each pair once. A `mirrored` one has it in two cells, of which `fitted` names one."""

    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    excess: Floats  # 0 where not observed
    variance: Floats
    fitted: NDArray[np.bool_]
    mirrored: bool

    def strongest(self) -> tuple[float, Floats]:
        """The significance of the best spot, and rough values for it."""
        found = []
        for width in _TRIED_WIDTHS:
            excess, variance = (
                ndimage.gaussian_filter(each * self.fitted, size, mode="constant") * 2 * np.pi * size**2
                for each, size in ((self.excess, width), (self.variance, width / np.sqrt(2)))
            )
            sigmas = excess / np.sqrt(np.maximum(variance, 1))
            row, col = np.unravel_index(sigmas.argmax(), sigmas.shape)
            found.append((sigmas.max(), [2 * excess[row, col], self.rows[row], self.cols[col], width, width]))
        sigmas, start = max(found, key=lambda each: each[0])
        return float(sigmas), np.array(start)

    def model(self, values: Floats) -> Floats:
        along_rows, along_cols = map(_profile, (self.rows, self.cols), values[CENTRE], values[WIDTH])
        spot = values[AREA] * np.outer(along_rows, along_cols)
        return spot + spot[::-1, ::-1] if self.mirrored else spot

    def best(self, start: Floats) -> Spot | None:
        free = self._fit(start, np.arange(5))
        if not self.mirrored:
            return free
        # Near zero, a spot and its mirror image are one wider spot. Unless the data insists, it is at zero.
        at_zero = self._fit(start * [1, 0, 0, 1, 1], np.array([0, 3, 4]))
        if not free or not at_zero:
            return at_zero or free
        variance = np.maximum(self.variance, 1)
        misfits = [
            ((each.model - self.excess) ** 2 / variance)[self.fitted].sum() for each in (at_zero, free)
        ]
        gain = (misfits[0] - misfits[1]) / max(1, free.reduced_chi2)
        return (
            free
            if gain > _DISPLACED_GAIN and np.hypot(*(free.values[CENTRE] / free.values[WIDTH])) > 1
            else at_zero
        )

    def _fit(self, start: Floats, free: NDArray[np.int64]) -> Spot | None:
        if self.fitted.sum() <= len(free):
            return None
        values, reach = start.astype(np.float64), 2.0 * max(len(self.rows), len(self.cols))
        low = np.array([0, self.rows[0] - 1, self.cols[0] - 1, NARROWEST, NARROWEST])[free]
        high = np.array([np.inf, self.rows[-1] + 1, self.cols[-1] + 1, reach, reach])[free]

        def residuals(trial: Floats, errors: Floats) -> Any:
            values[free] = trial
            return (self.model(values) - self.excess)[self.fitted] / errors

        # The model gives the weights, since the counts would favour cells that are low by chance.
        expected = np.maximum(self.excess, 0)
        for _ in range(3):
            errors = np.sqrt(np.maximum(self.variance - self.excess + expected, _LEAST_VARIANCE))[self.fitted]
            trial = np.clip(values[free], low, high)
            result = optimize.least_squares(
                residuals, trial, bounds=(low, high), x_scale="jac", args=(errors,)
            )
            values[free] = result.x
            expected = self.model(values)
        if not result.success or np.linalg.matrix_rank(
            result.jac / np.linalg.norm(result.jac, axis=0).clip(1e-300)
        ) < len(free):
            return None
        response = np.zeros((len(values), len(errors)))
        response[free] = np.linalg.inv(result.jac.T @ result.jac) @ result.jac.T / errors
        # Only cells with counts enough can show whether the model fits.
        judged = errors**2 >= 5
        chi2 = (
            (result.fun[judged] ** 2).sum() / (judged.sum() - len(free)) if judged.sum() > len(free) else 1.0
        )
        return Spot(values, (response * errors**2) @ response.T, expected, float(chi2), response)
