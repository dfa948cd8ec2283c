"""Copies a run's files with headers that state its settings, and without the replayed tail."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kelpiex._camera.blocks import tiles
from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._camera.header import RUN_ID_BYTES, SETUP_OFFSET, WRITTEN_LENGTH, Header, pack_header
from kelpiex._camera.names import on_disk
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._camera.replay import replay_taken_in
from kelpiex._camera.settings import Options
from kelpiex._hdf5.publish import publishing, remove_partials
from kelpiex._runs.entry import Entry
from kelpiex._runs.listing import Listing
from kelpiex._runs.run import Run, resolve
from kelpiex._runs.source import find_listings
from kelpiex._runs.unfinished import unfinished_until_done
from kelpiex._tools.check import frames_checksum
from kelpiex._util.errors import KelpieError, warn
from kelpiex._util.paths import absolute
from kelpiex._util.permissions import Access, access_of, mirror_folders
from kelpiex._util.progress import progress_bar

DAPKEL_WARNING = (
    "Do not give these copies to dapkel. It takes the header for frames, and so puts every pixel "
    "two rows off without a word. Keep the originals for it."
)


def require_separate(source: Path, out: Path) -> None:
    folder = (source if source.is_dir() else source.parent).resolve()
    if out.resolve() == folder or (source.is_dir() and out.resolve().is_relative_to(folder)):
        raise KelpieError(f"{out} is, or lies in, the raw data's folder. Copies are never made in place.")


def convert_all(
    src: Path, out: Path, options: Options, run_number: int | None, say: Callable[[str], None]
) -> list[tuple[Path, str, int, int]]:
    """Converts every run at `src`.

    Returns for each where it went, its status, and how many files were written and were already there.
    """
    listings = find_listings(str(src), options)
    root = absolute(src) if src.is_dir() else listings[0].folder
    rows = []
    with progress_bar("Converting", sum(len(listing.entries) for listing in listings), "file") as bar:
        for listing in listings:
            relative = Path(listing.folder).relative_to(root)
            written, status = [], "done"
            try:
                for is_new in convert_run(listing, options, root, out, run_number):
                    written.append(is_new)
                    bar.update()
            except KelpieError as error:
                say(f"Error: {error}")
                status = "failed"
            rows.append((out / relative / listing.stem, status, sum(written), len(written) - sum(written)))
    return rows


def convert_run(
    listing: Listing, options: Options, root: str, out: Path, run_number: int | None
) -> Iterator[bool]:
    """Yields for each file whether it was written; an identical copy is left as it is."""
    run = resolve(listing, options)
    for note in run.notes:
        warn(note.text)
    if not options.salvage and any(note.fails for note in listing.notes):
        raise KelpieError(
            f"{run.name}: a header would state as a fact what is in doubt. Settle it, or pass --salvage."
        )
    settings = run.settings._replace(run_number=run_number or run.settings.run_number)
    # A guess must not become a fact, nor cost frames: keep every slot, and the doubt with them.
    in_doubt = any(note.topic == "nframes" for note in run.notes)
    if in_doubt:
        warn(f"{run.name}: the copies keep every slot and state no nframes. Pass --nframes to settle it.")
        settings = settings._replace(nframes=None)

    entries = {entry.file.path: entry for entry in listing.entries}
    below = Path(listing.folder).relative_to(root)
    mirror_folders(root, out, below)
    folder = out / below
    targets = [folder / os.path.basename(file.path) for file in run.files]
    accesses = [access_of([on_disk(file.path)], folder) for file in run.files]
    remove_partials(folder, {target.name for target in targets})
    with unfinished_until_done(targets, accesses[0]):
        for file, target, access in zip(run.files, targets, accesses, strict=True):
            entry = entries[file.path]
            if in_doubt:
                file = file._replace(nframes=file.slots, replay_from=None)
            else:
                _require_no_replay(file)
            if file.offset and file.nframes == file.slots:
                _require_checksum(entry, file)
            header = Header(
                settings, run.program, entry.start_time, _run_id(entry, run), frames_checksum(file)
            )
            yield _copy(file, pack_header(header._replace(setup=entry.setup)), target, access)


def _require_no_replay(file: RawFile) -> None:
    with open_slots(file) as reader:
        if cause := replay_taken_in(reader, file.nframes):
            raise KelpieError(f"{file.path} {cause}. Pass the right --nframes.")


def _require_checksum(entry: Entry, file: RawFile) -> None:
    """Refuses a file that does not match its checksum. A new checksum would vouch for damaged frames."""
    if entry.header and entry.header.checksum and entry.header.checksum != frames_checksum(file):
        raise KelpieError(f"{file.path} does not match its checksum. Convert the original instead.")


def _run_id(entry: Entry, run: Run) -> str | None:
    if entry.run_id and len(entry.run_id.encode(errors="replace")) > RUN_ID_BYTES:
        warn(f"{run.name}: its run_id is longer than the header's {RUN_ID_BYTES} bytes, and is left out.")
        return None
    return entry.run_id


def _copy(file: RawFile, header: bytes, target: Path, access: Access) -> bool:
    if target.exists():
        if _is_copy(target, file, header):
            return False
        raise KelpieError(f"{target} exists and differs from the copy to be made. Choose another --out.")
    with publishing(target, overwrite=False) as partial:
        access.create(partial)
        with open(partial, "wb") as stream:
            stream.write(header)
            for _, words in tiles(file, 0, file.nframes):
                stream.write(words.data)
        if not _is_copy(partial, file, header):
            raise KelpieError(f"The copy of {file.path} reads back wrong, and is removed. Check the disk.")
    return True


def _is_copy(path: Path, file: RawFile, header: bytes) -> bool:
    status = path.stat()
    with open(path, "rb") as stream:
        found = stream.read(WRITTEN_LENGTH)
    without_setup = header[:SETUP_OFFSET].ljust(WRITTEN_LENGTH, b"\0")  # as version 0.1 wrote it
    if found not in (header, without_setup) or status.st_size != len(header) + file.nframes * FRAME_BYTES:
        return False
    copy = RawFile(str(path), status.st_size, status.st_mtime_ns, len(header), file.nframes)
    both = zip(tiles(file, 0, file.nframes), tiles(copy, 0, file.nframes), strict=True)
    return all(
        np.array_equal(ours.view(np.uint64), theirs.view(np.uint64)) for (_, ours), (_, theirs) in both
    )
