"""How kernels are compiled, and the private names of Numba's that this takes.

Numba's cache notices changes to a kernel's own file alone, and freezes the constants and kernels
that it imports. So a kernel calls only those of its own file.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe import numbers

Array = np.ndarray[Any, Any]
trailing_zeros: Any = numbers.trailing_zeros


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        compiled = numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no cache folder is writable
        return numba.njit(nogil=True)(function)
    cache, save = compiled._cache, compiled._cache.save_overload

    def save_if_there_is_room(*overload: Any) -> None:
        try:
            save(*overload)
        except OSError:
            with suppress(OSError):
                cache.flush()  # its index may name a file that still holds older code

    cache.save_overload = save_if_there_is_room
    return compiled
