"""Light that makes all lit pixels fire together: the pulses of a free-running laser, or flicker.

Its coincidences are a product `g[i] * g[j]`, spread over all pairs of lit pixels. True pairs lie on a
ridge, which is a peak in the sum or the minus projection. So g is fitted to the pairs off any ridge.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from kelpiex._physics.imaging.crosstalk import RADIUS
from kelpiex._physics.imaging.pixel_pairs import (
    ONTO,
    Geometry,
    Projection,
    by_pair,
    products,
    sums_by_pixel,
    symmetric,
)
from kelpiex._physics.imaging.ridges import Contrast, unproven
from kelpiex._physics.imaging.time_shares import Bunching

Floats = NDArray[np.float64]

_RIDGE_SIGMAS, _WIDE_SIGMAS = 4, 3.5
_UNEVEN = 0.03  # of the product, since light is never quite common to all
_WINGS = 1.0  # beyond the visible top of a peak, in its radii
# Shares of the product. Two small spots have half of it within themselves, and could be either.
_LEAST_DISTANT, _LEAST_USED = 0.6, 0.15
_LEAST_PIXELS = 30  # that are lit. The coincidences of a few fit a product, whatever their cause
_MOST_LEVEL = 0.5  # of the coincidences. If more can be common light or pairs, neither is known
_ROUNDS = 8
_NOTABLE_SHARE, _MOST_SHARE_ERROR = 0.1, 1.0  # of the excess


class CommonLight(NamedTuple):
    counts: NDArray[np.float64] | float = 0.0  # by pair
    error: float = 0.0  # of their total, if all were as uncertain as those on the ridge
    separable: bool = True  # False where there is such light, and too few pixels to tell it from pairs


def common_light(
    excess: NDArray[Any], variance: NDArray[Any], geometry: Geometry, *, bunching: Bunching
) -> CommonLight:
    """It is taken for absent unless it has 3 sigmas off the ridges, or 1 where the times show bunching."""
    least = 1 if bunching.is_seen else 3
    judged = by_pair(~geometry.neighbours(RADIUS)) & ~np.isnan(excess)
    if excess.sum(where=judged) <= least * np.sqrt(variance.sum(where=judged)):
        return CommonLight()
    return _fitted(excess, variance, judged, geometry, least) or _of_few_pixels(
        excess, variance, judged, geometry, bunching
    )


def _of_few_pixels(
    excess: NDArray[Any],
    variance: NDArray[Any],
    judged: NDArray[np.bool_],
    geometry: Geometry,
    bunching: Bunching,
) -> CommonLight:
    """The coincidences of two spots fit a product, whatever their cause.

    Common light also correlates the pixels within one spot, and pairs do not. Cross-talk does so too, so
    the offsets that show least of it decide.
    """
    shape = products(sums_by_pixel(np.where(judged, excess, 0)).clip(0))
    between = (shape * excess).sum(where=judged) / (shape**2).sum(where=judged)
    near = geometry.by_offset(RADIUS)
    own = np.where(np.isnan(excess[near.number]), 0, shape[near.number])
    ring = (near.down**2 + near.right**2).clip(max=4)[near.offset]  # edge, corner, and further
    within, norm, noise = (
        np.bincount(ring, np.nan_to_num(own * each))
        for each in (excess[near.number], own, own * variance[near.number])
    )
    share, error = within / norm / between, np.sqrt(noise) / norm / between
    if not (known := error < _MOST_SHARE_ERROR).any():
        return CommonLight(separable=not bunching.has_teeth)
    least = np.flatnonzero(known)[(share + 2 * error)[known].argmin()]
    total = float(excess.sum(where=judged))
    separable = share[least] < _NOTABLE_SHARE + 3 * error[least]
    return CommonLight(0.0, total * float(np.clip(share[least], 0, 1)), bool(separable))


def _fitted(
    excess: NDArray[Any], variance: NDArray[Any], judged: NDArray[np.bool_], geometry: Geometry, least: float
) -> CommonLight | None:
    """None unless the light is an extended beam."""
    excess, variance = (symmetric(np.where(judged, each, 0)) for each in (excess, variance))
    used = distant = symmetric(judged)
    projections = [geometry.projection(onto) for onto in ONTO]
    noise = [np.sqrt(np.maximum(_smooth(each.of(variance)) * 2, 1)) for each in projections]
    first, wide = None, _Wide()
    for _ in range(_ROUNDS):
        total, error = excess.sum(where=used) / 2, np.sqrt(variance.sum(where=used) / 2)
        if not total > least * error:
            if first is None:
                return CommonLight()
            # Light that is too faint to show beside a wide ridge can still be much under it.
            beside = np.clip(first @ used @ first / first.sum() ** 2, _LEAST_USED, 1)
            return CommonLight(0.0, float(unproven(total, error) * (1 / beside - 1)))
        g = _factor(excess, variance, used)
        first = g if first is None else first
        rests = _projected_rest(excess, g, used, projections)
        heights = [_smooth(rest) / its_noise for rest, its_noise in zip(rests, noise, strict=True)]
        # The product has taken up the pairs too, which bends it. So only the highest peaks can be trusted.
        best = int(np.argmax([each.max() for each in heights]))
        peaks = heights[best] > max(_RIDGE_SIGMAS, heights[best].max() / 3)
        if peaks.any():
            margin = max(1.5, _WINGS * ndimage.distance_transform_edt(peaks).max())
            used = used & (ndimage.distance_transform_edt(~peaks) > margin).ravel()[projections[best].cells]
            continue
        product = np.outer(g, g)
        whole = product.sum() - product.trace()
        is_extended = (
            g.sum() ** 2 > _LEAST_PIXELS * product.trace()
            and product.sum(where=distant) > _LEAST_DISTANT * whole
            and product.sum(where=used) > _LEAST_USED * whole
        )
        if not is_extended:
            return None if wide.pairs is None else CommonLight(separable=False)
        if wide.pairs is None:
            wide = _wide_ridge(excess, variance, first.clip(0), distant, projections, has_top=g is not first)
            if wide.pairs is not None and (wide.pairs & used).any():
                used = used & ~wide.pairs
                seen = excess.sum(where=used) > least * np.sqrt(2 * variance.sum(where=used))
                if seen and first @ used @ first > _LEAST_USED * first.sum() ** 2:
                    continue
                # So little lies beside the ridge that only its shape says what lies under it.
                most = wide.most_level * first.sum() ** 2 / 2
                return CommonLight(0.0, most / np.sqrt(3), wide.most_level < _MOST_LEVEL)
        error = whole / 2 * max(error / total, _error_on_ridge(g, variance, used, distant & ~used))
        return CommonLight(by_pair(product), float(np.hypot(error, min(wide.hinted, whole / 2))))
    return None


class _Wide(NamedTuple):
    pairs: NDArray[np.bool_] | None = None  # the square of those on a ridge or its wings
    most_level: float = 1.0  # the largest share of the product that can be common light
    hinted: float = 0.0  # without a ridge, the pairs that one may hide in the product


def _wide_ridge(
    excess: Floats,
    variance: Floats,
    g: Floats,
    used: NDArray[np.bool_],
    projections: list[Projection],
    *,
    has_top: bool,
) -> _Wide:
    """A product takes up most of a wide ridge, and leaves too little of it in any one cell to be seen.

    `has_top` says that the top of a ridge has been seen all the same.
    """
    product, found = np.outer(g, g) * used, []
    for onto, cells in zip(ONTO, projections, strict=True):
        counted, noise, level = (
            cells.of(each) / (1 + (onto == "sum")) for each in (excess, variance, product)
        )
        contrast = Contrast(counted, noise, level, mirrored=onto == "minus")
        place = contrast.best(np.divide(*contrast.weighted()))
        shape = contrast.gaussian(place).ravel()[cells.cells]
        height, error = _height(excess - product, variance, shape, g, used)
        # The best of several places and widths is a sigma high by chance.
        hinted = float(np.vdot(product, shape) / 2 * unproven(height - error, error))
        found.append(((height - _UNEVEN) / error, hinted, contrast, place, cells))
    sigmas, hinted, contrast, place, cells = max(found, key=lambda each: each[0])
    if has_top or sigmas > _WIDE_SIGMAS:
        extent = contrast.extent(place)
        return _Wide(extent.cells.ravel()[cells.cells], extent.most_level)
    return _Wide(hinted=hinted)


def _height(rest: Floats, variance: Floats, shape: Floats, g: Floats, used: Any) -> tuple[float, float]:
    """The a of an excess g[i] g[j] (1 + a shape), and its error.

    A part own[i] + own[j] of the shape only changes g, so it is left out of the weights.
    """
    weights, own = used * g, np.zeros(len(g))
    partners, on_shape = weights.sum(axis=1) + 1e-9, np.einsum("ij,ij->i", weights, shape)
    for _ in range(20):
        own = (own + (on_shape - weights @ own) / partners) / 2
    contrast = (shape - own - own[:, None]) * used
    norm = g @ (contrast * shape) @ g + 1e-9
    return np.vdot(contrast, rest) / norm, np.sqrt(2 * np.vdot(contrast**2, variance) + 1) / abs(norm)


def _projected_rest(
    excess: NDArray[np.float64],
    g: NDArray[np.float64],
    used: NDArray[np.bool_],
    projections: list[Projection],
) -> list[NDArray[np.float64]]:
    """Of the excess less the product. It works in place, since this is the analysis's peak of memory."""
    rest = np.outer(g, g)
    rest *= -(1 + _UNEVEN)
    rest += excess
    rest *= used
    return [each.of(rest) for each in projections]


def _smooth(cells: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(ndimage.correlate(cells, np.ones((3, 3)), mode="constant"))


def _factor(excess: NDArray[np.float64], variance: NDArray[np.float64], used: NDArray[np.bool_]) -> Any:
    """The g whose used products add up, for each pixel, to that pixel's excess."""
    totals, weights = excess.sum(axis=1, where=used), used.astype(np.float64)
    # Faint common light is lost in a pixel's noise. So each total is drawn towards what it would be
    # if it followed the pixel's coincidences, if most of the scatter about that is noise.
    noise = variance.sum(axis=1, where=used)
    smooth = noise * totals.sum() / noise.sum()
    totals = smooth + (totals - smooth) * np.clip(2 - 2 * noise.sum() / ((totals - smooth) ** 2).sum(), 0, 1)
    g = totals / np.sqrt(totals.sum())
    for _ in range(20):
        # A pixel with few lit partners says little of its own g, so that is kept from running away.
        partners = np.maximum(weights @ g, 0.1 * g.sum())
        g = (g + totals / partners) / 2
    return g


def _error_on_ridge(g: Any, variance: Any, used: NDArray[np.bool_], ridge: NDArray[np.bool_]) -> float:
    """The relative error of the product's sum over the ridge, to which it is extrapolated.

    A count more in a used pair moves that sum by the `response` of its two pixels.
    """
    weights, on_ridge, response = used.astype(np.float64), ridge @ g, np.zeros(len(g))
    if not (total := g @ on_ridge / 2) > 0:
        return 0.0
    partners = np.maximum(weights @ g, 0.1 * g.sum())
    for _ in range(20):
        response = (response + (on_ridge - weights @ (g * response)) / partners) / 2
    weights *= variance
    return float(np.sqrt(response**2 @ weights.sum(axis=1) + response @ weights @ response) / total)
