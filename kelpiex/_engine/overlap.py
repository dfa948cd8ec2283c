"""Refuses results that share frames, which pooling would count twice."""

import filecmp
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._engine.finished import names_of
from kelpiex._runs.identity import Identity, identity_at
from kelpiex._schema.provenance import Provenance
from kelpiex._util.errors import KelpieError

_NO_ACCIDENT = 30  # two runs with this many occupied cells are not equal by chance
_BLANK_PATTERNS = 4  # a file without hits has idle and empty frames, and perhaps a header and a tail


class _Stretch(NamedTuple):
    """The frames of one file that a result was made of."""

    result: int
    path: str
    first: int
    last: int
    run_ids: tuple[str, ...]
    start_time: np.datetime64

    @property
    def name(self) -> str:
        return re.split(r"[\\/]", self.path)[-1]  # the result may come from another system


def require_other_frames(results: Sequence[xr.Dataset]) -> list[str]:
    """Refuse results that share a frame, under any path. Returns notes on what could not be compared."""
    stretches = list(_stretches(results))
    notes = []
    if not all(each.path for each in stretches):
        notes.append("Some results name no files, so frames that they share would count twice.")
    stretches = [each for each in stretches if each.path]
    for one, other in _overlapping(stretches, [each.path for each in stretches]):
        raise _shared(one, other)

    uses = Counter(each.name for each in stretches)
    stretches = [each for each in stretches if uses[each.name] > 1]
    found = {each.path: identity_at(each.path) for each in stretches}
    present = [each for each in stretches if found[each.path]]
    for one, other in _overlapping(present, [hash(found[each.path]) for each in present]):
        if _is_copy(one.path, other.path, found):
            raise _shared(one, other)
    if len(present) < len(stretches):  # moved, archived or deleted, so only the records can tell
        unknown: list[str] = []
        for one, other in _overlapping(stretches, [(each.name, each.run_ids) for each in stretches]):
            if not (found[one.path] and found[other.path]):
                if one.run_ids and one.start_time == other.start_time:
                    raise _shared(one, other)
                unknown = unknown or [one.name]
        notes += [
            f"Several results are of a file called {name}, and not all of these files are there to be "
            "compared. If they are the same, its frames count twice."
            for name in unknown
        ]
    return notes


def _stretches(results: Sequence[xr.Dataset]) -> Iterator[_Stretch]:
    for number, result in enumerate(results):
        run: tuple[Any, Any] = Provenance.of(result).run_ids, result["start_time"].values[()]
        columns = ("file_path", "file_first_frame", "file_last_frame")
        for path, first, last in zip(*(result[name].values.tolist() for name in columns), strict=True):
            yield _Stretch(number, path, first, last, *run)


def _overlapping(stretches: list[_Stretch], keys: Sequence[Hashable]) -> Iterator[tuple[_Stretch, _Stretch]]:
    """The pairs from two results that have the same key and a frame number in common."""
    seen: dict[Hashable, list[_Stretch]] = defaultdict(list)
    for key, one in zip(keys, stretches, strict=True):
        for other in seen[key]:
            if other.result != one.result and one.first <= other.last and other.first <= one.last:
                yield other, one
        seen[key].append(one)


def _is_copy(path: str, other: str, identities: dict[str, Identity | None]) -> bool:
    """A copy may have lost its time. Then its bytes decide, unless it is blank, as two dark files can be."""
    if identities[path] == identities[other]:
        return True
    if not filecmp.cmp(path, other, shallow=False):
        return False
    patterns = set()
    with open(path, "rb") as stream:
        for frame in iter(partial(stream.read, FRAME_BYTES), b""):
            patterns.add(frame)
            if len(patterns) > _BLANK_PATTERNS:
                return True
    return False


def _shared(one: _Stretch, other: _Stretch) -> KelpieError:
    copy = "" if one.path == other.path else f", of which {other.path} is a copy"
    return KelpieError(
        f"Two results draw on frames {max(one.first, other.first)} to {min(one.last, other.last)} of "
        f"{one.path}{copy}, so some may count twice. Pool each stretch of a file once."
    )


def require_other_counts(results: Sequence[xr.Dataset], names: Sequence[str]) -> None:
    """Refuse computed results whose sums are equal in every cell, as those of a renamed file are."""
    seen: dict[bytes, xr.Dataset] = {}
    for result in results:
        sums = [np.ascontiguousarray(result[name].transpose(*results[0][name].dims)) for name in names]
        # Numbers of frames are one value in nearly all cells, and tell nothing.
        if max(_n_telling(counts) for counts in sums) < _NO_ACCIDENT:
            continue
        if (key := b"".join(hashlib.sha256(counts.data).digest() for counts in sums)) in seen:
            raise KelpieError(
                f"{names_of([seen[key], result])} have the very same counts, so one is a copy of the other "
                "and would count twice. Pool it once."
            )
        seen[key] = result


def _n_telling(counts: NDArray[np.int64]) -> int:
    """The cells that are occupied, or else those that differ from the next, whichever are fewer."""
    flat = counts.ravel()
    return int(min(np.count_nonzero(flat), np.count_nonzero(flat[1:] != flat[:-1])))
