"""Writes the result of a job, tells what a file in its place is, and keeps that of other data."""

import glob
import json
import os
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import xarray as xr
import xxhash

from kelpiex._campaign.job import SIGNATURE, Job
from kelpiex._hdf5.publish import partial_file
from kelpiex._hdf5.reader import open_file, text_attrs
from kelpiex._hdf5.streams import HeapCheckingReader
from kelpiex._hdf5.writer import StoredForms, stored_forms, write_valid
from kelpiex._results.catalog import Scan
from kelpiex._results.layout import FORMATS, RESULTS
from kelpiex._results.results import in_todays_format, read_as_stored
from kelpiex._runs.identity import Identity, identity_at
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.interrupts import awaited, uninterrupted

Groups = Mapping[str, xr.Dataset]
# What is left of a result that has lost its signature: that of HDF5, or a label of our layout.
_TRACES = (b"\x89HDF\r\n\x1a\n", b"first frame used")
_HEAD_BYTES = 2**16
_NO_ACCIDENT = 30  # pixels that differ from their neighbour


class Result(NamedTuple):
    groups: Groups
    scan: Scan
    skipped: Sequence[str] = ()  # the analyses that cannot be done
    failed: Mapping[str, str] = {}  # those that raised, and what. They are tried again next time.


def write_partial(path: Path, job: Job, result: Result) -> Path:
    """Writes and validates the result under a name of its own, beside `path`."""
    groups = stored_forms(RESULTS, result.groups, path)
    attrs = {
        "fingerprint": job.fingerprint,
        "file_identities": " ".join(map(str, job.file_identities)),
        "checksum": _checksum(groups),
        "scan": json.dumps(result.scan),
        "skipped": json.dumps(result.skipped),
        "failed": json.dumps(result.failed),
    }
    with partial_file(path) as partial:
        write_valid(partial, path, RESULTS, groups, job.choices.compress, attrs)
    return partial


def require_ours(path: Path, signature: str, *, listed: bool = False) -> bool:
    """Whether a file is there. It may be damaged, but must bear the `signature` or hold nothing.

    `listed` says that the catalogue has a result of ours at this path.
    """
    if not os.path.lexists(path):
        return False
    try:
        if path.is_file() and _is_ours(path, signature, listed):
            return True
    except OSError as error:
        raise KelpieError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    raise KelpieError(
        f"{path} was not written by kelpiex reprocess, or is damaged past recognition, so it is left "
        "alone. Move it away, or choose another output folder."
    )


def _is_ours(path: Path, signature: str, listed: bool) -> bool:
    with uninterrupted(), awaited(), HeapCheckingReader(path) as stream:
        head = stream.read(_HEAD_BYTES)
        try:
            with h5py.File(stream, "r") as file:
                return any(
                    str(file.attrs.get(key)).startswith(signature) for key in ("fingerprint", "format")
                )
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError):
            if signature.encode() in head or (listed and any(trace in head for trace in _TRACES)):
                return True
        stream.seek(0)  # a power cut leaves files that are empty, or all zeros
        return not any(block.strip(b"\0") for block in iter(lambda: stream.read(_HEAD_BYTES), b""))


def examine(path: Path, job: Job, *, listed: bool) -> tuple[str, Result | None]:
    """Why the job must be done, or else the result that it already has."""
    if not require_ours(path, SIGNATURE, listed=listed):
        return "new", None
    try:
        with open_file(path, *FORMATS) as (file, _):
            attrs = text_attrs(file)
        if not job.has_fingerprint(attrs.get("fingerprint", "")):
            return "changed", None
        result = read_result(path)
    except KelpieError:
        return "damaged", None
    if result.failed:
        return f"{first_few(list(result.failed))} failed", None
    return ("up to date" if result.scan == job.scan else "new scan variables"), result


def read_result(path: Path) -> Result:
    attrs, groups = read_as_stored(path)
    try:
        if not _has_checksum(groups, attrs.get("checksum")):
            raise ValueError("its numbers do not match its checksum")
        said = {"scan": "{}", "skipped": "[]", "failed": "{}"}
        groups = in_todays_format(groups, attrs["version"], path)
        return Result(groups, *(json.loads(attrs.get(key, nothing)) for key, nothing in said.items()))
    except (ValueError, TypeError) as error:
        raise KelpieError(f"{path} was changed or damaged: {error}. Make it again.") from error


def checksum_problems(path: str) -> list[str]:
    """Of a valid file of ours. Only the results of `reprocess` have a checksum."""
    with open_file(path, *FORMATS) as (file, _):
        stated = file.attrs.get("checksum")
    if stated is None or _has_checksum(read_as_stored(path)[1], stated):
        return []
    return ["Its numbers do not match its checksum: it was changed or damaged. Run kelpiex reprocess again."]


def _has_checksum(groups: Groups, stated: object) -> bool:
    return stated == _checksum(stored_forms(RESULTS, groups, "its file"), str(stated).partition(":")[0])


def _checksum(groups: StoredForms, algorithm: str = "xxh3") -> str:
    """The validator reads only a part of each array, and not every number has a relation to break."""
    crc, xxh3 = 0, xxhash.xxh3_64()
    for _, result in map(groups.__getitem__, sorted(groups)):
        for name in sorted(map(str, result.variables)):
            if (found := result.variables[name]).dtype.kind in "biuf":
                numbers = np.ascontiguousarray(found.values, found.dtype.newbyteorder("=")).data
                if algorithm == "crc32":  # of format 1, and ten times slower
                    crc = zlib.crc32(numbers, crc)
                else:
                    xxh3.update(numbers)
    return f"crc32:{crc:08x}" if algorithm == "crc32" else f"xxh3:{xxh3.hexdigest()}"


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
