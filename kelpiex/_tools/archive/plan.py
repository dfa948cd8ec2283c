"""Decides what each archive is called and what it holds, so that nothing in an earlier one is lost."""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import count
from pathlib import Path
from typing import Any

from kelpiex._archive.index import Index, index_of, stored_options
from kelpiex._archive.layout import OTHER_FILES, RECORDED
from kelpiex._archive.reader import ArchivedFile, archived_file, content_of
from kelpiex._camera.folder import Folder
from kelpiex._camera.metadata import FILENAMES
from kelpiex._camera.names import (
    ARCHIVE_ENDING,
    UNFINISHED,
    Name,
    fold_case,
    is_raw_name,
    is_scratch,
    parse_name,
)
from kelpiex._camera.reader import RawFile
from kelpiex._camera.settings import Options
from kelpiex._dataset.dataset import settings_of
from kelpiex._hdf5.publish import remove_partials
from kelpiex._runs.archived_folder import runs_in_archives
from kelpiex._runs.listing import Listing, list_folder
from kelpiex._runs.run import resolve
from kelpiex._tools.archive.other_files import LeftOut, other_files
from kelpiex._tools.archive.records import supersedes
from kelpiex._tools.archive.writer import Item
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.paths import absolute, shortened
from kelpiex._util.permissions import Access, access_of, mirror_folders


@dataclass(eq=False)
class Plan:
    target: Path
    source: str
    items: list[Item]
    settings: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(RECORDED))
    given: Options = field(default_factory=Options)
    notes: list[str] = field(default_factory=list)
    recorded: set[str] = field(default_factory=set)  # the files that metadata.json describes

    @property
    def access(self) -> Access:
        return reduce(Access.__and__, (item.access for item in self.held))

    @property
    def held(self) -> list[Item]:
        return [item for item in self.items if item.held]


@dataclass
class Plans:
    """All that one command will do."""

    plans: list[Plan] = field(default_factory=list)
    errors: list[KelpieError] = field(default_factory=list)  # of the archives that have no plan
    sizes: dict[Path, list[int]] = field(default_factory=dict)  # of the files for each archive
    left_out: list[LeftOut] = field(default_factory=list)
    known: set[str] = field(default_factory=set)  # the paths of all files that were below the source


def plan_all(source: Path, out: Path, listings: Sequence[Listing], options: Options) -> Plans:
    """Plans an archive for each run and for each folder's other files, and prepares their folders."""
    root, result = absolute(source) if source.is_dir() else listings[0].folder, Plans()

    def add(target: Path, files: Sequence[RawFile], make_plan: Callable[[], Plan]) -> None:
        result.sizes[target] = [file.size for file in files]
        try:
            mirror_folders(root, out, target.parent.relative_to(out))
            remove_partials(target.parent, [target.name])
            _require_readable(target)
            result.plans.append(make_plan())
        except KelpieError as error:
            result.errors.append(error)

    targets = _targets_of(listings, root, out)
    for listing, target in zip(listings, targets, strict=True):
        files = [entry.file for entry in listing.entries]
        add(target, files, partial(_plan_of_run, listing, options, target))
    if source.is_dir():
        in_runs = {item.file.path for plan in result.plans for item in plan.held}
        # A run that has no plan has failed, and so leaves its files and records to no other archive.
        planned = {plan.target for plan in result.plans}
        for listing, target in zip(listings, targets, strict=True):
            if target not in planned:
                in_runs |= {entry.file.path for entry in listing.entries}
                in_runs |= {os.path.join(listing.folder, name) for name in FILENAMES}
        all_runs = options.prefix is None and options.program is None
        held, result.left_out = other_files(root, out, in_runs, all_runs=all_runs)
        result.known = in_runs | {each.path for each in result.left_out}
        result.known |= {file.path for files in held.values() for file in files}
        for folder, files in held.items():
            target = out / os.path.relpath(folder, root) / OTHER_FILES
            add(target, files, partial(_plan_of_other_files, folder, files, target))
    return result


def _require_readable(target: Path) -> None:
    try:
        if os.path.lexists(target):
            index_of(str(target))
    except KelpieError as error:
        raise KelpieError(
            f"{error} What it holds is unknown, so it is kept. Move it away to archive the files again."
        ) from error


def _targets_of(listings: Sequence[Listing], root: str, out: Path) -> list[Path]:
    """Returns the path of each run's archive.

    Names stay distinct on a file system that ignores case, and stay the same when runs come or go.
    """
    targets, used = [], Counter[str]()
    for listing in listings:
        folder, stem = out / os.path.relpath(listing.folder, root), listing.stem or "run"
        numbered = f"{stem}_{max(listing.first_index, 0)}"
        if (
            used[fold_case(str(folder / stem))]
            or os.path.lexists(folder / f"{numbered}{ARCHIVE_ENDING}")
            or _is_for_other_files(folder / f"{stem}{ARCHIVE_ENDING}", listing)
        ):
            stem = numbered
        used[key := fold_case(str(folder / stem))] += 1
        stem += f"-{used[key]}" if used[key] > 1 else ""
        targets.append(folder / f"{stem}{ARCHIVE_ENDING}")
    return targets


def _is_for_other_files(target: Path, listing: Listing) -> bool:
    """Tests whether the archive of this name holds none of the run's files.

    It may have yesterday's files 1 to 100, which were deleted before today's went on from 101.
    """
    if fold_case(target.name) == OTHER_FILES:
        return True
    with suppress(KelpieError):  # there is no archive, or planning will say what is wrong with it
        held = index_of(str(target)).held
        return not any(os.path.basename(entry.file.path) in held for entry in listing.entries)
    return False


def _plan_of_other_files(folder: str, files: Sequence[RawFile], target: Path) -> Plan:
    on_disk = Folder(folder, [])
    items = [_item(on_disk, os.path.basename(file.path), target) for file in files]
    text = "is named like a copy or a scratch file, and so is held as a plain file and not as a run."
    return Plan(target, folder, items, notes=[f"{e.file.path} {text}" for e in items if is_raw_name(e.name)])


def _item(folder: Folder, name: str, target: Path) -> Item:
    try:
        file, head = folder.head(name)
    except OSError as error:
        raise KelpieError(
            f"Cannot read {folder.path_of(name)}: {error.strerror}. Check its permissions."
        ) from error
    return Item(name, file, head, access=access_of([file.path], target.parent))


def _plan_of_run(listing: Listing, options: Options, target: Path) -> Plan:
    """Plans the archive of one run.

    Damaged files are archived as they are, and so open with the same errors and notes.
    """
    if os.path.lexists(target):
        listing, options = _with_stored_options(listing, options, index_of(str(target)).given)
    frames, settings, notes = {}, dict.fromkeys(RECORDED), []
    if any(entry.file.slots and not entry.unreadable for entry in listing.entries):
        run = resolve(listing, replace(options, salvage=True))
        frames = {file.path: file for file in run.files}
        settings = {name: value for name, value in settings_of(run).items() if name in RECORDED}
        notes = [note.damage or note.text for note in run.notes if note.topic != "strays"]
        if not run.program:
            notes.append(
                f"{run.name}: its program is unknown, so it is listed as timestamps. Pass --program."
            )
    given = replace(options, program=None if listing.program else options.program)
    folder, items = Folder.on_disk(listing.folder), []
    for name, held in _names(listing, folder):
        try:
            item = _item(folder, name, target)
        except KelpieError:
            if held:
                raise
        else:
            items.append(item._replace(file=frames.get(item.file.path, item.file), held=held))
    source = os.path.join(listing.folder, listing.stem)
    return Plan(target, source, items, settings, given, notes, _recorded([listing]))


def _with_stored_options(listing: Listing, options: Options, stored: Options) -> tuple[Listing, Options]:
    """Adds the options that were stated for the run's existing archive, unless they are stated anew."""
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
    """Yields the files to hold, and those of other runs that bear on this run's settings or notes."""
    own = {name: parse_name(name) for name in (os.path.basename(e.file.path) for e in listing.entries)}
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
            elif not stray and (stem in own_stems or (stem not in seen and _is_unusual(names[filename]))):
                seen.add(stem)
                yield filename, False


def _is_unusual(name: Name) -> bool:
    """Tests whether a name lacks its prefix or program, or has spaces around the prefix.

    How metadata.json is read depends on whether the folder has files with such names.
    """
    return not (name.prefix and name.program) or name.prefix != name.prefix.strip()


def keeping_all_of(index: Index, plan: Plan, checksums: Mapping[str, int]) -> Plan:
    """Returns the plan with the files that only the existing archive has.

    It raises if they are the run's own.

    `checksums` are those of the present files, each over as many bytes as its namesake in the archive has.
    A file that has only grown, such as a log or a copy that was cut short, thus loses nothing.
    """
    present = {item.name: item for item in plan.held}
    differing = [name for name, member in index.held.items() if checksums.get(name) != member.checksum]
    if lost := [name for name in differing if _is_part_of_run(name, index, plan)]:
        remedy = "Choose another --out for the present data."
        if all(name.lower() in FILENAMES for name in lost):
            remedy = "Put the run's record back with `kelpiex restore`, or choose another --out."
        raise KelpieError(
            f"{plan.target} holds {first_few(lost, 3)}, since changed or removed in the raw data. "
            f"It may be the only copy, and is kept. {remedy}"
        )
    kept, notes, access = [], [], access_of([index.path], plan.target.parent)
    taken = {item.name for item in plan.items} | index.members.keys()
    for name in differing:
        member, old, new_name = index.members[name], archived_file(index, name), name
        if name in present:
            if name.lower() in FILENAMES and supersedes(content_of(present[name].file), content_of(old)):
                continue
            taken.add(new_name := dated_name(name, member.mtime_ns, taken))
            notes.append(f"{present[name].file.path} has changed. Its earlier form is kept as {new_name}.")
        elif name.endswith(UNFINISHED) and not member.size:
            continue
        head = index.heads[member.number].tobytes()
        kept.append(Item(new_name, old, head, access=access & index.access_of(name)))
    return replace(plan, items=plan.items + kept, notes=plan.notes + notes)


def _is_part_of_run(name: str, index: Index, plan: Plan) -> bool:
    if plan.target.name == OTHER_FILES:
        return False
    if name.lower() not in FILENAMES:
        return is_raw_name(name) and not parse_name(name).stray
    # metadata.json grows with each acquisition. It may be replaced, if it still describes these files.
    is_there = any(item.name == name for item in plan.items)
    return not (is_there and _recorded(runs_in_archives([index.path], Options())) <= plan.recorded)


def dated_name(name: str, mtime_ns: int, taken: Collection[str] = ()) -> str:
    """Returns a name for an earlier version of a file. That of a raw file must not make it a run."""
    stem, ending = os.path.splitext(name)
    date = time.strftime("%Y-%m-%d %H%M%S", time.gmtime(max(mtime_ns, 0) // 10**9))
    ending += ".old" * is_raw_name(name)
    names = (f"{shortened(stem, 180)} ({date}{f', {n}' * (n > 1)}){ending}" for n in count(1))
    return next(each for each in names if each not in taken)


def holds_exactly(index: Index, plan: Plan, checksums: Mapping[str, int]) -> bool:
    """Returns whether the archive is of this version, and has the plan's files, frames and options."""
    before = {name: (each.size, each.n_frames) for name, each in index.held.items()}
    return (
        index.has_recovery
        and before == {item.name: (item.file.size, item.file.nframes) for item in plan.held}
        and all(
            isinstance(item.file, ArchivedFile) or checksums[item.name] == index.members[item.name].checksum
            for item in plan.held
        )
        and stored_options(index.given) == stored_options(plan.given)
    )
