"""Shows an archive as the folder that it was made from, so that it gives the same runs and notes."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from xxhash import xxh3_64

from kelpiex._archive.index import Index, index_of
from kelpiex._archive.layout import MAX_BLOCK_BYTES
from kelpiex._archive.reader import ArchivedFile, open_blocks
from kelpiex._camera.folder import Folder
from kelpiex._camera.names import ARCHIVE_ENDING, NO_INDEX, parse_name
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._camera.settings import Note, Options, Settings
from kelpiex._runs.entry import Entry
from kelpiex._runs.listing import Listing, runs_in
from kelpiex._util.errors import KelpieError, first_few


class _ArchivedFolder(Folder):
    """Files of other runs are only described in an archive, but may be held by one beside it."""

    def __init__(self, index: Index, siblings: Sequence[Index]) -> None:
        super().__init__(os.path.dirname(index.path), list(index.members))
        self._index, self._siblings = index, siblings

    def path_of(self, filename: str) -> str:
        return f"{self._index.path}{os.sep}{filename}"

    def file(self, filename: str) -> RawFile:
        member = self._index.members[filename]
        stamp = member.size, member.mtime_ns
        for index in [self._index] if member.held else self._siblings:
            if (its := index.members.get(filename)) and its.held and (its.size, its.mtime_ns) == stamp:
                return ArchivedFile(f"{index.path}{os.sep}{filename}", *stamp)
        return RawFile(self.path_of(filename), *stamp)

    def head(self, filename: str) -> tuple[RawFile, bytes]:
        member = self._index.members[filename]
        return self.file(filename), self._index.heads[member.number].tobytes()[: member.size]

    def content(self, filename: str) -> bytes:
        file = self.file(filename)
        with open_slots(file) as reader:
            return reader.fill(np.empty(file.size, np.uint8), 0).tobytes()

    def is_alias(self, filename: str, among: Collection[str]) -> bool:
        return False


def runs_in_archives(
    paths: Sequence[str], options: Options, only: Collection[str] | None = None
) -> list[Listing]:
    """Of the archives of one folder, or of `only` these files in them. A damaged one is a run that fails."""
    indexes, listings = [], []
    for path in paths:
        try:
            indexes.append(index_of(path))
        except KelpieError as error:
            listings.append(_failing(path, error))
    for index in indexes:
        if missing := [name for name in only or () if name not in index.members]:
            raise KelpieError(
                f"{index.path} does not hold {first_few(missing)}. `kelpiex ls` lists its runs."
            )
        try:
            completed = replace(options.before(index.given), growing=False)
            listings += _held_runs(index, runs_in(_ArchivedFolder(index, indexes), completed, only))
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
            listing.notes.append(Note("numbering", f"{text} The run is opened without them."))
            listing.entries, listing.whole_folder = held, False
        listing.given = index.given
        yield listing


def _name(file: RawFile) -> str:
    return file.path.rpartition(os.sep)[2]


def checksum_of(file: RawFile) -> int:
    """Of the whole file. An archive has it on record."""
    if isinstance(file, ArchivedFile):
        with open_blocks(file.stored_in) as blocks:
            return file.member_of(blocks.index).checksum
    digest, room = xxh3_64(), np.empty(MAX_BLOCK_BYTES, np.uint8)
    with open_slots(file) as reader:
        for position in range(0, file.size, len(room)):
            digest.update(reader.fill(room[: file.size - position], position).data)
    return digest.intdigest()


def counted_once(listings: list[Listing]) -> list[Listing]:
    """Of a run that is there in several forms, keeps the one with all the files; the raw one, if it has."""
    archived = [each for each in listings if isinstance(each.entries[0].file, ArchivedFile)]
    if not archived or len(listings) == 1:
        return listings
    files = {id(each): {(_name(e.file), e.file.size): e.file for e in each.entries} for each in listings}
    holders: dict[tuple[str, int], list[Listing]] = defaultdict(list)
    for listing in archived:
        for key in files[id(listing)]:
            holders[key].append(listing)

    judge, dropped = _Judge(), set[int]()
    for listing in listings:
        own = files[id(listing)]
        for other in {id(each): each for key in own for each in holders.get(key, ())}.values():
            its = files[id(other)]
            if other is listing or {id(listing), id(other)} & dropped:
                continue
            shared = [(file, its[key]) for key, file in own.items() if key in its and file.size]
            matches = [
                judge.same(*pair, listing.settings == other.settings) for pair in shared[:1] + shared[-1:]
            ]
            if any(matches) and all(matches) and (own.keys() >= its.keys() or own.keys() <= its.keys()):
                kept, left = (listing, other) if own.keys() >= its.keys() else (other, listing)
                kept.twins += [left, *left.twins]
                dropped.add(id(left))
            elif any(matches):
                _note_overlap(listing, other)
    return [listing for listing in listings if id(listing) not in dropped]


class _Judge:
    def __init__(self) -> None:
        self._checksum = cache(checksum_of)

    def same(self, file: RawFile, archived: RawFile, same_settings: bool) -> bool:
        """Equal bytes are not enough: other runs can have them, if they are dark or simulated."""
        assert isinstance(archived, ArchivedFile)
        if file.mtime_ns != archived.mtime_ns and not same_settings:
            return False
        try:
            if self._checksum(file) != self._checksum(archived):
                return False
            with open_blocks(archived.stored_in) as blocks:
                member = archived.member_of(blocks.index)
        except KelpieError:
            return False  # reading the run will say why
        return file.mtime_ns == archived.mtime_ns or member.n_hits > 0 or not member.all_listed


def _note_overlap(*listings: Listing) -> None:
    first, second = sorted(listing.entries[0].file.path for listing in listings)
    text = f"The runs that start at {first} and {second} share some files, which count in both. Keep one."
    for listing in listings:
        if (note := Note("numbering", text)) not in listing.notes:
            listing.notes.append(note)
