"""Finds and confirms a file's replayed tail, in which each slot repeats the slot one block earlier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import is_idle
from kelpiex._camera.reader import RawFile, SlotReader, open_slots
from kelpiex._util.errors import KelpieError

BLOCK = 8192
MAX_FILES_LOOKED_AT = 32
# Matching slots prove a replay once chance would explain them less than once in 2**16.
PROOF_BITS = 16
_SHORTEST_STEP, _LONGEST_STEP = 4, 256


class FrameRange(NamedTuple):
    """What the bytes say about `nframes`."""

    low: int
    high: int
    replayed: bool

    @property
    def nframes(self) -> int:
        return self.low if self.replayed else self.high


def infer_nframes(files: Sequence[RawFile]) -> FrameRange:
    """Looks at the last block of a few files, which have the same number of slots, above one block."""
    slots = files[0].slots
    first = max(BLOCK, slots - BLOCK)
    low, high = first, slots
    bits = np.zeros(slots - first)
    for file in files[:MAX_FILES_LOOKED_AT]:
        with open_slots(file) as reader:
            low = _matches_from(reader, low, high)
            bits[low - first : high - first] += _evidence(reader, low, high, _LONGEST_STEP)
        high = low + _slots_to_proof(bits[low - first :])
        if low == high:
            break
    return FrameRange(low, high, replayed=high < slots)


def contradiction(reader: SlotReader, replay_from: int) -> str | None:
    """Returns how the tail contradicts the file's `nframes`. It reads a few slots unless the data is dark."""
    return frames_left_out(reader, replay_from) or replay_taken_in(reader, reader.file.nframes)


def frames_left_out(reader: SlotReader, nframes: int) -> str | None:
    """Returns how the file shows that it holds more frames than `nframes`, if it does."""
    slots = reader.file.slots
    if slots > BLOCK > nframes:
        return f"has {slots:,} slots, more than one block, but nframes is {nframes:,}"
    if BLOCK <= nframes < slots and not _tail_matches(reader, nframes):
        return f"holds {_matches_from(reader, nframes, slots):,} frames, more than {nframes:,}"
    return None


def replay_taken_in(reader: SlotReader, nframes: int) -> str | None:
    """Returns how the file shows that `nframes` reaches into its replay, if it does."""
    if not BLOCK < nframes <= reader.file.slots:
        return None
    start = _matches_from(reader, max(BLOCK, nframes - BLOCK), nframes)
    if _evidence(reader, start, nframes, _LONGEST_STEP).sum() >= PROOF_BITS:
        return f"holds {start:,} frames, fewer than {nframes:,}; its later slots replay earlier ones"
    return None


@contextmanager
def open_frames(file: RawFile) -> Iterator[SlotReader]:
    """Opens a file for its frames, after confirming an `nframes` that was tried on other files only."""
    with open_slots(file) as reader:
        if file.replay_from is not None and (cause := contradiction(reader, file.replay_from)):
            raise KelpieError(
                f"{file.path} {cause}. That nframes fits another file of the run, so these are different "
                "acquisitions under one name. Open each as a list of files, or pass the smallest nframes."
            )
        yield reader


def _steps(length: int, step: int = _SHORTEST_STEP) -> Iterator[tuple[int, int]]:
    """Yields ranges that grow longer, since the first already settles bright data."""
    start = 0
    while start < length:
        yield start, min(start + step, length)
        start, step = start + step, min(4 * step, _LONGEST_STEP)


def _differs(reader: SlotReader, start: int, stop: int) -> NDArray[np.bool_]:
    later, earlier = reader.read(start, stop), reader.read(start - BLOCK, stop - BLOCK)
    return np.asarray((later.view(np.uint64) != earlier.view(np.uint64)).any(axis=1))


def _matches_from(reader: SlotReader, start: int, stop: int) -> int:
    """Returns one more than the last slot in the range that differs from the slot a block earlier."""
    for near, far in _steps(stop - start):
        differing = np.flatnonzero(_differs(reader, stop - far, stop - near))
        if len(differing):
            return stop - far + int(differing[-1]) + 1
    return start


def _tail_matches(reader: SlotReader, start: int) -> bool:
    stop = min(reader.file.slots, start + BLOCK)
    enough = _slots_to_proof(_evidence(reader, start, stop, _SHORTEST_STEP)) + 1
    return _matches_from(reader, start, min(start + enough, stop)) == start


def _slots_to_proof(bits: NDArray[np.float64]) -> int:
    return int(np.searchsorted(np.cumsum(bits), PROOF_BITS))


def _evidence(reader: SlotReader, start: int, stop: int, step: int) -> NDArray[np.float64]:
    """Returns, for each slot, how many bits of evidence its match gives for a replay.

    It stops once they are enough.

    A feature is a word that differs from that word in both neighbouring slots. The rarer features
    are in a word, the less likely one is to match by chance. Featureless slots prove nothing.
    """
    bits = np.zeros(stop - start)
    for near, far in _steps(stop - start, step):
        # A short range still takes a whole step of slots to tell how rare a feature is.
        first, length = start + near - BLOCK, max(far - near, step)
        around = reader.read(max(first - 1, 0), first + length + 1)
        if first == 0:
            around = np.concatenate([around[1:2], around], dtype=around.dtype)
        before, middle, after = (around.view(np.uint32)[shift : shift + length] for shift in range(3))
        feature = (middle != before) & (middle != after) & ~is_idle(around[1:-1])[:, None]
        rarity = np.maximum(1, np.log2(length / np.maximum(1, feature.sum(axis=0))))
        bits[near:far] = (feature * rarity).sum(axis=1)[: far - near]
        if bits.sum() >= PROOF_BITS:
            break
    return bits
