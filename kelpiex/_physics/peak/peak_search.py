"""Finds the most significant excess of any width in a histogram."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from kelpiex._physics.fitting.significance import log_chance, sigmas
from kelpiex._physics.peak.accidentals import Background

_FEW = 3
_AS_STRONG = 0.8
_LONE_TOOTH = 0.1  # the other accidentals, over those of the tooth


class Bump(NamedTuple):
    """The box of bins that holds the excess."""

    start: int
    width: int
    significance: float  # in sigmas, allowing for every box that was tried

    @property
    def middle(self) -> int:
        return self.start + self.width // 2


def find_peak(
    counts: NDArray[Any],
    background: Background | None = None,
    *,
    n_histograms: int = 1,
    circular: bool = False,
) -> Bump:
    """Find the box of 1, 2, 4, ... bins whose counts stand highest above the background.

    Boxes overlap by half. With n counts in a box, and m counts that measure its background at an
    exposure ratio r, they are ranked by the likelihood ratio of an on/off measurement,

        ln L = n ln[(1 + r) / r * n / (n + m)] + m ln[(1 + r) m / (n + m)].

    The best one gets the exact binomial chance, multiplied by the number of boxes and histograms.

    Args:
        counts: One histogram.
        background: The shape of its background. Without one it is flat, and the other bins measure it.
        n_histograms: How many are searched in all.
        circular: The histogram's ends join, so a box may run past the last bin into the first.
    """
    start, width = _boxes(len(counts), circular)
    trials = len(start) * n_histograms

    def in_boxes(values: NDArray[Any]) -> NDArray[Any]:
        running = np.concatenate([[0], np.cumsum(np.tile(values, 1 + circular))])
        return np.asarray(running[start + width] - running[start])

    on = in_boxes(counts)
    if background is None:
        off, share = counts.sum() - on, width / np.maximum(len(counts) - width, 1e-9)
        best = int(likelihood_ratio(on, off, share).argmax())
        significance = sigmas(log_chance(on[best], max(off[best], 0), share[best]), trials)
        return Bump(int(start[best]), int(width[best]), float(significance))

    if background.teeth:
        background = background.unsmoothed
    smoothed, raw = in_boxes(background.shape), in_boxes(background.raw)
    # A source that flickers lifts the whole histogram, so the background is scaled to the counts.
    # Where the box itself is what lifts them, the sidebands set the scale, erring on the high side.
    rest, rest_shape = (
        np.maximum(each.sum() - in_boxes(each), 0)
        for each in (counts * background.sidebands, background.shape * background.sidebands)
    )
    by_rest = (rest + 2 * np.sqrt(rest)) / np.maximum(rest_shape, 1e-12)
    # Light without pairs never lowers it, though a missing tooth lowers the sum.
    scale = np.maximum(1, np.minimum(counts.sum() / background.shape.sum(), by_rest))
    if background.teeth:
        scale[rest_shape < _LONE_TOOTH * raw] = 1
    above = np.flatnonzero((on > 1) & (on > scale * smoothed))
    if not len(above):
        return Bump(0, 1, 0.0)
    on, smoothed, raw, scale, start, width = (
        each[above] for each in (on, smoothed, raw, scale, start, width)
    )

    # Code times form a comb that smoothing hides. Where the shifted frames have counts enough to
    # show a tooth, a bump must stand out from them as they are.
    gain = np.maximum(1, background.box / width)
    ratio = scale * background.weight
    tests = [
        (smoothed * gain / background.weight, ratio / gain),
        (raw / background.weight, ratio),
    ]
    strengths = [likelihood_ratio(on, *test) for test in tests]
    use_raw = (tests[1][0] >= _FEW) & (strengths[1] < strengths[0])
    strength = np.where(use_raw, strengths[1], strengths[0])
    best = int(strength.argmax())
    off, ratios = tests[int(use_raw[best])]
    significance = sigmas(log_chance(on[best], off[best], ratios[best]), trials)
    if background.teeth:
        # The gap beside a tooth costs a box nothing, so a wide one may hold the peak at its very end.
        inside = (start >= start[best]) & (start + width <= start[best] + width[best])
        tight = np.flatnonzero(
            inside & (4 * width <= width[best]) & (strength >= _AS_STRONG * strength[best])
        )
        best = min(tight.tolist(), key=lambda box: (width[box], -strength[box]), default=best)
    return Bump(int(start[best]), int(width[best]), float(significance))


@lru_cache(8)
def _boxes(n_bins: int, circular: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    widths = [2**power for power in range(max(1, int(np.log2(n_bins))))]
    starts = [
        np.arange(0, n_bins if circular else n_bins - width + 1, max(1, width // 2)) for width in widths
    ]
    return np.concatenate(starts), np.repeat(widths, [len(each) for each in starts])


def likelihood_ratio(on: Any, off: Any, ratio: Any) -> NDArray[np.float64]:
    """Ranks the boxes at a fraction of the cost of the exact test."""
    off = np.maximum(off, 0)
    off_if_none = (on + off) / (1 + ratio)
    log_ratio = special.rel_entr(on, ratio * off_if_none) + special.rel_entr(off, off_if_none)
    return np.asarray(np.where(on > ratio * off, log_ratio, 0))
