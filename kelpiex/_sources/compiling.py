"""How kernels are compiled, and the private names of Numba's that they use.

Numba's cache notices changes to a kernel's own file alone, and freezes the constants and kernels
that it imports. So a kernel calls only those of its own file.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic

Array = np.ndarray[Any, Any]
trailing_zeros: Any = numbers.trailing_zeros


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        compiled: Any = numba.njit(nogil=True, cache=True)(function)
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


@intrinsic
def _within(context: Any, values: Any, first: Any, low: Any, span: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), 64)

        def spread(value: Any) -> Any:
            one = builder.insert_element(ir.Constant(vector, None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(one, one, ir.Constant(vector, None))

        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        loaded = builder.load(
            builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer()), align=4
        )
        flags = builder.icmp_unsigned("<=", builder.sub(loaded, spread(arguments[2])), spread(arguments[3]))
        return builder.bitcast(flags, ir.IntType(64))

    return numba.uint64(numba.uint32[::1], numba.int64, numba.uint32, numba.uint32), code


@intrinsic
def _count_bits(context: Any, bits: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


# Bit k of `within(values, first, low, span)` says whether `values[first + k] - low`, modulo 2**32, is at
# most `span`. It reads 64 values. Of a loop, the compiler does not make these few instructions.
within: Any = _within
count_bits: Any = _count_bits
