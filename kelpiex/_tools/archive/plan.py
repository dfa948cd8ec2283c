"""What goes into the archive of each run, what it is called, and whether it is there already."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kelpiex._archive.index import index_of, stored_options
from kelpiex._camera.folder import Folder
from kelpiex._camera.metadata import FILENAMES
from kelpiex._camera.names import (
    ARCHIVE_ENDING,
    UNFINISHED,
    fold_case,
    is_raw_name,
    is_scratch,
    parse_name,
)
from kelpiex._camera.settings import Options
from kelpiex._dataset.dataset import settings_of
from kelpiex._runs.archived_folder import checksum_of, runs_in_archives
from kelpiex._runs.listing import Listing, list_folder
from kelpiex._runs.run import resolve
from kelpiex._schema.shared import SETTINGS
from kelpiex._tools.archive.writer import Item
from kelpiex._util.errors import KelpieError, first_few


@dataclass(eq=False)
class Plan:
    target: Path
    source: str
    items: list[Item]
    settings: dict[str, Any]
    given: Options
    notes: list[str]
    recorded: set[str]  # the files that metadata.json describes

    @property
    def held(self) -> list[Item]:
        return [item for item in self.items if item.held]


def targets_of(listings: Sequence[Listing], root: str, out: Path) -> list[Path]:
    """Names stay distinct on a file system that ignores case, and stay the same when runs come or go."""
    targets, used = [], Counter[str]()
    for listing in listings:
        folder, stem = out / os.path.relpath(listing.folder, root), listing.stem or "run"
        numbered = f"{stem}_{max(listing.first_index, 0)}"
        if used[fold_case(str(folder / stem))] or os.path.lexists(folder / f"{numbered}{ARCHIVE_ENDING}"):
            stem = numbered
        used[key := fold_case(str(folder / stem))] += 1
        stem += f"-{used[key]}" if used[key] > 1 else ""
        targets.append(folder / f"{stem}{ARCHIVE_ENDING}")
    return targets


def plan(listing: Listing, options: Options, target: Path) -> Plan:
    """Damaged files are archived as they are, and so open with the same errors and notes."""
    if os.path.lexists(target):
        listing, options = _with_stored_options(listing, options, index_of(str(target)).given)
    frames, settings, notes = {}, dict.fromkeys(SETTINGS), []
    if any(entry.file.slots and not entry.unreadable for entry in listing.entries):
        run = resolve(listing, replace(options, salvage=True))
        frames, settings = {file.path: file for file in run.files}, settings_of(run)
        notes = [note.damage or note.text for note in run.notes if note.topic != "strays"]
        if not run.program:
            notes.append(
                f"{run.name}: its program is unknown, so it is listed as timestamps. Pass --program."
            )
    given = replace(options, program=None if listing.program else options.program)
    folder, items = Folder.on_disk(listing.folder), []
    for name, held in _names(listing, folder):
        try:
            file, head = folder.head(name)
        except OSError as error:
            if not held:
                continue
            raise KelpieError(
                f"Cannot read {folder.path_of(name)}: {error.strerror}. Check its permissions."
            ) from error
        items.append(Item(name, frames.get(file.path, file), head, held))
    source = os.path.join(listing.folder, listing.stem)
    return Plan(target, source, items, settings, given, notes, _recorded([listing]))


def _with_stored_options(listing: Listing, options: Options, stored: Options) -> tuple[Listing, Options]:
    """What was stated for an archive holds for the next one of its run, unless it is stated anew."""
    completed = options.before(stored)
    if completed == options:
        return listing, options
    names = [os.path.basename(entry.file.path) for entry in listing.entries]
    again = list_folder(listing.folder, completed, None if listing.whole_folder else names)
    first = listing.entries[0].file.path
    return next((e for e in again if first in (its.file.path for its in e.entries)), listing), completed


def _recorded(listings: list[Listing]) -> set[str]:
    return {os.path.basename(e.file.path) for listing in listings for e in listing.entries if e.record}


def _names(listing: Listing, folder: Folder) -> Iterator[tuple[str, bool]]:
    """The files to hold, and those of other runs that bear on this run's settings or notes."""
    own = {os.path.basename(entry.file.path): entry.name for entry in listing.entries}
    yield from ((filename, True) for filename in own)
    others = sorted(set(folder.filenames) - own.keys())
    names = {each: parse_name(each) for each in others if is_raw_name(each) and not is_scratch(each)}
    own_stems = {fold_case(name.stem) for name in own.values()}
    stems = {fold_case(name.stem) for name in names.values() if not name.stray} | own_stems
    seen = set()
    for filename in others:
        if filename.lower() in FILENAMES or (
            filename.endswith(UNFINISHED) and filename[: -len(UNFINISHED)] in own
        ):
            yield filename, True
        elif filename in names and not folder.is_alias(filename, folder.filenames):
            stem, stray = fold_case(names[filename].stem), names[filename].stray
            if stray and (stem in own_stems or stem not in stems):
                yield filename, True
            elif not stray and (stem in own_stems or stem not in seen):
                seen.add(stem)
                yield filename, False


def is_up_to_date(plan: Plan) -> bool:
    """Raises where the archive that is there holds something that a new one would not."""
    if not os.path.lexists(plan.target):
        return False
    index = index_of(str(plan.target))
    before = {name: member for name, member in index.members.items() if member.held}
    now = {item.name: item.file for item in plan.held}
    same = {
        name
        for name, member in before.items()
        if name in now
        and now[name].size == member.size
        and (now[name].mtime_ns == member.mtime_ns or checksum_of(now[name]) == member.checksum)
    }
    lost = [name for name in before if name not in same]
    # metadata.json grows with each acquisition. It may be replaced, if it still describes these files.
    if lost and _recorded(runs_in_archives([index.path], Options())) <= plan.recorded:
        lost = [name for name in lost if not (name in now and name.lower() in FILENAMES)]
    if lost:
        raise KelpieError(
            f"{plan.target} holds {first_few(lost, 3)}, since changed or removed in the raw data. "
            "It may be the only copy, and is kept. Move it away, or choose another --out."
        )
    same_frames = all(name in same and before[name].n_frames == file.nframes for name, file in now.items())
    return same_frames and stored_options(index.given) == stored_options(plan.given)
