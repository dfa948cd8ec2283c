"""The bins of a histogram of time differences."""

import math

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._measurements.common.code_times import CodeTimes
from kelpiex._util.limits import seconds

DEFAULT_WINDOW_S = 100e-9
DEFAULT_CALIBRATED_BIN_S = 10e-12


def bins_about_zero(
    window_s: float | None, bin_s: float | None, period_ps: float, times: CodeTimes, delay_ps: float = 0.0
) -> tuple[float, int, list[str]]:
    """The width in ps, the number of bins on each side of zero, and notes.

    The default window holds every difference. Taking pixel delays off moves them by up to `delay_ps`.
    """
    notes = []
    if times.calibrated:
        width_ps = round(
            seconds("bin_s", DEFAULT_CALIBRATED_BIN_S if bin_s is None else bin_s, 1e-13, 1e-3) * 1e12, 9
        )
    else:
        codes = 1 if bin_s is None else seconds("bin_s", bin_s, 1e-13, 1e-3) * 1e12 / NOMINAL_CODE_PS
        # With an even or fractional number of codes, bins would hold unequal shares: a false ripple.
        odd = 2 * math.floor(codes / 2) + 1
        width_ps = odd * NOMINAL_CODE_PS
        if not math.isclose(codes, odd, rel_tol=0.01):
            notes.append(f"bin_s is {width_ps:g} ps: the nearest odd number of codes, {odd}.")
    if window_s is None:
        window_s = min((times.clock_period_s or DEFAULT_WINDOW_S) + delay_ps / 1e12, 1e-3)
    window_ps = seconds("window_s", window_s, 0, 1e-3) * 1e12
    if period_ps and window_ps >= period_ps / 2:
        return width_ps, math.floor(period_ps / 2 / width_ps + 0.5), notes
    return width_ps, math.floor(window_ps / width_ps + 1e-9), notes
