"""The delay between the arms: how well the time scale gives it, and which whole clock periods it holds."""

from typing import NamedTuple

import numpy as np

from kelpiex._camera.frame import NOMINAL_CODE_PS, TAPS
from kelpiex._measurements.common.code_times import has_measured_laps
from kelpiex._measurements.peak.histogram import PairSet
from kelpiex._physics.peak.accidentals import Count, Floats
from kelpiex._physics.peak.arm_delay import Split, share_at, whole_periods
from kelpiex._physics.timing.pulses import in_laps
from kelpiex._physics.timing.tdc import LAP_RMS
from kelpiex._schema.provenance import Provenance

_LAP_PS = TAPS * NOMINAL_CODE_PS
_CELLS = 12


class Delay(NamedTuple):
    """Of B after A, at the camera. Arrays lie along the pairs of pixels."""

    differences: Floats  # where each pair's peak lies, before any calibration
    weights: Floats  # each pair's share of the peak
    periods_ps: float  # the whole clock periods that those lack
    rate_error: float  # relative, from what is not known of the delay

    @classmethod
    def of(
        cls,
        pairs: PairSet,
        count: Count,
        centre_ps: float,
        error_ps: float,
        stated_ps: float | None,
        *,
        is_steady_peak: bool,
    ) -> "Delay":
        timebase = pairs.timebase
        differences, weights = pairs.delays_ps(centre_ps), pairs.shares_of_peak(count.window)
        found = whole_periods(
            differences,
            weights,
            timebase.period_ps,
            timebase.shutter_ps,
            stated=stated_ps,
            error=error_ps,
            split=_split(pairs, count, centre_ps) if is_steady_peak else None,
            wrapped=bool(timebase.axis.period),
        )
        return cls(differences, weights, *found)

    @property
    def of_pairs(self) -> Floats:
        return self.differences + self.periods_ps

    @property
    def mean(self) -> float:
        return float(self.weights @ self.of_pairs)


def shown_share(pairs: PairSet, differences_ps: Floats, periods_ps: float = 0.0) -> Floats:
    """The share of the pairs that a histogram without the peak's image holds, if all phases are lit alike."""
    timebase = pairs.timebase
    if pairs.axis.period or Provenance.of(pairs.result).gates:
        return np.ones(len(differences_ps))
    period = timebase.period_ps if timebase.period_ps > 0 else timebase.axis.half_base
    share = share_at(differences_ps, differences_ps + periods_ps, period, timebase.shutter_ps)
    return np.asarray(np.maximum(share, 0.1))


def _laps(pairs: PairSet) -> Floats:
    """The hits of both groups in each lap of the period. Where they were not kept, all laps are alike."""
    timebase = pairs.timebase
    span_ps = timebase.period_ps if timebase.period_ps > 0 else timebase.axis.half_base
    if "code_counts" not in pairs.result:
        return np.ones(max(round(span_ps / _LAP_PS), 1))
    laps = in_laps(pairs.result.variables["code_counts"].values).astype(float)
    return laps[: max(round(span_ps / _LAP_PS), 1)] if timebase.period_ps > 0 else laps


def _split(pairs: PairSet, count: Count, centre_ps: float) -> Split | None:
    timebase, result = pairs.timebase, pairs.result
    if not (pairs.period_bins and pairs.measured and "code_counts" in result) or timebase.axis.period:
        return None
    laps = _laps(pairs)
    cell = int(0.95 * len(laps)) // _CELLS  # the rings end at different codes
    if not cell or Provenance.of(result).gates:
        return None
    cells = laps[: _CELLS * cell].reshape(_CELLS, cell).sum(axis=1)
    unevenness = np.sqrt(max(cells.var(ddof=1) - cells.mean(), 0)) / max(cells.mean(), 1)
    counts, shifted = pairs.on_peak_and_image(count.window, centre_ps)
    chance = count.scale * shifted
    return Split(counts - chance, chance * (1 + pairs.measured.weight), unevenness)


def time_scale_error(pairs: PairSet, weights: Floats, centre_ps: float) -> float:
    """How far the errors of the pixels' times move the peak, in ps. More frames do not shrink this.

    A pixel whose laps are off by the share e is off by e u at the time u since its ring started. So the peak
    moves by e_B u_B - e_A u_A, averaged over its pairs, even where there is no delay.
    """
    result, timebase = pairs.result, pairs.timebase
    if (is_measured := has_measured_laps(result)) and "scale_error_a" not in result:
        return 0.0
    laps, step = _laps(pairs), round(float(weights @ pairs.delays_ps(centre_ps)) / _LAP_PS)
    step *= -1 if result.get("time_reversed", False) else 1
    own = np.arange(len(laps))
    other = (own + step) % len(laps) if timebase.axis.period else own + step
    # Pairs lie where both arms have light. The product leaves little of the dark counts.
    lit = laps * laps[other % len(laps)] * (other % len(laps) == other) + 1e-9
    arms = [_LAP_PS * (np.average(lap, weights=lit) + 0.5) for lap in (own, other)]
    if is_measured and result.calibration_model.item() == "dense":
        # Its table is pinned at both ends of the period, and its error is largest between them.
        arms = [2 * np.std(lit.cumsum() / lit.sum()) * len(laps) * _LAP_PS] * 2

    pixels = [pairs.along_pairs(f"row_{arm}") << 16 | pairs.along_pairs(f"col_{arm}") for arm in "ab"]
    pixel = np.unique(pixels, return_inverse=True)[1].ravel()

    def moved_by(errors: list[Floats]) -> float:
        return float(np.linalg.norm(np.bincount(pixel, (np.outer([-1, 1], weights) * errors).ravel())))

    if not is_measured:
        return moved_by([np.full(len(weights), LAP_RMS * time) for time in arms])
    scales = [pairs.along_pairs(f"scale_error_{arm}") * time for arm, time in zip("ab", arms, strict=True)]
    delays = [pairs.along_pairs(f"delay_error_{arm}") for arm in "ab"]
    return float(np.hypot(moved_by(scales), moved_by(delays)))
