"""Shows an archive as the folder that it was made from, so that it gives the same runs and notes."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
from xxhash import xxh3_64

from kelpiex._archive.index import Index, index_of
from kelpiex._archive.layout import MAX_BLOCK_BYTES, OTHER_FILES
from kelpiex._archive.reader import ArchivedFile, archived_file, content_of, open_blocks
from kelpiex._camera.folder import Folder
from kelpiex._camera.metadata import FILENAMES, Metadata
from kelpiex._camera.names import ARCHIVE_ENDING, NO_INDEX, fold_case, parse_name
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._camera.settings import Note, Options, Settings
from kelpiex._runs.entry import Entry
from kelpiex._runs.identity import is_same_time
from kelpiex._runs.listing import Listing, runs_in
from kelpiex._util.errors import KelpieError, first_few


class _ArchivedFolder(Folder):
    """Shows an archive's files through the methods of `Folder`.

    Files of other runs are only described in an archive, but may be held by one beside it.
    """

    def __init__(self, index: Index, filenames: list[str], holders: Mapping[str, Sequence[Index]]) -> None:
        super().__init__(os.path.dirname(index.path), filenames)
        self._index, self._holders = index, holders

    def path_of(self, filename: str) -> str:
        return f"{self._index.path}{os.sep}{filename}"

    def file(self, filename: str) -> RawFile:
        member = self._index.members[filename]
        for index in [self._index] if member.held else self._holders.get(filename, ()):
            its = index.members[filename]
            if its.size == member.size and is_same_time(its.mtime_ns, member.mtime_ns):
                return archived_file(index, filename)
        return RawFile(self.path_of(filename), member.size, member.mtime_ns)

    def head(self, filename: str) -> tuple[RawFile, bytes]:
        member = self._index.members[filename]
        return self.file(filename), self._index.heads[member.number].tobytes()[: member.size]

    def content(self, filename: str) -> bytes:
        return content_of(self.file(filename))

    def is_alias(self, filename: str, among: Collection[str]) -> bool:
        return False


class _Siblings:
    """The archives of one folder. What they share is worked out once, so that listing them is linear."""

    def __init__(self, indexes: Sequence[Index]) -> None:
        self._holders: dict[str, list[Index]] = defaultdict(list)
        self._stem_of = cache(lambda filename: fold_case(parse_name(filename).stem))
        self._filenames: dict[object, set[str]] = defaultdict(set)  # by the version of metadata.json
        self._metadata: dict[object, tuple[Metadata, str]] = {}  # with the archive that it was read from
        for index in indexes:
            self._filenames[_version_of_metadata(index)].update(index.members)
            for name in index.held:
                self._holders[name].append(index)

    def runs_in(self, index: Index, options: Options, only: Collection[str] | None) -> list[Listing]:
        stems = set(map(self._stem_of, index.held))
        own = [name for name in index.members if self._stem_of(name) in stems]
        folder = _ArchivedFolder(index, own, self._holders)
        lost = list(filter(None, (archived_file(index, name).damage() for name in _metadata_in(index))))
        metadata = Metadata(Folder(folder.path, [])) if lost else self._metadata_of(index)
        listings = list(_held_runs(index, runs_in(folder, options, only, metadata)))
        for listing in listings:
            listing.notes += [
                Note("metadata", f"{cause} None of its settings are used.", cause) for cause in lost
            ]
            if index.damage:
                text = f"{index.damage} The second copy of its tables is used."
                listing.notes.append(Note("header", text, index.damage))
        return listings

    def _metadata_of(self, index: Index) -> Metadata:
        if (version := _version_of_metadata(index)) not in self._metadata:
            folder = _ArchivedFolder(index, list(self._filenames[version]), self._holders)
            self._metadata[version] = Metadata(folder), index.path
        shared, read_from = self._metadata[version]
        own = copy(shared)
        own.notes = [note._replace(text=note.text.replace(read_from, index.path)) for note in shared.notes]
        return own


def _metadata_in(index: Index) -> list[str]:
    return [name for name in index.held if name.lower() in FILENAMES]


def _version_of_metadata(index: Index) -> object:
    return tuple((name, index.held[name].checksum, index.held[name].mtime_ns) for name in _metadata_in(index))


def runs_in_archives(
    paths: Sequence[str], options: Options, only: Collection[str] | None = None
) -> list[Listing]:
    """Returns the runs in a folder's archives, or in `only` these files.

    An unreadable archive is a failing run.
    """
    indexes, listings = [], []
    for path in (path for path in paths if os.path.basename(path) != OTHER_FILES):
        try:
            indexes.append(index_of(path))
        except KelpieError as error:
            listings.append(_failing(path, error))
    siblings = _Siblings(indexes)
    for index in indexes:
        if missing := [name for name in only or () if name not in index.members]:
            raise KelpieError(
                f"{index.path} does not hold {first_few(missing)}. `kelpiex ls` lists its runs."
            )
        try:
            listings += siblings.runs_in(index, replace(options.before(index.given), growing=False), only)
        except KelpieError as error:
            listings.append(_failing(index.path, error))
    return listings


def _failing(path: str, error: KelpieError) -> Listing:
    folder, filename = os.path.split(path)
    name = parse_name(filename[: -len(ARCHIVE_ENDING)])._replace(number=NO_INDEX, stray=False)
    entry = Entry(RawFile(path, 0, 0), name, None, None, str(error))
    return Listing(folder, name.prefix, name.program, Settings(), [entry])


def _held_runs(index: Index, listings: list[Listing]) -> Iterator[Listing]:
    for listing in listings:
        held = [entry for entry in listing.entries if isinstance(entry.file, ArchivedFile)]
        if not any(entry.file.path.startswith(index.path + os.sep) for entry in held):
            continue
        if len(held) < len(listing.entries):
            absent = [
                _name(entry.file) for entry in listing.entries if not isinstance(entry.file, ArchivedFile)
            ]
            text = f"{index.path} does not hold {first_few(absent, 3)}, which lay beside its files."
            listing.notes.append(Note("numbering", f"{text} The run is opened without them.", fails=True))
            listing.entries, listing.whole_folder = held, False
        listing.given = index.given
        yield listing


def _name(file: RawFile) -> str:
    return file.path.rpartition(os.sep)[2]


def checksum_of(file: RawFile, size: int | None = None) -> int:
    """Returns the checksum of a file, or of its first `size` bytes. An archive has the former on record."""
    if isinstance(file, ArchivedFile) and size is None:
        with open_blocks(file.stored_in) as blocks:
            return file.member_of(blocks.index).checksum
    digest, room = xxh3_64(), np.empty(MAX_BLOCK_BYTES, np.uint8)
    size = file.size if size is None else size
    with open_slots(file) as reader:
        for position in range(0, size, len(room)):
            digest.update(reader.fill(room[: size - position], position).data)
    return digest.intdigest()


def counted_once(listings: list[Listing]) -> list[Listing]:
    """Keeps one form of a run that is there both raw and archived.

    That is the one with all the files, and of equal ones the raw one.
    """
    archived = [each for each in listings if isinstance(each.entries[0].file, ArchivedFile)]
    if not archived or len(listings) == 1:
        return listings
    files = {id(each): {(_name(e.file), e.file.size): e.file for e in each.entries} for each in listings}
    holders: dict[tuple[str, int], list[Listing]] = defaultdict(list)
    for listing in archived:
        for key in files[id(listing)]:
            holders[key].append(listing)

    checksum, dropped = cache(checksum_of), set[int]()
    for listing in listings:
        own = files[id(listing)]
        for other in {id(each): each for key in own for each in holders.get(key, ())}.values():
            its = files[id(other)]
            if other is listing or {id(listing), id(other)} & dropped:
                continue
            shared = [(file, its[key]) for key, file in own.items() if key in its and file.size]
            matches = [
                _is_same(*pair, listing.settings == other.settings, checksum)
                for pair in shared[:1] + shared[-1:]
            ]
            if any(matches) and all(matches) and (own.keys() >= its.keys() or own.keys() <= its.keys()):
                kept, left = sorted((listing, other), key=_preference)
                kept.twins += [left, *left.twins]
                dropped.add(id(left))
            elif any(matches):
                _note_overlap(listing, other)
    return [listing for listing in listings if id(listing) not in dropped]


def _preference(listing: Listing) -> tuple[int, int]:
    """Sorts the forms of a run. The form with more files goes first, and then the one with less damage."""
    return -len(listing.entries), sum(bool(note.damage) for note in listing.notes)


def _is_same(
    file: RawFile, archived: RawFile, same_settings: bool, checksum: Callable[[RawFile], int]
) -> bool:
    """Tests whether an archived file is this file.

    Equal bytes are not enough: other runs can have them, if they are dark or simulated.
    """
    assert isinstance(archived, ArchivedFile)
    same_time = is_same_time(file.mtime_ns, archived.mtime_ns)
    if not (same_time or same_settings):
        return False
    try:
        if checksum(file) != checksum(archived):
            return False
        with open_blocks(archived.stored_in) as blocks:
            member = archived.member_of(blocks.index)
    except KelpieError:
        return False  # reading the run will say why
    return same_time or member.n_hits > 0 or not member.all_listed


def _note_overlap(*listings: Listing) -> None:
    first, second = sorted(listing.entries[0].file.path for listing in listings)
    text = f"The runs that start at {first} and {second} share some files, which count in both. Keep one."
    for listing in listings:
        if (note := Note("numbering", text, fails=True)) not in listing.notes:
            listing.notes.append(note)
