"""How unlikely an excess of counts is, when the background is counted too and many places were tried."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from kelpiex._util.errors import KelpieError

_TINY = 1e-300


def require_significance(value: object) -> float:
    if isinstance(value, int | float | np.number) and not isinstance(value, bool) and 0 < float(value) < 1e3:
        return float(value)
    raise KelpieError(f"min_significance is {value!r}. Give a number of sigmas above 0, such as 3.")


def log_chance(on: Any, off: Any, ratio: Any) -> NDArray[np.float64]:
    """The log of the chance of `on` counts or more, where `ratio * off` are expected.

    Given their sum, two Poisson counts are binomial, so this is exact at any count.
    """
    share = ratio / (1 + ratio)
    tail = np.where(on > 0, special.betainc(np.maximum(on, 1), off + 1, share), 1)
    log_p = np.asarray(np.log(np.maximum(tail, _TINY)))
    if (lost := ~(tail > _TINY)).any():  # where the tail underflows, its first term is nearly all of it
        on, off, share = (each[lost] for each in np.broadcast_arrays(on, off, share))
        log_p[lost] = (
            special.xlogy(on, share)
            + special.xlog1py(off, -share)
            - special.betaln(on + 1, off + 1)
            - np.log(on + off + 1)
        )
    return log_p


def sigmas(log_p: Any, trials: float) -> NDArray[np.float64]:
    """The one-sided significance of the best of `trials` (Bonferroni), and 0 when it is ordinary."""
    return np.asarray(abs(special.ndtri_exp(np.minimum(log_p + np.log(max(trials, 1)), np.log(0.5)))))
