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
_WORDS = numba.uint32[::1]
_FLAGS_OF_WORDS = numba.uint64(_WORDS, numba.int64, numba.uint32, numba.uint32)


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


def _spread(builder: Any, value: Any, length: int) -> Any:
    vector = ir.VectorType(ir.IntType(32), length)
    one = builder.insert_element(ir.Constant(vector, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(one, one, ir.Constant(vector, None))


def _loaded(context: Any, builder: Any, values: Any, first: Any, length: int) -> Any:
    start = builder.gep(context.make_array(_WORDS)(context, builder, values).data, [first])
    return builder.load(builder.bitcast(start, ir.VectorType(ir.IntType(32), length).as_pointer()), align=4)


@intrinsic
def _within(context: Any, values: Any, first: Any, low: Any, span: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low, span = (_spread(builder, each, 64) for each in arguments[2:])
        above = builder.sub(_loaded(context, builder, arguments[0], arguments[1], 64), low)
        return builder.bitcast(builder.icmp_unsigned("<=", above, span), ir.IntType(64))

    return _FLAGS_OF_WORDS, code


@intrinsic
def _halves_equal(context: Any, values: Any, first: Any, mask: Any, wanted: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask, wanted = (_spread(builder, each, 32) for each in arguments[2:])
        masked = builder.and_(_loaded(context, builder, arguments[0], arguments[1], 32), mask)
        halves = (builder.bitcast(each, ir.VectorType(ir.IntType(16), 64)) for each in (masked, wanted))
        return builder.bitcast(builder.icmp_unsigned("==", *halves), ir.IntType(64))

    return _FLAGS_OF_WORDS, code


@intrinsic
def _count_bits(context: Any, bits: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


# Of a loop, the compiler does not make the few instructions that these take.
# Bit k of `within(values, first, low, span)` says whether `values[first + k] - low`, modulo 2**32, is at
# most `span`. It reads 64 values.
within: Any = _within
# `halves_equal(values, first, mask, wanted)` has a bit for each half of 32 values, in the order of memory.
halves_equal: Any = _halves_equal
count_bits: Any = _count_bits
