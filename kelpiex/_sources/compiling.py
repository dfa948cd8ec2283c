"""How kernels are compiled, and the one private name of Numba's that they use.

Numba's cache notices changes to a kernel's own file alone, and freezes the constants and kernels
that it imports. So a kernel calls only those of its own file.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe import numbers

Array = np.ndarray[Any, Any]
trailing_zeros: Any = numbers.trailing_zeros


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no cache folder is writable
        return numba.njit(nogil=True)(function)
