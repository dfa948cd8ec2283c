"""Compiles and caches kernels, and holds the private names of Numba's that they use.

Numba's cache notices changes to a kernel's own file alone, and freezes the constants and kernels
that it imports. So a kernel calls only those of its own file.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import serialize
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic
from xxhash import xxh3_64_intdigest

Array = np.ndarray[Any, Any]
trailing_zeros: Any = numbers.trailing_zeros
LANES = 32
_VECTOR = ir.VectorType(ir.IntType(32), LANES)
_WORD, _WORDS, _PLACE = numba.uint32, numba.uint32[::1], numba.int64


def kernel(function: Callable[..., Any], *, nogil: bool = True) -> Callable[..., Any]:
    """Compiles a function on its first call, and keeps the machine code on disk where it can."""
    try:
        compiled: Any = numba.njit(nogil=nogil, cache=True)(function)
    except RuntimeError:  # no cache folder is writable
        return numba.njit(nogil=nogil)(function)
    compiled._cache._cache_file = _CheckedCacheFile(compiled._cache._cache_file)
    return compiled


def brief_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """For work of a few microseconds. It keeps the GIL, which would take far longer to get back."""
    return kernel(function, nogil=False)


class _CheckedCacheFile:
    """Stores a kernel's machine code with a checksum. What cannot be read back whole is compiled afresh.

    Numba itself raises on a cache file that is cut short, and runs the code of one that is garbled.
    """

    def __init__(self, file: Any) -> None:
        self._file = file

    def load(self, key: Any) -> Any:
        try:
            if (stored := self._file.load(key)) is None:
                return None
            checksum, pickled = stored
            if checksum == xxh3_64_intdigest(pickled):
                stored_key, code = pickle.loads(pickled)
                if stored_key == key:  # a garbled index can name the file of another signature
                    return code
        except Exception:  # a damaged pickle can raise anything
            pass
        self.flush()
        return None

    def save(self, key: Any, code: Any) -> None:
        pickled = serialize.dumps((key, code))
        try:
            self._file.save(key, (xxh3_64_intdigest(pickled), pickled))
        except Exception:  # the disk is full, or a damaged index cannot be replaced
            self.flush()  # the index may name a file that still holds older code

    def flush(self) -> None:
        with suppress(OSError):
            self._file.flush()


def _spread(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.Constant(_VECTOR, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(one, one, ir.Constant(_VECTOR, None))


def _vector_at(context: Any, builder: Any, values: Any, first: Any) -> Any:
    start = builder.gep(context.make_array(_WORDS)(context, builder, values).data, [first])
    return builder.bitcast(start, _VECTOR.as_pointer())


@intrinsic
def _put_within(
    context: Any, out: Any, at: Any, words: Any, keys: Any, first: Any, low: Any, span: Any, added: Any
) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        out, at, words, keys, first = arguments[:5]
        low, span, added = (_spread(builder, each) for each in arguments[5:])
        words, keys = (builder.load(_vector_at(context, builder, a, first), align=4) for a in (words, keys))
        inside = builder.icmp_unsigned("<=", builder.sub(keys, low), span)
        chosen = builder.select(inside, builder.add(words, added), ir.Constant(_VECTOR, None))
        builder.store(chosen, _vector_at(context, builder, out, at), align=4)

    return numba.none(_WORDS, _PLACE, _WORDS, _WORDS, _PLACE, _WORD, _WORD, _WORD), code


@intrinsic
def _halves_equal(context: Any, values: Any, first: Any, mask: Any, wanted: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask, wanted = (_spread(builder, each) for each in arguments[2:])
        masked = builder.and_(builder.load(_vector_at(context, builder, *arguments[:2]), align=4), mask)
        halves = (builder.bitcast(each, ir.VectorType(ir.IntType(16), 64)) for each in (masked, wanted))
        return builder.bitcast(builder.icmp_unsigned("==", *halves), ir.IntType(64))

    return numba.uint64(_WORDS, _PLACE, _WORD, _WORD), code


@intrinsic
def _count_halves(context: Any, values: Any, first: Any, mask: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        halves, mask = ir.VectorType(ir.IntType(16), 2 * LANES), _spread(builder, arguments[2])
        start, zeros = _vector_at(context, builder, *arguments[:2]), ir.Constant(halves, None)
        total = zeros
        for group in range(16):
            masked = builder.and_(builder.load(builder.gep(start, [ir.IntType(32)(group)]), align=4), mask)
            is_clear = builder.icmp_unsigned("==", builder.bitcast(masked, halves), zeros)
            total = builder.sub(total, builder.sext(is_clear, halves))
        function = ir.FunctionType(ir.IntType(16), [halves])
        add_up = builder.module.declare_intrinsic("llvm.vector.reduce.add.v64i16", (), function)
        n_clear = builder.zext(builder.call(add_up, [total]), ir.IntType(64))
        return builder.sub(ir.IntType(64)(32 * LANES), n_clear)

    return numba.int64(_WORDS, _PLACE, _WORD), code


@intrinsic
def _prefetch(context: Any, values: Any, place: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.gep(array.data, arguments[1:])
        given = [address, *map(ir.IntType(32), (0, 3, 1))]  # to be read, into the nearest cache, as data
        function = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [address.type], function), given)

    return numba.none(values, numba.uint64), code


@intrinsic
def _count_bits(context: Any, bits: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


# Of a loop, the compiler does not make the few instructions that these take.
# For each k below LANES, `put_within(out, at, words, keys, first, low, span, added)` sets `out[at + k]`: to
# `words[first + k] + added` if `keys[first + k] - low`, modulo 2**32, is at most `span`, and else to 0.
put_within: Any = _put_within
# `halves_equal(values, first, mask, wanted)` has a bit for each half of LANES values, in the order of memory.
halves_equal: Any = _halves_equal
# `count_halves(values, first, mask)` counts the halves of 16 * LANES values that have a bit of the mask.
count_halves: Any = _count_halves
count_bits: Any = _count_bits
# `prefetch(values, place)` starts to bring a byte into the cache, and does not wait for it.
prefetch: Any = _prefetch
