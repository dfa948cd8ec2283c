"""Runs every check on raw data, archives and results, also those that need a look at each file."""

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import h5py

from kelpiex._archive.layout import ARCHIVE, OTHER_FILES
from kelpiex._archive.reader import ArchivedFile
from kelpiex._camera.blocks import tiles
from kelpiex._camera.names import is_archive_name
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._camera.replay import contradiction
from kelpiex._camera.settings import Note, Options
from kelpiex._campaign.result_file import checksum_problems
from kelpiex._dataset.masks import mask_pixels
from kelpiex._dataset.open_run import chunked_dataset
from kelpiex._engine.analyse import analyse
from kelpiex._hdf5.reader import open_file
from kelpiex._hdf5.validator import problems_of
from kelpiex._measurements.quality.checks import DATA_CHECKS, Finding
from kelpiex._measurements.quality.quality import file_findings
from kelpiex._results.layout import FORMATS
from kelpiex._runs.listing import Listing
from kelpiex._runs.run import Run, resolve
from kelpiex._runs.source import find_listings
from kelpiex._tools.archive.verify import problems_in
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.paths import absolute, folders_under


def check_path(path: str, options: Options, masks: Sequence[str]) -> Iterator[tuple[str, dict[str, Finding]]]:
    """Yields the name and the findings of each run and archive at `path`, or of the one results file."""
    is_hdf5 = os.path.isfile(path) and (path.lower().endswith((".h5", ".hdf5")) or h5py.is_hdf5(path))
    if is_hdf5 and (not is_archive_name(path) or os.path.basename(path) == OTHER_FILES):
        yield path, check_stored(path)
        return
    for listing in find_listings(path, options):
        yield f"{listing.folder}: {listing}", check_run(listing, options, masks)
    yield from check_other_files(path)


def check_run(listing: Listing, options: Options, masks: Sequence[str] = ()) -> dict[str, Finding]:
    """Goes on past damage, so that one problem hides no other."""
    return _run_findings(listing, options, masks) | _archive_findings(listing)


def _archive_findings(listing: Listing) -> dict[str, Finding]:
    """Tests the run's archives, even where its raw files are used in their place, since those may be deleted
    next.
    """
    files = (entry.file for each in (listing, *listing.twins) for entry in each.entries)
    paths = list(dict.fromkeys(file.stored_in for file in files if isinstance(file, ArchivedFile)))
    if problems := [problem for path in paths for problem in problems_in(path)]:
        return {"archive": ("fail", first_few(problems, 5, "\n"))}
    return {"archive": ("pass", f"Every file in {first_few(paths)} matches its checksum.")} if paths else {}


def _run_findings(listing: Listing, options: Options, masks: Sequence[str]) -> dict[str, Finding]:
    try:
        run = resolve(listing, replace(options, salvage=True))
        notes = [note for note in run.notes if note.topic != "tail"]
        # A missing file leaves a result's numbers right, but this command also verifies copies.
        notes = [note._replace(fails=True) if note.topic == "numbering" else note for note in notes]
        causes = {file.path: _tail(file, inferred=listing.settings.nframes is None) for file in run.files}
        notes += [Note("tail", f"{path} {cause}.") for path, cause in causes.items() if cause]
        # The tails are judged above, so reading need not stop at one.
        run = replace(run, files=tuple(file._replace(replay_from=None) for file in run.files))
        return file_findings(notes) | {"checksum": _checksums(listing, run)} | _data_findings(run, masks)
    except KelpieError as error:
        return {"readable": ("fail", str(error))}


def check_other_files(path: str) -> Iterator[tuple[str, dict[str, Finding]]]:
    """Checks the archives in a folder and below it that hold notes and masks, and so are no runs."""
    for folder, filenames in folders_under(absolute(path)) if os.path.isdir(path) else ():
        if OTHER_FILES in filenames:
            yield (archive := os.path.join(folder, OTHER_FILES)), check_stored(archive)


def check_stored(path: str) -> dict[str, Finding]:
    try:
        problems = problems_of(path, *FORMATS) or (problems_in if _is_archive(path) else checksum_problems)(
            path
        )
    except KelpieError as error:
        problems = [str(error)]
    return {"layout": ("fail", "\n".join(problems)) if problems else ("pass", "The file is valid.")}


def _is_archive(path: str) -> bool:
    """Tells an archive by its content. One that was renamed can still be checked and restored."""
    with open_file(path, *FORMATS) as (_, format):
        return format is ARCHIVE


def frames_checksum(file: RawFile) -> int:
    checksum = 0
    for _, words in tiles(file, 0, file.nframes):
        checksum = zlib.crc32(words.data, checksum)
    return checksum


def _tail(file: RawFile, *, inferred: bool) -> str | None:
    # Only an inferred nframes has a range, whose end is `replay_from`.
    with open_slots(file) as reader:
        return contradiction(reader, (inferred and file.replay_from) or file.nframes)


def _checksums(listing: Listing, run: Run) -> Finding:
    stated = {entry.file.path: entry.header.checksum for entry in listing.entries if entry.header}
    files = [file._replace(nframes=file.slots) for file in run.files if stated.get(file.path)]
    if not files:
        return "skip", "No file has a checksum."
    if changed := [file.path for file in files if frames_checksum(file) != stated[file.path]]:
        return "fail", "\n".join(f"{path} does not match its checksum. Copy it again." for path in changed)
    return "pass", f"{len(files)} files match their checksums."


def _data_findings(run: Run, masks: Sequence[str]) -> dict[str, Finding]:
    if run.program is None:
        unknown = (
            "The names do not say which program wrote the files, so no frames are checked. Pass --program."
        )
        return dict.fromkeys(DATA_CHECKS, ("skip", "The program is unknown.")) | {
            "program": ("warn", unknown)
        }
    ds = reduce(mask_pixels, masks, chunked_dataset(run))
    quality = analyse(ds, ["quality"]).compute()["quality"].to_dataset()
    found = zip(quality["check"].values, quality["verdict"].values, quality["message"].values, strict=True)
    return {check: (verdict, message) for check, verdict, message in found if check in DATA_CHECKS}
