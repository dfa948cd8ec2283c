"""Fits a Gaussian spot to a projection of the joint distribution.

The excess of two pixels is taken to be G(u) w(v), where u is the pair's place in this projection and v its
place in the other one. So a cell of the projection expects

    G(u) * (the sum of w(v) over its observed pairs).

The second factor is the cell's coverage. It allows for masked pixels, for the sensor's edges, and for the
pairs of a pixel with itself. G is a Gaussian as pixels of finite size see it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, optimize, special

from kelpiex._physics.imaging.pixel_pairs import ONTO, Geometry, Projection, by_pair

Floats = NDArray[np.float64]

AREA, CENTRE, WIDTH = 0, slice(1, 3), slice(3, 5)
NARROWEST = 0.1
MIN_SIGMAS = 5  # some 5,000 places and widths are tried
_TRIED_WIDTHS = (0.6, 1.2, 2.5, 5, 10)
_LEAST_VARIANCE = 0.1
_DISPLACED_GAIN = 25  # in chi-square
_SHARPENINGS = 5
_MOST_AREA_ERROR = 0.2
_REACH = 4  # widths
_LEAST_OBSERVED = 0.15  # of a spot's pairs. The rest is extrapolated, which the far tails alone do not allow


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


def _running_mean(cells: Floats) -> Floats:
    """The wide part bridges the cells that masks leave empty."""
    narrow, wide = (ndimage.gaussian_filter(cells, width, mode="constant") for width in (1, 4))
    return np.asarray(narrow + 1e-3 * wide)


@dataclass(frozen=True, eq=False)
class SpotFit:
    """Maps hold each pair once. A `mirrored` one has it in two cells, of which `fitted` names one."""

    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    excess: Floats  # 0 where not observed
    variance: Floats
    fitted: NDArray[np.bool_]
    mirrored: bool
    coverage: Floats | float = 1.0

    @classmethod
    def of(cls, geometry: Geometry, onto: str, excess: Floats, variance: Floats) -> "SpotFit":
        """Projects values by pair, which are NaN where unobserved. It takes all cells to be covered alike."""
        cells, seen, mirrored = geometry.projection(onto), ~np.isnan(excess), onto == "minus"
        excess, variance, n_seen = (
            geometry.projected(each, onto) for each in (excess, np.where(seen, variance, 0), seen)
        )
        second_half = np.arange(excess.size).reshape(excess.shape) > excess.size // 2
        fitted = (n_seen > 0) & (second_half if mirrored else True)
        return cls(cells.rows, cells.cols, excess, variance, fitted, mirrored)

    def strongest(self) -> tuple[float, Floats]:
        """The significance of the best spot, and rough values for it."""
        found = []
        for width in _TRIED_WIDTHS:
            # The two filters must reach equally far, or distant cells add to the excess but not its noise.
            reach: dict[str, Any] = {"mode": "constant", "radius": round(3 * width)}
            excess, variance = (
                ndimage.gaussian_filter(each * self.fitted, size, **reach) * 2 * np.pi * size**2
                for each, size in ((self.excess, width), (self.variance, width / np.sqrt(2)))
            )
            sigmas = excess / np.sqrt(np.maximum(variance, 1))
            row, col = np.unravel_index(sigmas.argmax(), sigmas.shape)
            found.append((sigmas.max(), [2 * excess[row, col], self.rows[row], self.cols[col], width, width]))
        sigmas, start = max(found, key=lambda each: each[0])
        return float(sigmas), np.array(start)

    def model(self, values: Floats) -> Floats:
        return self.gaussian(values) * self.coverage

    def near(self, values: Floats) -> NDArray[np.bool_]:
        """The cells that hold the spot."""
        reach = _REACH * np.sqrt(values[WIDTH] ** 2 + 1 / 6)
        row, col = values[CENTRE]
        near = np.hypot((self.rows[:, None] - row) / reach[0], (self.cols - col) / reach[1]) <= 1
        return np.asarray(near | near[::-1, ::-1] if self.mirrored else near)

    def gaussian(self, values: Floats) -> Floats:
        along_rows, along_cols = map(_profile, (self.rows, self.cols), values[CENTRE], values[WIDTH])
        spot = values[AREA] * np.outer(along_rows, along_cols)
        return spot + spot[::-1, ::-1] if self.mirrored else spot

    def best(self, start: Floats) -> Spot | None:
        free = self._fit(start, np.arange(5))
        if not self.mirrored:
            return free
        # Near zero, a spot and its mirror image are one wider spot. Unless the data insists, it is at zero.
        widths = np.maximum(start[WIDTH], np.hypot(*start[CENTRE]) / 2)
        at_zero = self._fit(np.r_[start[AREA], 0, 0, widths], np.array([0, 3, 4]))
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


@dataclass(frozen=True, eq=False)
class Projected:
    """A projection of the squares (pixel, pixel) of excess and variance, which are NaN where unobserved."""

    geometry: Geometry
    onto: str
    pair_excess: Floats
    pair_variance: Floats
    systematic: Floats | float = 0.0  # a further variance of each cell

    @cached_property
    def cells(self) -> Projection:
        return self.geometry.projection(self.onto)

    @cached_property
    def seen(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.pair_excess)

    @cached_property
    def observed(self) -> NDArray[np.bool_]:
        return self.cells.of(self.seen) > 0

    @property
    def copies(self) -> int:
        """In the sum projection both copies of a pair fall into one cell, in the minus into mirrored ones."""
        return 2 if self.onto == "sum" else 1

    @cached_property
    def other(self) -> "Projected":
        return replace(self, onto=ONTO[self.onto == ONTO[0]], systematic=0.0)

    @cached_property
    def plain(self) -> SpotFit:
        fit = SpotFit.of(self.geometry, self.onto, by_pair(self.pair_excess), by_pair(self.pair_variance))
        return replace(fit, variance=fit.variance + self.systematic)

    @cached_property
    def strongest(self) -> tuple[float, Floats]:
        return self.plain.strongest()

    @cached_property
    def plain_spot(self) -> Spot | None:
        significance, start = self.strongest
        return self.plain.best(start) if significance >= MIN_SIGMAS else None

    def peak(self) -> "Peak | None":
        """The spot, fitted with the coverage. None if there is no significant one."""
        if not (spot := self.plain_spot):
            return None
        other, width = self.other, spot.values[WIDTH].mean()
        if (
            other.strongest[1][WIDTH].mean() < width
            and other.plain_spot
            and (
                other.plain_spot.values[WIDTH].mean() < width / 2 and (ridge := other._with_smooth_weights())
            )
        ):
            found = self._fitted(spot, ridge.fit.gaussian(ridge.spot.values))
            return found and found._replace(ridge=ridge)
        return self._with_smooth_weights()

    def _with_smooth_weights(self) -> "Peak | None":
        """w is the running mean of the excess over G, along the other projection."""
        spot, found = self.plain_spot, None
        for _ in range(2):
            if not spot:
                break
            counted = self.seen & self.plain.near(spot.values).ravel()[self.cells.cells]
            excess, shape = (
                self.other.cells.of(np.where(counted, each, 0))
                for each in (self.pair_excess, self.plain.gaussian(spot.values).ravel()[self.cells.cells])
            )
            weights, support = np.zeros_like(shape), _running_mean(shape)
            for _ in range(_SHARPENINGS):  # each round adds what the mean has blurred so far
                weights += _running_mean(excess - shape * weights) / np.maximum(support, 1e-6 * support.max())
            found = self._fitted(spot, weights)
            spot = found and found.spot
        return found

    def _fitted(self, start: Spot, along_other: Floats) -> "Peak | None":
        weights = along_other.ravel()[self.other.cells.cells]
        coverage = self.cells.of(weights * self.seen)
        shape = self.plain.gaussian(start.values) * self.observed
        if not (mean := (coverage * shape).sum() / shape.sum()) > 0:
            return None
        fit = replace(self.plain, coverage=coverage / mean)
        spot = fit.best(start.values)
        return spot and Peak(self, fit, spot, weights / mean)


class Peak(NamedTuple):
    projected: Projected
    fit: SpotFit
    spot: Spot
    weights: Floats  # the square of w
    ridge: "Peak | None" = None  # the far narrower peak of the other projection, if that gave w

    def pairs(self) -> Floats:
        """The model as a square, like the excess."""
        cells = self.projected.cells.cells
        return self.projected.copies * self.fit.gaussian(self.spot.values).ravel()[cells] * self.weights

    @property
    def is_at_zero(self) -> bool:
        """Whether it lies where both photons land together."""
        return self.fit.mirrored and not self.spot.values[CENTRE].any()

    @property
    def is_hidden(self) -> bool:
        """Whether it may lie so largely on unobserved cells that its shape is unknown."""
        shape = self.fit.gaussian(self.spot.values)
        hidden = shape.sum(where=self.projected.observed) < _LEAST_OBSERVED * shape.sum()
        # Faint light around the unobserved middle need not be the flank of what lies there.
        hidden |= self.is_at_zero and not self.ridge and self.relative_area_error > _MOST_AREA_ERROR
        return bool(hidden or (self.ridge and self.ridge.is_hidden))

    @property
    def relative_area_error(self) -> float:
        return float(np.sqrt(self.spot.covariance[AREA, AREA]) / self.spot.values[AREA])
