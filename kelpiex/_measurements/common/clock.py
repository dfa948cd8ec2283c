"""What the range of the codes says about the reference clock."""

import numpy as np
from numpy.typing import NDArray

from kelpiex._errors import KelpieError
from kelpiex._raw.frame import MAX_CODE, NOMINAL_CODE_PS, TAPS

MIN_HITS = 200
# Rings differ by 1.2 % rms and stray hits reach 4 % further; real clocks differ by a factor.
TOLERANCE = 0.1
# Slower clocks overflow the coarse counter, so codes no longer give the phase.
LONGEST_PERIOD_S = MAX_CODE * NOMINAL_CODE_PS * 1e-12


def code_span_s(code_counts: NDArray[np.integer]) -> float | None:
    """The time that the codes of a pooled histogram reach, without stray hits; None with too few."""
    if code_counts.sum() < MIN_HITS:
        return None
    last = int(np.searchsorted(np.cumsum(code_counts), 0.98 * code_counts.sum()))
    return last / 0.98 * NOMINAL_CODE_PS * 1e-12


def clock_contradiction(
    code_counts: NDArray[np.integer], clock_period_s: float, shutter_s: float | None
) -> str | None:
    """How a pooled code histogram contradicts a clock period, if it does."""
    span_s = code_span_s(code_counts)
    if span_s is None:
        return None
    slack_s = TAPS * NOMINAL_CODE_PS * 1e-12
    # A shutter shorter than the period shows only a part of it.
    shortest_s = min(clock_period_s, shutter_s or np.inf, LONGEST_PERIOD_S)
    if shortest_s * (1 - TOLERANCE) - slack_s <= span_s <= clock_period_s * (1 + TOLERANCE) + slack_s:
        return None
    return (
        f"the codes reach about {span_s * 1e9:.3g} ns, as with a clock of {1e-6 / span_s:.2g} MHz, "
        f"not {clock_period_s * 1e9:.4g} ns ({1e-6 / clock_period_s:.3g} MHz)"
    )


def require_codes_fit_clock(
    code_counts: NDArray[np.integer], clock_period_s: float, whose: str, *, name: str, shutter_s: float | None
) -> None:
    if cause := clock_contradiction(code_counts, clock_period_s, shutter_s):
        raise KelpieError(
            f"{name} contradicts {whose}: {cause}. State the clock that was used; a calibration of "
            "model='taps' fits any clock. If the shutter is shorter than the period, state shutter_s."
        )
