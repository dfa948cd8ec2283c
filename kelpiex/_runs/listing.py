"""Sorts the files of a folder into runs, without judging them."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from kelpiex._camera.folder import Folder
from kelpiex._camera.metadata import Metadata
from kelpiex._camera.names import (
    NO_INDEX,
    UNFINISHED,
    Name,
    fold_case,
    is_archive_name,
    is_raw_name,
    is_scratch,
)
from kelpiex._camera.reader import RawFile
from kelpiex._camera.settings import Note, Options, Settings, Setup, is_close
from kelpiex._runs.acquisitions import named, with_records, with_reruns_by_header
from kelpiex._runs.entry import Entry, inspect, opened, unopened
from kelpiex._util.errors import first_few
from kelpiex._util.paths import absolute, folders_under


@dataclass
class Listing:
    """The files of one folder with one prefix, program and set of settings, in numeric order."""

    folder: str
    prefix: str
    program: str | None
    settings: Settings
    entries: list[Entry]
    notes: list[Note] = field(default_factory=list)
    whole_folder: bool = True  # False where the user chose the files, and with them any gaps
    numbers_of_others: frozenset[int] = frozenset()  # same name, other settings
    given: Options = field(default_factory=Options)  # when it was archived
    twins: list["Listing"] = field(default_factory=list)  # the same run in another form, which does not count

    def program_under(self, options: Options) -> str | None:
        """Returns the program that the files are read as."""
        options = options.before(self.given)
        return options.read_as or self.program or options.program

    @property
    def entries_of_twins(self) -> list[Entry]:
        return [entry for twin in self.twins for entry in twin.entries]

    @property
    def stem(self) -> str:
        return Name(self.prefix, self.program, NO_INDEX).stem

    @property
    def first_index(self) -> int:
        return self.entries[0].name.number

    @property
    def is_left_over(self) -> bool:
        return self.entries[0].reruns_since > 0

    @property
    def setup(self) -> Setup:
        return self.entries[0].setup

    @property
    def firmware(self) -> str:
        """The name of a custom firmware."""
        record = self.entries[0].record
        if record:
            return record.firmware
        return f"{self.setup.firmware_id:08x}" if self.setup.firmware_id else ""

    def __str__(self) -> str:
        names = [os.path.basename(entry.file.path) for entry in self.entries]
        span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        settings = "".join(f", {name}={value:g}" for name, value in self.settings.given().items())
        settings += f", chip_config={self.setup.chip_config}" if self.setup.chip_changes else ""
        settings += f", firmware={self.firmware!r}" if self.firmware else ""
        span += ", left over" * self.is_left_over
        return f"prefix={self.prefix!r}, program={self.program!r}{settings} ({span})"


def list_tree(root: str, options: Options) -> list[Listing]:
    """Returns every run in `root` and below, each once. Their folders start with `absolute(root)`."""
    listings = []
    for folder, filenames in folders_under(absolute(root)):
        raw = any(is_raw_name(name) and not _is_passed_over(name, options) for name in filenames)
        if raw or any(map(is_archive_name, filenames)):
            listings += list_folder(folder, options)
    return _counted_once(listings)


def _is_passed_over(filename: str, options: Options) -> bool:
    return is_scratch(filename) and fold_case(str(options.prefix)).rstrip("_") != "live"


def list_folder(path: str, options: Options, only: Collection[str] | None = None) -> list[Listing]:
    """Returns the runs of a folder or an archive, or of `only` those file names in it."""
    if is_archive_name(path) and not os.path.isdir(path):
        return _runs_in_archives([path], options, only)
    folder = Folder.on_disk(path)
    chosen = folder.filenames if only is None else only
    archives = sorted(folder.path_of(name) for name in chosen if is_archive_name(name))
    if not archives:
        return runs_in(folder, options, only)
    raw = [name for name in chosen if not is_archive_name(name) and (only or is_raw_name(name))]
    wanted = any(only or not _is_passed_over(name, options) for name in raw)
    listings = runs_in(folder, options, only and raw) if wanted else []
    if not options.raw_only:
        listings += _runs_in_archives(archives, options)
    return sorted(_counted_once(listings), key=_by_name)


def _runs_in_archives(
    paths: list[str], options: Options, only: Collection[str] | None = None
) -> list[Listing]:
    # Archives build on this module, and need HDF5 and Numba, which a folder of raw files does not.
    from kelpiex._runs.archived_folder import runs_in_archives

    return runs_in_archives(paths, options, only)


def _counted_once(listings: list[Listing]) -> list[Listing]:
    if all(type(listing.entries[0].file) is RawFile for listing in listings):
        return listings
    from kelpiex._runs.archived_folder import counted_once

    return counted_once(listings)


def _by_name(listing: Listing) -> tuple[str, int]:
    return fold_case(listing.stem), listing.first_index


def runs_in(
    folder: Folder, options: Options, only: Collection[str] | None = None, metadata: Metadata | None = None
) -> list[Listing]:
    metadata, filenames = metadata or Metadata(folder), folder.filenames
    chosen = [name for name in filenames if is_raw_name(name)] if only is None else only
    chosen = [name for name in chosen if not _is_passed_over(name, options)] or chosen
    several = only is None or len(only) > 1

    groups: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    strays: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    names = sorted(
        ((metadata.name_of(each), each) for each in chosen), key=lambda each: (each[0].number, each[1])
    )
    look_at = unopened if options.growing else inspect
    # Last first: where a camera has begun a file, the one before it is then seen whole.
    for name, filename in reversed(names):
        if name.stray and several:
            strays[fold_case(name.prefix), name.program].insert(0, filename)
        elif not (several and name.number == NO_INDEX and folder.is_alias(filename, chosen)):
            groups[fold_case(name.prefix), name.program].append(
                look_at(folder, filename, name, options.header)
            )

    by_program: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    notes = []
    for (prefix, _), entries in groups.items():
        records = metadata.records_of(entries[0].name)
        entries, more = with_records(entries[::-1], records, metadata.written_s, growing=options.growing)
        notes += more
        if options.growing:
            entries = [opened(entry, options.header) for entry in entries]
        for entry in with_reruns_by_header(entries):
            by_program[prefix, entry.program].append(entry)

    copying = [name.removesuffix(UNFINISHED) for name in filenames if name.endswith(UNFINISHED) and several]
    listings = []
    for key, entries in by_program.items():
        for listing in _split(folder.path, entries, options):
            paths = {entry.file.path for entry in listing.entries}
            listing.notes += metadata.notes + [each.note for each in notes if each.paths & paths]
            listing.notes += _notes_on_reruns(listing, entries)
            listing.notes += [
                _unfinished(path) for name in copying if (path := folder.path_of(name)) in paths
            ]
            listing.whole_folder = only is None
            listing.numbers_of_others = frozenset(_numbers(entries) - _numbers(listing.entries))
            # A copy whose original is gone belongs to no run, so every run of the folder names it.
            skipped = [
                n for of, copies in strays.items() if of == key or of not in by_program for n in copies
            ]
            listing.notes += _notes_on_names(listing, skipped)
            listings.append(listing)
    return sorted(listings, key=_by_name)


def _unfinished(first_path: str) -> Note:
    cause = (
        f"{first_path} begins a copy that was not finished, as {os.path.basename(first_path)}{UNFINISHED} "
        "shows. Repeat the command that was making it."
    )
    return Note("numbering", f"{cause} The files that are there are kept.", cause)


def _notes_on_reruns(listing: Listing, of_its_name: list[Entry]) -> Iterator[Note]:
    text = "left over from an earlier run, of which a rerun has overwritten other files."
    if listing.is_left_over:
        yield Note("left_over", f"{named(listing.entries)}: {text}", asked_for=True)
    elif behind := [entry for entry in of_its_name if entry.reruns_since]:
        yield Note("left_over", f"{named(behind)}: {text} They are a run of their own.", asked_for=True)


def _notes_on_names(listing: Listing, skipped: list[str]) -> Iterator[Note]:
    if skipped:
        text = (
            f"Skipped {first_few(skipped)} in {listing.folder}: named like a copy or a macOS resource file."
        )
        yield Note("strays", f"{text} Rename what is data of its own.")
    first = listing.entries[0]
    if first.name.stray:
        text = f"{first.file.path} is named like a copy or a macOS resource file."
        yield Note("strays", f"{text} Beside its original, its frames count twice.")
    if is_scratch(os.path.basename(first.file.path)):
        yield Note(
            "strays", f"{first.file.path} is a scratch file, which the live view writes again and again."
        )


def _numbers(entries: list[Entry]) -> set[int]:
    return {entry.name.number for entry in entries}


def _split(folder: str, entries: list[Entry], options: Options) -> Iterator[Listing]:
    for n_reruns in sorted({entry.reruns_since for entry in entries}):
        yield from _split_by_settings(folder, [e for e in entries if e.reruns_since == n_reruns], options)


def _split_by_settings(folder: str, entries: list[Entry], options: Options) -> list[Listing]:
    groups: dict[tuple[Settings, Setup], list[Entry]] = defaultdict(list)
    keys: dict[object, tuple[Settings, Setup]] = {}
    key = None
    for entry in sorted(entries, key=lambda entry: entry.name.number):
        # An empty file that nothing describes is no run of its own: it goes with the file before it.
        if key is None or entry.file.size or entry.record:
            said = entry.header and (entry.header.settings, entry.header.setup), id(entry.record)
            if said not in keys:
                keys[said] = _settings_of(entry, options, [settings for settings, _ in groups]), entry.setup
            key = keys[said]
        groups[key].append(entry)

    # Headerless files join headered ones that only add to what they say. Files with and without
    # a record stay apart: the record names its files, so the others are another acquisition. So do
    # converted files, which have a checksum, and whose headers say all that is known of them.
    notes: dict[tuple[Settings, Setup], list[Note]] = defaultdict(list)
    for key in sorted(groups, key=lambda key: len(key[0].given())):
        settings, setup = key
        hosts = [
            other
            for other, members in groups.items()
            if settings.given().items() < other[0].given().items()
            and setup == other[1]
            and any(entry.header for entry in members)
        ]
        if len(hosts) == 1 and not any(entry.header and entry.header.checksum for entry in groups[key]):
            guests = groups.pop(key)
            groups[hosts[0]] += guests
            notes[hosts[0]] += notes[key] + _assumptions(guests, settings, hosts[0][0])

    listings = []
    for key, members in groups.items():
        members.sort(key=lambda entry: entry.name.number)
        listings.append(
            Listing(folder, members[0].name.prefix, members[0].program, key[0], members, notes[key])
        )
    return listings


def _settings_of(entry: Entry, options: Options, known: list[Settings]) -> Settings:
    """Returns each setting from its strongest source, spelled as in `known` where only rounding differs."""
    values = []
    for position, stated in enumerate(zip(*entry.statements(options).values(), strict=True)):
        value = next((each for each in stated if each is not None), None)
        values.append(next((other[position] for other in known if is_close(other[position], value)), value))
    return Settings._make(values)


def _assumptions(guests: list[Entry], stated: Settings, shared: Settings) -> list[Note]:
    # nframes is confirmed against each tail, and a run number changes no result.
    assumed = sorted(shared.given().keys() - stated.given().keys() - {"nframes", "run_number"})
    if not assumed:
        return []
    paths = first_few([entry.file.path for entry in guests], 3)
    return [
        Note("metadata", f"Assumed for {paths}: the {' and '.join(assumed)} of the run's headered files.")
    ]
