"""Defines the bit layout of a frame, and decodes and encodes it with NumPy."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

SIDE = 32
PIXELS = SIDE * SIDE
WORDS = PIXELS // 2
FRAME_BYTES = 4 * WORDS
WIRE_WORD = np.dtype(">u4")

PIXEL_BITS = 14
PIXEL_MASK = (1 << PIXEL_BITS) - 1
WORD_MASK = (1 << 2 * PIXEL_BITS) - 1
COUNT_SHIFT = 5
COARSE_SHIFT = 4
FINE_MASK = (1 << COARSE_SHIFT) - 1
TAPS = 8
LATE_FINE = 4  # below this, the coarse counter has already stepped
SATURATED = PIXEL_MASK >> COUNT_SHIFT
MAX_CODE = 8180
NOMINAL_CODE_PS = 74.9
IDLE_WORDS = (0x00000000, 0x00038007)

Field = Literal["time_series", "photon_counts", "coarse", "fine"]

# Pixels 2i and 2i + 1, row-major, are in word WIRE_INDEX[i]: a row's two lines interleave.
WIRE_INDEX = np.arange(WORDS).reshape(SIDE, 2, 8).transpose(0, 2, 1).ravel()


def decode(words: NDArray[np.uint32], field: Field, out: NDArray[np.int16]) -> None:
    """Decodes wire words (frame, 512) into the contiguous `out` (frame, row, col)."""
    native = words.astype("<u4").take(WIRE_INDEX, axis=1, mode="wrap")
    # Each word becomes two int16 in place, so everything after works on half the bytes.
    pairs = out.reshape(len(words), PIXELS).view("<u4")
    np.right_shift(native, PIXEL_BITS, out=pairs)
    pairs &= PIXEL_MASK
    native <<= 16
    pairs |= native
    out &= PIXEL_MASK

    if field == "photon_counts":
        out >>= COUNT_SHIFT
    elif field == "coarse":
        out >>= COARSE_SHIFT
    elif field == "fine":
        out &= FINE_MASK
    else:
        fine = np.bitwise_and(out, FINE_MASK, out=native.view("<i2").reshape(out.shape))
        out >>= COARSE_SHIFT
        out -= fine < LATE_FINE
        out *= TAPS
        out -= fine


def is_idle(words: NDArray[np.uint32]) -> NDArray[np.bool_]:
    first = words[:, 0] & WORD_MASK
    idle = (first == IDLE_WORDS[0]) | (first == IDLE_WORDS[1])
    # Comparing bytes needs no swap, and the unused bits are masked in wire order.
    used = np.array(WORD_MASK, WIRE_WORD).view(np.uint32)
    unswapped = words.view(np.uint32)
    all_equal = (np.bitwise_or.reduce(unswapped, axis=1) ^ np.bitwise_and.reduce(unswapped, axis=1)) & used
    return idle & (all_equal == 0)


def pixels_from_counts(counts: NDArray[np.integer]) -> NDArray[np.uint16]:
    return np.minimum(counts, SATURATED).astype(np.uint16) << COUNT_SHIFT


def pixels_from_codes(codes: NDArray[np.integer]) -> NDArray[np.uint16]:
    """Returns the 14-bit values of hits; a code of 0 or less gives an empty pixel. The counter wraps."""
    fine = -codes % TAPS
    coarse = (codes + fine) // TAPS + (fine < LATE_FINE)
    return np.where(codes > 0, (coarse << COARSE_SHIFT | fine) & PIXEL_MASK, 0).astype(np.uint16)


def encode(pixels: NDArray[np.uint16]) -> NDArray[np.uint32]:
    """Packs 14-bit values (frame, row, col) into wire words (frame, 512)."""
    pairs = pixels.reshape(len(pixels), WORDS, 2)
    words = pairs[..., 0].astype(np.uint32) << PIXEL_BITS | pairs[..., 1]
    return words.take(np.argsort(WIRE_INDEX), axis=1).astype(WIRE_WORD)
