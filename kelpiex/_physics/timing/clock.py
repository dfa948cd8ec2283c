"""What the range of the codes says about the reference clock."""

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, TAPS
from kelpiex._physics.sensor.faults import is_stuck
from kelpiex._physics.timing.pulses import FEWEST_LAPS, LAP_S, MIN_HITS, in_laps, locked_pulses, reach
from kelpiex._util.errors import KelpieError

# Rings differ by 1.2 % rms and stray hits reach 4 % further; real clocks differ by a factor.
TOLERANCE = 0.1
# Slower clocks overflow the coarse counter, so codes no longer give the phase.
LONGEST_PERIOD_S = MAX_CODE * NOMINAL_CODE_PS * 1e-12


def code_span_s(code_counts: NDArray[np.integer]) -> float | None:
    """The time that the codes of a pooled histogram span, without stray hits; None if they cannot tell.

    Pulses that are locked to the clock can stop anywhere, so there only the floor between them tells.
    """
    if code_counts.sum() < MIN_HITS:
        return None
    if locked_pulses(code_counts):
        return _floor_span_s(in_laps(code_counts))
    return reach(code_counts) * LAP_S / TAPS


def _floor_span_s(laps: NDArray[np.int64]) -> float | None:
    def densities(span: float, n: int) -> list[float]:
        return [float(each.mean()) for each in np.array_split(laps[: max(int(span), FEWEST_LAPS)], n)]

    span = reach(laps)
    for _ in range(8):
        # With the pulses cut down to the floor, the span grows until the floor ends.
        span = reach(np.minimum(laps, max(1, np.quantile(densities(span, 24), 0.25))))
    # A floor is level and ends at an edge. The tail of a decay does neither, but a few hits can mimic one.
    lowest = sorted(densities(0.9 * span, 8))
    expected, enough = lowest[0] * 0.4 * span, 10 if lowest[2] < 3 * lowest[0] else 200
    beyond = laps[int(1.07 * span) + 1 : int(1.47 * span)].sum()
    return span * LAP_S if span >= FEWEST_LAPS and expected >= enough and beyond < 0.03 * expected else None


def clock_contradiction(
    code_counts: NDArray[np.integer], clock_period_s: float, shutter_s: float | None
) -> str | None:
    """How a pooled code histogram contradicts a clock period, if it does."""
    if code_counts.sum() < MIN_HITS:
        return None
    pulses = locked_pulses(code_counts)
    if span_s := code_span_s(code_counts):
        at_most_s = span_s + (5 * LAP_S if pulses else 0)  # a sparse floor ends vaguely
    else:
        # Without a floor, the period holds the pulses, and ends before the next of a regular train.
        span_s = reach(code_counts) * LAP_S / TAPS
        at_most_s = span_s + (pulses.period_s or np.inf if pulses else 0)
    # A shutter shorter than the period shows only a part of it.
    shortest_s = min(clock_period_s, shutter_s or np.inf, LONGEST_PERIOD_S)
    if (
        shortest_s * (1 - TOLERANCE) - LAP_S <= at_most_s
        and span_s <= clock_period_s * (1 + TOLERANCE) + LAP_S
    ):
        return None
    return (
        f"the codes reach about {span_s * 1e9:.3g} ns, as with a clock of {1e-6 / span_s:.2g} MHz, "
        f"not {clock_period_s * 1e9:.4g} ns ({1e-6 / clock_period_s:.3g} MHz)"
    )


def require_codes_fit_clock(
    code_counts: NDArray[np.integer], clock_period_s: float, whose: str, *, name: str, shutter_s: float | None
) -> None:
    """The codes of a stuck TDC say nothing of the clock. The measurement's own checks name that fault."""
    if not is_stuck(code_counts) and (cause := clock_contradiction(code_counts, clock_period_s, shutter_s)):
        raise KelpieError(
            f"{name} contradicts {whose}: {cause}. State the clock that was used; a calibration of "
            "model='taps' fits any clock. If the shutter is shorter than the period, state shutter_s."
        )
