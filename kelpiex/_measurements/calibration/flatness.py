"""Whether a code histogram is flat enough for a code's share of the hits to be its share of the period."""

import numpy as np
from numpy.typing import NDArray

from kelpiex._measurements.calibration.code_density import Density
from kelpiex._util.errors import KelpieError

# Limits on the largest error that a dense table would have: a share of the period, or ps if that is more.
# On the real sensor it is 18 ps for all pixels together, and up to 285 ps for one.
FLAT = (0.001, 60.0)
CORRECTABLE = (0.005, 100.0)  # the tap model hardly feels this much
ONE_PIXEL = (0.01, 500.0)
_CHANCE = 2.7  # over the root of the hits: Kolmogorov's statistic exceeds it once in a million

_STEP = "a step, as when the shutter is no whole number of clock periods"
_SLOPE = "a slope, as from pile-up"
_REMEDY = "Use dim, steady, uncorrelated light and a shutter of many whole clock periods."


def limit_share(limit: tuple[float, float], period_s: float) -> float:
    return max(limit[0], limit[1] / (period_s * 1e12))


def _exceeds(surplus: NDArray[np.float64], hits: NDArray[np.int64], share: float) -> NDArray[np.bool_]:
    return np.asarray(abs(surplus).max(axis=-1) > share * hits + _CHANCE * np.sqrt(hits))


def uneven_pixels(density: Density, period_s: float) -> NDArray[np.bool_]:
    return _exceeds(density.surplus, density.safe_hits, limit_share(ONE_PIXEL, period_s))


def pile_up_share(occupancy: NDArray[np.float64], period_s: float, shutter_s: float) -> NDArray[np.float64]:
    """The error, as a share of the period, that first photons hiding later ones give a dense table."""
    return np.asarray(-np.log1p(-np.minimum(occupancy, 1 - 1e-9)) * period_s / shutter_s / 8)


def require_flat(
    density: Density,
    pixels: NDArray[np.bool_],
    *,
    model: str,
    period_s: float,
    shutter_s: float,
    occupancy: NDArray[np.float64],
    name: str,
) -> list[str]:
    """Judges these pixels together, and returns notes. The shutter and the occupancy may be NaN."""
    surplus, hits = density.surplus[pixels].sum(axis=0), density.safe_hits[pixels].sum()
    if not _exceeds(surplus, hits, limit_share(FLAT, period_s)):
        return []
    share = abs(surplus).max() / hits
    periods = shutter_s / period_s
    expected = {
        _STEP: periods % 1 * (1 - periods % 1) / periods,
        _SLOPE: np.average(
            pile_up_share(occupancy, period_s, shutter_s)[pixels], weights=density.safe_hits[pixels]
        ),
    }
    causes = [cause for cause, size in expected.items() if size > share / 3]
    cause = " and ".join(causes) or _shape_of(surplus[: int(np.median(density.n_laps[pixels])) + 1])
    shift_ps = share * period_s * 1e12
    found = f"code histogram is not flat, by {shift_ps:,.0f} ps in a dense table: it has {cause}"
    if _exceeds(surplus, hits, limit_share(CORRECTABLE, period_s)):
        raise KelpieError(f"{name}: the {found}. {_REMEDY}")
    if model == "dense":
        raise KelpieError(f"{name}: the {found}. {_REMEDY} Or use model='taps', which corrects this much.")
    return [f"The {found}. The tap model corrects it, since it counts the laps up to each pixel's edge."]


def _shape_of(surplus: NDArray[np.float64]) -> str:
    """A slope makes the running surplus a parabola, and a step makes it a triangle."""
    along = np.linspace(0, 1, len(surplus))
    apex = np.clip(along[abs(surplus).argmax()], 1e-6, 1 - 1e-6)
    shapes = {_SLOPE: along * (1 - along), _STEP: np.minimum(along / apex, (1 - along) / (1 - apex))}
    match = {
        cause: abs(shape @ surplus) / max(np.linalg.norm(shape) * np.linalg.norm(surplus), 1e-9)
        for cause, shape in shapes.items()
    }
    best = max(match, key=lambda cause: match[cause])
    return best if match[best] > 0.95 else "a structure, as from light that follows the clock"
