"""The sums of a run on disk: a zip archive of arrays, which has checksums and holds no pickles."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kelpiex._engine.tally import Tally, Totals
from kelpiex._hdf5.publish import publishing
from kelpiex._util.interrupts import stop_if_asked

_INDEX = "index.json"


class Entry(NamedTuple):
    """One sum over some of a run's files."""

    files: frozenset[int]  # their numbers in the run
    totals: Totals
    own: bool  # a user's, which may depend on those numbers in any way


def write_totals(path: Path, made_by: str, parts: list[str], entries: dict[str, Entry]) -> None:
    sums = {}
    with (
        publishing(path, overwrite=True) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for number, (key, entry) in enumerate(entries.items()):
            tallies: dict[str, list[Any]] = {}
            for name, tally in entry.totals.items():
                stop_if_asked()
                is_dense, values = tally.flat()
                tallies[name] = [list(tally.sizes.items()), is_dense, f"{number}-{len(tallies)}.npy"]
                with archive.open(tallies[name][-1], "w", force_zip64=True) as stream:
                    np.save(stream, values, allow_pickle=False)
            sums[key] = {"files": sorted(entry.files), "own": entry.own, "tallies": tallies}
        archive.writestr(_INDEX, json.dumps({"made_by": made_by, "parts": parts, "sums": sums}))


def read_totals(path: Path, made_by: str) -> tuple[list[str], dict[str, Entry]]:
    """Nothing, if the file is missing, damaged or of other code. The frames are then read again."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["made_by"] != made_by:
                return [], {}
            entries = {}
            for key, stored in index["sums"].items():
                totals = {}
                for name, (sizes, is_dense, member) in stored["tallies"].items():
                    values = np.load(io.BytesIO(archive.read(member)), allow_pickle=False)
                    totals[name] = Tally.of_flat(dict(sizes), is_dense, values)
                entries[key] = Entry(frozenset(stored["files"]), totals, stored["own"])
            return index["parts"], entries
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        return [], {}
