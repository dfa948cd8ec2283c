"""Keeps the result of other data when a run takes its name, and finds a run's result under another."""

import glob
import os
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kelpiex._campaign.job import SIGNATURE
from kelpiex._hdf5.reader import open_file, text_attrs
from kelpiex._results.layout import RESULTS
from kelpiex._runs.identity import Identity, identity_at
from kelpiex._util.errors import KelpieError

_NO_ACCIDENT = 30  # pixels that differ from their neighbour


class RawFiles(NamedTuple):
    """The raw files that a result was made of."""

    paths: list[str]
    identities: list[Identity]

    def lost_from(self, folder: str) -> set[Identity]:
        """The identities of those that this folder does not hold as they were."""
        places = (os.path.join(folder, re.split(r"[\\/]", path)[-1]) for path in self.paths)
        return set(self.identities) - {identity_at(place) for place in places}


def raw_files_of(path: Path) -> RawFiles | None:
    """The raw files of the result at `path`, or None if that is no readable result of `reprocess`."""
    try:
        with open_file(path, RESULTS) as (file, _):
            attrs = text_attrs(file)
            if not attrs.get("fingerprint", "").startswith(SIGNATURE):
                return None
            paths = file["hitmap/file_path"].asstr()[:].tolist()
            if "file_identities" in attrs:
                return RawFiles(paths, list(map(Identity.parse, attrs["file_identities"].split())))
            created_s = datetime.fromisoformat(attrs["created"]).timestamp()
    except KelpieError:
        return None
    return RawFiles(
        paths, [_if_untouched(each, created_s) or Identity.of([each, created_s]) for each in paths]
    )


def _if_untouched(path: str, created_s: float) -> Identity | None:
    """Earlier releases stored no identities. A file is taken for the same if it is older than the result."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return identity_at(path) if max(status.st_mtime, status.st_ctime) < created_s + 1 else None


def is_of_other_data(
    path: Path, folder: str, files: Collection[Identity], counts: Mapping[str, Any] | None = None
) -> bool:
    """Whether the result at `path` is the only record of files that the run in `folder` lacks.

    `files` are those of that run, and `counts` the `hits` and `n_frames` of its hitmap.
    """
    held = raw_files_of(path)
    if held is None or set(held.identities) <= set(files):
        return False
    lost = held.lost_from(folder)
    # A rerun overwrites one file after the other. The mixtures on the way hold nothing more to keep.
    is_mixture = not set(held.identities).isdisjoint(files)
    for kept in path.parent.glob(f"{glob.escape(path.stem)}.earlier-*.h5") if is_mixture else ():
        lost -= set(its.identities if (its := raw_files_of(kept)) else ())
    return bool(lost) and not (counts and _has_same_counts(path, counts))


def _has_same_counts(path: Path, new: Mapping[str, Any]) -> bool:
    """Whether the result at `path` has the very same hits, as after a copy that lost the files' times."""
    try:
        with open_file(path, RESULTS) as (file, _):
            same = all(np.array_equal(file["hitmap"][name], new[name]) for name in ("hits", "n_frames"))
    except KelpieError:
        return False
    # Dark or saturated runs can be equal by chance.
    return same and int(np.count_nonzero(np.diff(new["hits"].ravel()))) >= _NO_ACCIDENT


def set_aside(path: Path) -> Path:
    """Renames a result after the time at which it was made (UTC)."""
    stem = f"{path.stem}.earlier-{datetime.fromtimestamp(path.stat().st_mtime, UTC):%Y%m%dT%H%M%S}"
    kept, count = path.with_name(f"{stem}.h5"), 1
    while os.path.lexists(kept):
        count += 1
        kept = path.with_name(f"{stem}-{count}.h5")
    move(path, kept)
    return kept


def move(path: Path, to: Path) -> None:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        path.rename(to)
    except OSError as error:
        raise KelpieError(
            f"Cannot rename {path} to {to.name}: {error.strerror}. Close it in other programs, and try again."
        ) from error
