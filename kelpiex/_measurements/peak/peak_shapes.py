"""A Gaussian core, alone or with a wide part about the same centre. Lengths are in bins."""

from typing import Any, Literal

import numpy as np
from scipy import optimize, special

from kelpiex._measurements.peak.peak_background import Floats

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
    return float(2 * optimize.brentq(lambda x: density(x, values, wide) - half, 0, reach(values, wide, 2)))


def reach(values: Floats, wide: Wide, sigmas: float) -> float:
    """How far from the centre the peak has died away as a Gaussian has at so many sigmas."""
    if len(values) > WIDE_SHARE and wide == "tails":
        return float(np.hypot(sigmas * values[SIGMA], 1.75 * sigmas * values[WIDE]))
    return float(sigmas * values[-1])
