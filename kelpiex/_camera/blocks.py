"""Reads a stretch of frames in tiles that stay in the processor's cache."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.reader import RawFile, word_buffer
from kelpiex._camera.replay import open_frames

# 2 MB: smaller tiles fit a nearer cache, but lose more than that to threads handing over the GIL.
TILE = 1024


def tiles(
    file: RawFile, start: int, stop: int, *, lookahead: int = 0, buffer: NDArray[np.uint32] | None = None
) -> Iterator[tuple[int, NDArray[np.uint32]]]:
    """Yields each tile's first frame and its words, in a buffer that the next tile reuses.

    The words go on for `lookahead` frames past the tile, as far as the file has frames. A
    `buffer` holds both, and so sets the tile's length.
    """
    if buffer is None:
        buffer = word_buffer(min(TILE, max(stop - start, 1)) + lookahead)
    tile = len(buffer) - lookahead
    with open_frames(file) as reader:
        for first in range(start, stop, tile):
            last = min(min(first + tile, stop) + lookahead, file.nframes)
            yield first, reader.read_into(buffer[: last - first], first)
