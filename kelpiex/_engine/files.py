"""Finds which frames of which files a Dataset holds, without decoding any."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kelpiex._camera.reader import RawFile
from kelpiex._dataset.arrays import LEAST_OWN_ID, SETTINGS_MASK, RunIndex
from kelpiex._dataset.selection import Numbers, Piece
from kelpiex._parallel.client import active_client
from kelpiex._runs.identity import Identity, identity_of
from kelpiex._runs.run import Run
from kelpiex._tiles.arrays import Arrays, ArraySource, BlockSpan
from kelpiex._tiles.files import FileSource, Span, sibling_of
from kelpiex._tiles.tile import as_array
from kelpiex._util.errors import KelpieError

_END = np.iinfo(np.int64).min


@dataclass(frozen=True, eq=False)
class FileTable:
    """The files of a Dataset, with one entry for each, in order of appearance."""

    ids: NDArray[np.int64]
    frames: NDArray[np.int64]
    first: NDArray[np.int64]
    last: NDArray[np.int64]
    origins: Sequence[tuple[Run, str] | None]  # its run and path, where those are known

    @cached_property
    def runs(self) -> list[Run]:
        return list(dict.fromkeys(origin[0] for origin in self.origins if origin))

    @property
    def n_of_lost_origin(self) -> int:
        return sum(
            not origin and id >= LEAST_OWN_ID for origin, id in zip(self.origins, self.ids, strict=True)
        )

    @property
    def settings_digests(self) -> set[int]:
        return set((self.ids[self.ids >= LEAST_OWN_ID] & SETTINGS_MASK).tolist())

    @property
    def holds_a_file_twice(self) -> bool:
        """Whether one file has two ids, which then differ only in their hash of the settings."""
        files = self.ids[self.ids >= LEAST_OWN_ID] & ~SETTINGS_MASK
        return len(np.unique(files)) < len(files)

    @cached_property
    def coords(self) -> dict[str, Any]:
        return {
            "file": np.arange(len(self.ids)),
            "file_path": [origin[1] if origin else "" for origin in self.origins],
            "file_frames": self.frames,
            "file_first_frame": self.first,
            "file_last_frame": self.last,
        }


def _twice(name: str, path: str) -> KelpieError:
    return KelpieError(
        f"{name} holds a frame{f' of {path}' if path else ''} twice, which would count twice. "
        "Select or concat each frame once."
    )


def of_selection(pieces: Sequence[Piece], name: str) -> tuple[FileSource, FileTable]:
    found: dict[int, tuple[Run, RawFile]] = {}
    chosen: dict[int, list[Numbers]] = defaultdict(list)
    for index, frames in pieces:
        for number, its_frames in _by_file(index, frames):
            file_id, file = int(index.file_ids[number]), index.run.files[number]
            # One file may have been opened twice, with different nframes.
            if file_id not in found or file.nframes > found[file_id][1].nframes:
                found[file_id] = index.run, file
            chosen[file_id].append(its_frames)
    spans = [
        Span(file, number, _sorted_once(chosen[file_id], name, file.path), sibling_of(file, run.files))
        for number, (file_id, (run, file)) in enumerate(found.items())
    ]
    if len({index.run for index, _ in pieces}) > 1:
        _refuse_copies(spans, name)
    origins = [(run, file.path) for run, file in found.values()]
    counts, first, last = np.array([(len(f), f[0], f[-1]) for _, _, f, _ in spans], np.int64).reshape(-1, 3).T
    return FileSource(tuple(spans)), FileTable(np.array(list(found), np.int64), counts, first, last, origins)


def _refuse_copies(spans: Sequence[Span], name: str) -> None:
    """Refuses a selection that holds a file and its copy.

    A copy that kept its time, or an archive of the file, holds the same frames under another path.
    """
    names = [os.path.basename(span.file.path) for span in spans]
    uses, alike = Counter(names), defaultdict[Identity, list[Span]](list)
    for span in (span for span, filename in zip(spans, names, strict=True) if uses[filename] > 1):
        for other in alike[identity_of(span.file)]:
            if other.file.path != span.file.path and np.intersect1d(other.frames, span.frames).size:
                raise _twice(name, f"{other.file.path}, or of its copy {span.file.path},")
        alike[identity_of(span.file)].append(span)


def _by_file(index: RunIndex, frames: Numbers) -> Iterator[tuple[int, Numbers]]:
    """Yields each file's frames, with the files in order of appearance. A range comes out rising."""
    starts = index.starts
    if isinstance(frames, range) and len(frames):
        rising = frames if frames.step > 0 else frames[::-1]
        low, high = np.searchsorted(index.starts, [rising[0], rising[-1]], "right") - 1
        for file in range(low, high + 1)[:: 1 if frames.step > 0 else -1]:
            offset = rising.start - int(starts[file])
            first = offset if offset >= 0 else offset % rising.step
            if own := range(first, min(rising.stop, starts[file + 1]) - starts[file], rising.step):
                yield file, own
    elif len(frames):
        files = np.searchsorted(index.starts, frames, "right") - 1
        positions = pd.Series(files).groupby(files).indices
        for file in pd.unique(files):
            yield file, as_array(frames)[positions[file]] - starts[file]


def _sorted_once(parts: list[Numbers], name: str, path: str) -> Numbers:
    if len(parts) == 1 and isinstance(parts[0], range):
        return parts[0]
    frames = np.sort(np.concatenate([as_array(part) for part in parts]))
    if (np.diff(frames) == 0).any():
        raise _twice(name, path)
    return range(frames[0], frames[-1] + 1) if frames[-1] - frames[0] < len(frames) else frames


def of_blocks(arrays: Arrays, indexes: Sequence[RunIndex], name: str) -> tuple[ArraySource, FileTable]:
    labels = arrays[1:3]
    each = da.blockwise(
        _spans, "fc", labels[0], "f", labels[1], "f", new_axes={"c": 5}, meta=np.empty((0, 0), np.int64)
    )
    # Labels are cheap to make here; only persisted ones live on a cluster.
    scheduler = None if active_client() else "synchronous"
    rows = each.compute(scheduler=scheduler)
    spans = pd.DataFrame(rows, columns=["id", "frames", "first", "last", "repeats"])
    spans["block"] = (spans["id"] == _END).cumsum()
    spans = spans[spans["id"] != _END].assign(number=lambda table: table.groupby("id", sort=False).ngroup())
    ordered = spans.sort_values(["id", "first"])
    interleaved = ((ordered["id"].diff() == 0) & (ordered["first"] <= ordered["last"].shift())).any()
    if spans["repeats"].any() or (interleaved and _repeats(*da.compute(*labels, scheduler=scheduler))):
        raise _twice(name, "")

    files = spans.groupby("id", sort=False).agg({"frames": "sum", "first": "min", "last": "max"})
    known = {
        file_id: (index.run, file.path)
        for index in indexes
        for file_id, file in zip(index.file_ids.tolist(), index.run.files, strict=True)
    }
    frames, first, last = (files[column].to_numpy(np.int64) for column in files.columns)
    table = FileTable(
        files.index.to_numpy(np.int64), frames, first, last, [known.get(each) for each in files.index]
    )
    by_block = tuple(
        BlockSpan(*row) for row in spans[["block", "id", "number", "first", "last"]].values.tolist()
    )
    return ArraySource(name, arrays, by_block, bool(interleaved)), table


def _spans(file_id: NDArray[np.int64], frame_in_file: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns a row for each file of one block, and one that marks the block's end."""
    rows = []
    for each in pd.unique(file_id):
        frames = frame_in_file[file_id == each]
        repeats = not (np.diff(frames) > 0).all() and len(np.unique(frames)) < len(frames)
        rows.append((each, len(frames), frames.min(), frames.max(), repeats))
    return np.array([*rows, (_END, 0, 0, 0, 0)], np.int64)


def _repeats(file_id: NDArray[np.int64], frame_in_file: NDArray[np.int64]) -> bool:
    return bool(pd.DataFrame({"id": file_id, "frame": frame_in_file}).duplicated().any())
