"""Sorts the files of a folder into runs, without judging them."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kelpiex._errors import KelpieError, first_few, warn
from kelpiex._raw.header import WRITTEN_LENGTH, Header, has_unused_bits_set, parse_header
from kelpiex._raw.metadata import Metadata, Record
from kelpiex._raw.names import NO_INDEX, Name, fold_case, is_raw_name, parse_name
from kelpiex._raw.reader import RawFile
from kelpiex._raw.settings import Note, Options, Settings


class Entry(NamedTuple):
    """One file, with all that is said about it."""

    file: RawFile
    name: Name
    header: Header | None
    record: Record | None
    unreadable: str | None = None
    unused_bits_set: bool = False

    @property
    def program(self) -> str | None:
        return (self.header and self.header.program) or self.name.program

    @property
    def start_time(self) -> int | None:
        return next(
            (said.start_time for said in (self.header, self.record) if said and said.start_time), None
        )

    @property
    def run_id(self) -> str | None:
        return next((said.run_id for said in (self.header, self.record) if said and said.run_id), None)

    def statements(self, options: Options) -> dict[str, Settings]:
        """Settings by source, the strongest first."""
        header = self.header.settings if self.header else Settings()
        shutter_s = options.settings.shutter_s or header.shutter_s
        return {
            "argument": options.settings,
            "header": header,
            "metadata.json": self.record.settings_under(shutter_s) if self.record else Settings(),
        }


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

    @property
    def stem(self) -> str:
        return Name(self.prefix, self.program, NO_INDEX).stem

    @property
    def first_index(self) -> int:
        return self.entries[0].name.number

    def __str__(self) -> str:
        names = [os.path.basename(entry.file.path) for entry in self.entries]
        span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        settings = "".join(f", {name}={value:g}" for name, value in self.settings.given().items())
        return f"prefix={self.prefix!r}, program={self.program!r}{settings} ({span})"


def list_tree(root: str, options: Options) -> Iterator[Listing]:
    """Every run in `root` and below. Links to folders are followed, each folder once."""

    root = os.path.abspath(root)

    def pass_over(error: OSError) -> None:
        if error.filename == root:
            raise _unlistable(error)
        warn(f"{_unlistable(error)} Any runs in it are left out.")

    visited = set()
    for folder, subfolders, filenames in os.walk(root, onerror=pass_over, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _belongs_to_the_system(name))
        if any(is_raw_name(name) for name in filenames):
            yield from list_folder(folder, options)


def _belongs_to_the_system(name: str) -> bool:
    return name.startswith(".") or name in (
        "$RECYCLE.BIN",
        "System Volume Information",
        "lost+found",
        "__MACOSX",
    )


def _unlistable(error: OSError) -> KelpieError:
    return KelpieError(f"Cannot list {error.filename}: {error.strerror}. Check the path and its permissions.")


def list_folder(folder: str, options: Options, only: Collection[str] | None = None) -> list[Listing]:
    """The runs of a folder, or of `only` those file names in it."""
    try:
        with os.scandir(folder) as found:
            filenames = [item.name for item in found if not item.is_dir()]
    except OSError as error:
        raise _unlistable(error) from error
    metadata = Metadata(folder, filenames)
    chosen = [name for name in filenames if is_raw_name(name)] if only is None else only

    groups: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    strays: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for filename in sorted(chosen):
        name = parse_name(filename)
        if name.stray and (only is None or len(only) > 1):
            strays[fold_case(name.prefix), name.program].append(filename)
        else:
            entry = _inspect(os.path.join(folder, filename), name, metadata, options.header)
            groups[fold_case(name.prefix), entry.program].append(entry)

    listings = []
    for key, entries in groups.items():
        for listing in _split_by_settings(folder, entries, options):
            listing.notes += metadata.notes
            listing.whole_folder = only is None
            listing.numbers_of_others = frozenset(_numbers(entries) - _numbers(listing.entries))
            # A copy whose original is gone belongs to no run, so every run of the folder names it.
            if skipped := [n for of, names in strays.items() if of == key or of not in groups for n in names]:
                text = (
                    f"Skipped {first_few(skipped)} in {folder}: named like a copy or a macOS resource file."
                )
                listing.notes.append(Note("strays", f"{text} Rename what is data of its own."))
            if (lone := listing.entries[0]).name.stray:
                text = f"{lone.file.path} is named like a copy or a macOS resource file."
                listing.notes.append(Note("strays", f"{text} Beside its original, its frames count twice."))
            listings.append(listing)
    return sorted(listings, key=lambda listing: (fold_case(listing.stem), listing.first_index))


def _numbers(entries: list[Entry]) -> set[int]:
    return {entry.name.number for entry in entries}


def _inspect(path: str, name: Name, metadata: Metadata, header_option: bool | None) -> Entry:
    try:
        with open(path, "rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            start = stream.read(WRITTEN_LENGTH)
    except OSError as error:
        problem = f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        return Entry(RawFile(path, 0, 0), name, None, metadata.record_of(name, 0), problem)
    file = RawFile(path, status.st_size, status.st_mtime_ns)
    record = metadata.record_of(name, file.size)
    try:
        header = parse_header(path, start, file.size, expected=header_option) if start else None
    except KelpieError as error:
        return Entry(file, name, None, record, str(error))
    if header:
        return Entry(file._replace(offset=header.length), name, header, record)
    return Entry(file, name, None, record, None, header_option is None and has_unused_bits_set(start))


def _split_by_settings(folder: str, entries: list[Entry], options: Options) -> list[Listing]:
    groups: dict[Settings, list[Entry]] = defaultdict(list)
    settings = None
    for entry in sorted(entries, key=lambda entry: entry.name.number):
        # An empty file that nothing describes is no run of its own: it goes with the file before it.
        if settings is None or entry.file.size or entry.record:
            by_setting = zip(*entry.statements(options).values(), strict=True)
            settings = Settings(*(next((v for v in values if v is not None), None) for values in by_setting))
        groups[settings].append(entry)

    # Headerless files join headered ones that only add to what they say. Files with and without
    # a record stay apart: the record names its files, so the others are another acquisition. So do
    # converted files, which have a checksum, and whose headers say all that is known of them.
    notes: dict[Settings, list[Note]] = defaultdict(list)
    for settings in sorted(groups, key=lambda settings: len(settings.given())):
        hosts = [
            other
            for other, members in groups.items()
            if settings.given().items() < other.given().items() and any(entry.header for entry in members)
        ]
        if len(hosts) == 1 and not any(entry.header and entry.header.checksum for entry in groups[settings]):
            guests = groups.pop(settings)
            groups[hosts[0]] += guests
            notes[hosts[0]] += notes[settings] + _assumptions(guests, settings, hosts[0])

    listings = []
    for settings, members in groups.items():
        members.sort(key=lambda entry: entry.name.number)
        listings.append(
            Listing(folder, members[0].name.prefix, members[0].program, settings, members, notes[settings])
        )
    return listings


def _assumptions(guests: list[Entry], stated: Settings, shared: Settings) -> list[Note]:
    # nframes is confirmed against each tail, and a run number changes no result.
    assumed = sorted(shared.given().keys() - stated.given().keys() - {"nframes", "run_number"})
    if not assumed:
        return []
    paths = first_few([entry.file.path for entry in guests], 3)
    return [
        Note("metadata", f"Assumed for {paths}: the {' and '.join(assumed)} of the run's headered files.")
    ]
