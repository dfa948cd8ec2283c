"""Turns a listing into a run that can be read: which frames of which files count."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._camera.names import NO_INDEX
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._camera.replay import BLOCK, frames_left_out, infer_nframes, replay_taken_in
from kelpiex._camera.settings import Note, Options, Settings, is_close
from kelpiex._runs.entry import Entry
from kelpiex._runs.identity import Identity, digest, identity_of, place_of
from kelpiex._runs.listing import Listing
from kelpiex._util.errors import KelpieError, first_few


@dataclass(frozen=True, eq=False)
class Run:
    name: str  # the folder and the stem of the file names, for messages
    program: str | None
    files: tuple[RawFile, ...]
    settings: Settings
    sources: dict[str, str]  # where the program and each known setting came from
    notes: tuple[Note, ...]
    run_id: str
    start_time: int | None
    # How a user opened it, for a script that does so again. A list of files is no `source`.
    source: str | None = None
    options: Options = Options()  # noqa: RUF009 (immutable)

    @cached_property
    def n_frames(self) -> int:
        return sum(file.nframes for file in self.files)

    @cached_property
    def identity(self) -> Identity:
        """Covers the frames that count and what is said of them, but neither their place nor our wording."""
        frames = [(file.offset, file.nframes, file.replay_from) for file in self.files]
        findings = sorted((note.topic, bool(note.damage), note.fails) for note in self.notes)
        said = self.program, self.settings.given(), self.run_id, self.start_time
        return Identity.of([frames, findings, said], *map(identity_of, self.files))

    @cached_property
    def token(self) -> str:
        """Names the Dask tasks that read it."""
        return digest(
            [[place_of(f), f.nframes, f.replay_from] for f in self.files] + [self.program, self.settings]
        )


class _Findings:
    """Collects notes and damage, so that one error can name all of it."""

    def __init__(self, notes: list[Note]) -> None:
        self.notes = list(notes)

    @property
    def damage(self) -> list[str]:
        return [note.damage for note in self.notes if note.damage]

    def note(self, topic: str, text: str, *, asked_for: bool = False) -> None:
        self.notes.append(Note(topic, text, asked_for=asked_for))

    def damaged(self, topic: str, cause: str, salvaged: str) -> None:
        self.notes.append(Note(topic, f"{cause} {salvaged}", cause))


def resolve(listing: Listing, options: Options, *, test_archives: bool = True) -> Run:
    """Reads only a few tails, unless it must find the sound files of an archive to salvage them."""
    name, options = os.path.join(listing.folder, listing.stem), options.before(listing.given)
    findings = _Findings(listing.notes)
    _note_numbering(listing, name, findings, growing=options.growing)
    entries = _readable(listing.entries, findings, tested=options.salvage and test_archives)
    if not entries:
        raise KelpieError(first_few(findings.damage, 5, "\n"))

    sources = _sources(entries, options)
    nframes, replay_from = listing.settings.nframes, listing.settings.nframes
    _note_overruled(entries, options, name, findings)
    if nframes is None:
        nframes, replay_from, sources["nframes"] = _unstated_nframes(entries, name, findings)
    elif _takes_in_replay(entries, nframes, sources["nframes"], findings):
        if sources["nframes"] == "argument":
            replay_from = None  # it has been said, and reading goes on as asked
        else:
            nframes, replay_from, sources["nframes"] = _unstated_nframes(entries, name, findings)
    files = tuple(
        _frames_of(entry, nframes, replay_from, sources["nframes"], options, findings) for entry in entries
    )
    if findings.damage and not options.salvage:
        raise KelpieError(
            first_few(findings.damage, 5, "\n")
            + "\nPass salvage=True (--salvage) to keep the whole frames that are there."
        )

    _note_assumptions(entries, findings)
    settings = _without_contradiction(listing.settings, name, findings)
    if not listing.settings.shutter_s and (record := entries[0].record) and record.shutter_is_too_long:
        findings.note(
            "metadata",
            f"{name}: metadata.json gives a shutter of {record.open_shutter_time_s:g} s, longer than "
            f"the frames of the firmware that ran{' (a legacy fallback)' * record.ran_legacy_firmware}. "
            "So the shutter is unknown. Pass shutter_s if you know it, or record the run again.",
        )
    findings.notes += listing.setup.notes(name, period_known=bool(listing.settings.frame_period_s))
    unknown = listing.settings.given().keys() - settings.given().keys()
    return Run(
        name=name,
        program=listing.program_under(options),
        files=files,
        settings=settings._replace(nframes=nframes),
        sources={key: text for key, text in sources.items() if key not in unknown},
        notes=tuple(findings.notes),
        run_id=" ".join(dict.fromkeys(entry.run_id for entry in entries if entry.run_id)),
        start_time=min(filter(None, (entry.start_time for entry in entries)), default=None),
    )


def _readable(entries: list[Entry], findings: _Findings, *, tested: bool) -> list[Entry]:
    kept: list[Entry] = []
    for entry in entries:
        path = entry.file.path
        if unreadable := entry.unreadable or (tested and entry.file.damage()):
            findings.damaged("header", unreadable, "It is skipped.")
        elif entry.file.slots == 0:
            cause = f"{path} is empty: its {entry.file.size} bytes hold no whole frame. Copy it again."
            findings.damaged("file_sizes", cause, "It is skipped.")
        elif kept and kept[-1].name.number == entry.name.number:
            cause = f"{path} is a duplicate: {kept[-1].file.path} has the same number. Leave one of them out."
            findings.damaged("numbering", cause, "It is skipped.")
        else:
            kept.append(entry)
    return kept


def _one_of_each_kind(entries: list[Entry]) -> list[Entry]:
    return list({(e.header and e.header.settings, id(e.record)): e for e in entries}.values())


def _sources(entries: list[Entry], options: Options) -> dict[str, str]:
    kinds = _one_of_each_kind(entries)
    sources: dict[str, str] = {}
    for source in ("argument", "header", "metadata.json"):
        for entry in kinds:
            sources = dict.fromkeys(entry.statements(options)[source].given(), source) | sources
    if options.read_as or (options.program and not entries[0].program):
        sources["program"] = "argument"
    elif entries[0].program:
        sources["program"] = "header" if entries[0].header and entries[0].header.program else "file name"
    return sources


def _unstated_nframes(entries: list[Entry], name: str, findings: _Findings) -> tuple[int, int, str]:
    """Infers nframes. Returns it, the slot from which every file must be a replay, and its source."""
    slots = max(entry.file.slots for entry in entries)
    if slots <= BLOCK:
        findings.note(
            "nframes",
            f"{name}: nframes is taken from the file size as {slots:,}. If fewer frames were recorded, "
            "the other slots hold zeros or an earlier run, and the bytes cannot tell. Pass nframes.",
        )
        return slots, slots, "file size"
    found = infer_nframes([entry.file for entry in entries if entry.file.slots == slots])
    if found.low != found.high:
        findings.note(
            "nframes",
            f"{name}: the data is too dark to tell nframes exactly. It lies between {found.low} and "
            f"{found.high}; {found.nframes} is used. Pass nframes to be sure.",
        )
    return found.nframes, found.high, "replay" if found.replayed else "file size"


def _takes_in_replay(entries: list[Entry], nframes: int, source: str, findings: _Findings) -> bool:
    """Compares a stated nframes with the tail of the largest file."""
    file = max((entry.file for entry in entries), key=lambda file: file.slots)
    if file.slots <= BLOCK:
        return False
    with open_slots(file) as reader:
        if cause := replay_taken_in(reader, nframes):
            if source == "argument":
                findings.note("tail", f"{file.path} {cause}. They count twice: correct nframes ({source}).")
            else:
                text = f"They are left out. Its {source} may be another run's, so check the other settings."
                findings.note("tail", f"{file.path} {cause}. {text}")
        elif left_out := frames_left_out(reader, nframes):
            text = f"{file.path} {left_out} ({source}). Its later frames are left out."
            findings.note("tail", text, asked_for=source == "argument")
    return bool(cause)


def _note_overruled(entries: list[Entry], options: Options, name: str, findings: _Findings) -> None:
    """Notes each given setting that the run's own records contradict, since one flag reaches every run."""
    stated = options.settings.given()
    said = (each for entry in _one_of_each_kind(entries) for each in entry.statements(options).items())
    for source, settings in dict.fromkeys(said):
        for key, value in settings.given().items():
            if value and not is_close(stated.get(key, value), value):
                text = f"{name}: {key} is {stated[key]:g} as given, although its {source} says {value:g}."
                findings.note("metadata", text, asked_for=True)


def _frames_of(
    entry: Entry, nframes: int, replay_from: int | None, source: str, options: Options, findings: _Findings
) -> RawFile:
    file = entry.file
    spare_bytes = (file.size - file.offset) % FRAME_BYTES
    is_stated = any(said and said.settings.nframes for said in (options, entry.header, entry.record))
    if file.slots < nframes:
        findings.damaged(
            "file_sizes",
            f"{file.path} is cut short, or nframes is wrong: it holds {file.slots:,} whole frames, "
            f"and nframes is {nframes:,} ({source}).",
            "Its whole frames are kept.",
        )
    elif spare_bytes and source == "file size":
        cause = f"{file.path} is cut short: it ends {spare_bytes} bytes into a frame."
        findings.damaged("file_sizes", cause, "Its whole frames are kept.")
    elif spare_bytes:
        text = (
            f"{file.path} ends {spare_bytes} bytes into a slot, after its {nframes:,} frames, which are kept."
        )
        findings.note("file_sizes", text)
    if file.slots <= BLOCK:
        replay_from = None
    elif is_stated and replay_from:
        replay_from = file.slots  # reading fewer frames than there are gives no wrong number
    return file._replace(nframes=min(nframes, file.slots), replay_from=replay_from)


def _note_numbering(listing: Listing, name: str, findings: _Findings, *, growing: bool) -> None:
    numbers = {entry.name.number for entry in listing.entries} - {NO_INDEX}
    if not listing.whole_folder or not numbers:
        return
    bounds = set(numbers)
    for record in {id(entry.record): entry.record for entry in listing.entries if entry.record}.values():
        if record.running and growing:
            findings.note(
                "growing", f"{name} is still being written; these are its finished files.", asked_for=True
            )
        elif record.unfinished:
            text = f"{name}: metadata.json says {record.status!r}, so the run may be incomplete"
            remedy = (
                ", and an earlier run's files may be left over. If the camera is still writing, wait, or "
                "pass growing=True (--watch). If it has crashed, check the times of the files, or record "
                "the run again"
                if record.running
                else ". Rates hold for the frames that are there. If you need more, or a fault ended it, "
                "record the run again"
            )
            findings.note("metadata", f"{text}{remedy}.")
        elif record.states_its_files and not growing:
            bounds |= {min(record.numbers.start - 1, min(numbers)), max(record.numbers.stop, max(numbers))}
    gaps = []
    for before, after in pairwise(sorted(bounds)):
        taken = (
            sum(before < number < after for number in listing.numbers_of_others) if after > before + 1 else 0
        )
        if after - before - 1 > taken:
            gaps.append(str(before + 1) if after == before + 2 else f"{before + 1} to {after - 1}")
    if gaps:
        findings.note("numbering", f"{name}: the numbering has a gap. Missing: {first_few(gaps)}.")


def _without_contradiction(settings: Settings, name: str, findings: _Findings) -> Settings:
    shutter_s, period_s = settings.shutter_s, settings.frame_period_s
    if not (shutter_s and period_s) or shutter_s <= period_s or is_close(shutter_s, period_s):
        return settings
    findings.note(
        "metadata",
        f"{name}: shutter_s is {shutter_s:g}, longer than the frame_period_s of {period_s:g}. One of them is "
        "wrong, so both count as unknown. For rates, pass the true shutter_s and frame_period_s.",
    )
    return settings._replace(shutter_s=None, frame_period_s=None)


def _note_assumptions(entries: list[Entry], findings: _Findings) -> None:
    if odd := [entry.file.path for entry in entries if entry.unused_bits_set]:
        findings.note(
            "header",
            f"{first_few(odd, 3)}: the first 16 bits are neither a header nor a frame with its unused bits "
            "clear. Read as headerless frames; check that this is Kelpie data.",
        )
    renamed = Counter((e.name.program, e.program) for e in entries if e.name.program not in (None, e.program))
    for named, program in renamed:
        findings.note(
            "header", f"{entries[0].file.path}: the name says {named}; the header's {program} is used."
        )
    if vague := [entry.file.path for entry in entries if entry.record and not entry.record.states_its_files]:
        text = f"Assumed for {first_few(vague, 3)}: a record of metadata.json that does not number its files."
        findings.note("metadata", text)
