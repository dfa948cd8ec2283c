"""Reads the acquisition program's `metadata.json`, which has a record of each acquisition's settings."""

import json
import re
import zlib
from collections import defaultdict
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kelpiex._camera.folder import Folder
from kelpiex._camera.names import Name, fold_case, parse_name
from kelpiex._camera.programs import known_program
from kelpiex._camera.settings import (
    CHIP_BITS,
    MAX_NFRAMES,
    SECONDS_RANGE,
    USUAL_CHIP_CONFIG,
    Note,
    Settings,
    Setup,
    is_close,
)

FILENAMES = ("metadata.json", "metadata_dapkel_rtp.json")
MAX_BYTES = 100_000_000
READOUT_S = 9e-6
# That figure is nominal. The firmware's own counter read 9.70 to 9.77 us, which is this much more.
OVERHEAD_S, OVERHEAD_ERROR_S = 0.735e-6, 0.035e-6
_ANY_INDEX = 10**9


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_Count = Annotated[int, BeforeValidator(_no_boolean), Field(ge=0, le=MAX_NFRAMES)]
_Seconds = Annotated[float, BeforeValidator(_no_boolean), Field(ge=0, le=SECONDS_RANGE["shutter_s"][1])]


class Record(BaseModel):
    """One acquisition. Any key may be missing or null."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    filename_prefix: str | None = None
    tag: str | None = None
    start_index: _Count | None = None
    n_files_written: _Count | None = None
    nacq_requested: _Count | None = None
    status: str | None = None
    nframes: _Count | None = None
    open_shutter_time_s: _Seconds | None = None
    firmware_version: str | None = None
    frame_acq_time_s: _Seconds | None = None
    firmware_name: str | None = None
    firmware_bitfile_sha256: str | None = None
    firmware_bitfile_source: str | None = None
    program_sha256: str | None = None
    chip_config: _Count | None = None
    chip_config_bits: Any = None
    run_id: str | None = None
    started_utc: datetime | None = None
    bias_voltage_v: float | None = None

    @property
    def running(self) -> bool:
        return _word(self.status) == "running"

    @property
    def unfinished(self) -> bool:
        return _word(self.status) in ("running", "aborted", "failed")

    @property
    def states_its_files(self) -> bool:
        return self.start_index is not None and (self.n_files_written, self.nacq_requested) != (None, None)

    @cached_property
    def numbers(self) -> range:
        count = self.n_files_written
        # A crash leaves the record as it was after the first file.
        if count is None or self.running:
            count = max(self.nacq_requested or _ANY_INDEX, count or 0)
        first = self.start_index
        if first is None:
            first = 0 if count == _ANY_INDEX else 1
        return range(first, first + count)

    @cached_property
    def counted(self) -> range:
        """The files that it is known to have written."""
        return self.numbers[: self.n_files_written or 1] if self.running else self.numbers

    @cached_property
    def reach(self) -> range:
        """The files that it may have written to."""
        broke_off = self.unfinished and not self.running
        return range(self.numbers.start, self.numbers.stop + broke_off)

    @property
    def firmware(self) -> str:
        return f"{(self.firmware_name or '').strip()} {_word(self.firmware_bitfile_sha256)[:8]}".strip()

    @cached_property
    def setup(self) -> Setup:
        config = self.chip_config
        if config is None:
            bits = self.chip_config_bits if isinstance(self.chip_config_bits, dict) else {}
            config = USUAL_CHIP_CONFIG + sum(1 << bit for name, bit in CHIP_BITS.items() if bits.get(name))
        firmware = (
            _word(self.firmware_name) + _word(self.firmware_bitfile_sha256) + _word(self.program_sha256)
        )
        return Setup(config ^ USUAL_CHIP_CONFIG, zlib.crc32(firmware.encode(errors="replace")))

    @property
    def ran_legacy_firmware(self) -> bool:
        return _word(self.firmware_bitfile_source).replace("_", " ").startswith("legacy fallback")

    @property
    def exposure(self) -> str:
        """The firmware that ran. The legacy bitstream is the short-exposure one, whatever was asked for."""
        return "short_exposure" if self.ran_legacy_firmware else _word(self.firmware_version)

    @property
    def _frame_s(self) -> float | None:
        shutter_s = self.open_shutter_time_s or None
        nominal = {"short_exposure": READOUT_S, "long_exposure": shutter_s and shutter_s + READOUT_S}
        return (None if self.ran_legacy_firmware else self.frame_acq_time_s) or nominal.get(self.exposure)

    @property
    def shutter_is_too_long(self) -> bool:
        """Whether the shutter is longer than the frame, which the short-exposure firmware cannot do."""
        return self.exposure == "short_exposure" and (self.open_shutter_time_s or 0) > (self._frame_s or 0)

    @cached_property
    def settings(self) -> Settings:
        shutter_s = None if self.shutter_is_too_long else self.open_shutter_time_s or None
        frame_period_s = None if self.setup.has("external_frame_trigger") else self._frame_s
        return Settings(self.nframes or None, shutter_s, frame_period_s, None, self.bias_voltage_v)

    def settings_under(self, shutter_s: float | None) -> Settings:
        """Returns the settings for a shutter that the user has corrected.

        The period of long exposures follows it.
        """
        is_long = self.exposure == "long_exposure"
        runs_freely = not self.setup.has("external_frame_trigger")
        if is_long and runs_freely and shutter_s and not is_close(shutter_s, self.settings.shutter_s):
            return self.settings._replace(frame_period_s=shutter_s + READOUT_S)
        return self.settings

    @cached_property
    def started_s(self) -> float | None:
        if self.started_utc is None:
            return None
        since_1970 = self.started_utc.replace(tzinfo=self.started_utc.tzinfo or UTC).timestamp()
        return since_1970 if 1 <= since_1970 < 2**32 else None

    @property
    def start_time(self) -> int | None:
        """In whole seconds, as a header has it."""
        return None if self.started_s is None else int(self.started_s)


def _word(text: str | None) -> str:
    return (text or "").strip().casefold()


class Metadata:
    """The records of one folder. What cannot be used becomes a note, since raw data cannot be mended."""

    def __init__(self, folder: Folder) -> None:
        self._filenames = folder.filenames
        self.written_s = 0.0
        self.notes: list[Note] = []
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._custom_tags: list[tuple[Record, re.Pattern[str]]] = []
        for filename in sorted(
            (name for name in folder.filenames if name.lower() in FILENAMES), key=str.lower
        ):
            self._read(folder, filename)

    def name_of(self, filename: str) -> Name:
        """Parses a file's name.

        A custom tag can end in a digit, and then only a record tells where the index begins.
        """
        name = parse_name(filename)
        readings = [
            (record, match)
            for record, pattern in reversed(self._custom_tags)
            if (match := pattern.fullmatch(fold_case(filename)))
        ]
        if not readings:
            return name
        by_record = [match for record, match in readings if int(match[1]) in record.reach]
        if not by_record and any(name.number in record.reach for record in self.records_of(name)):
            return name
        index = (by_record[0] if by_record else readings[0][1])[1]
        own = Name(filename[: -len(f"{index}.bin")], None, int(index))
        return name if fold_case(own.stem) == fold_case(name.stem) else own

    def records_of(self, name: Name) -> list[Record]:
        """Returns the records of the files with this prefix and program, the oldest first."""
        return self._records.get(fold_case(name.stem), [])

    @cached_property
    def _stems(self) -> set[str]:
        return {fold_case(parse_name(filename).stem) for filename in self._filenames}

    def _read(self, folder: Folder, filename: str) -> None:
        path = folder.path_of(filename)
        try:
            file = folder.file(filename)
            if file.size > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
            document = json.loads(folder.content(filename))
        except (OSError, ValueError, RecursionError) as error:
            return self._note(f"{path} is damaged or cut short ({error}), so none of its settings are used.")
        if not isinstance(document, dict) or not {"schema_version", "runs"} <= document.keys():
            return None  # another tool's file
        if document["schema_version"] not in (1, "1") or not isinstance(document["runs"], list):
            return self._note(f"{path} is not of schema_version 1, so none of its settings are used.")
        self.written_s = max(self.written_s, file.mtime_ns / 1e9)
        for position, fields in enumerate(document["runs"], start=1):
            self._add(f"Record {position} of {path}", fields)
        return None

    def _add(self, where: str, fields: Any) -> None:
        if not isinstance(fields, dict):
            return self._note(f"{where} is not an object, and is ignored.")
        fields = {_word(key): value for key, value in fields.items() if value != ""}
        try:
            record = Record.model_validate(fields)
        except ValidationError as error:
            invalid = sorted({str(problem["loc"][0]) for problem in error.errors() if problem["loc"]})
            self._note(f"{where} has an unusable {' and '.join(invalid) or 'key'}, which is ignored.")
            usable = (Record.model_fields.keys() & fields.keys()) - set(invalid)
            record = Record.model_validate({key: fields[key] for key in usable})
        prefix, tag = record.filename_prefix or "", (record.tag or "").strip()
        stem = Name(prefix, tag, 0).stem
        if prefix != prefix.strip() and fold_case(stem) not in self._stems:
            stem = Name(prefix.strip(), tag, 0).stem
        # Without a prefix or a tag it names untagged or unprefixed files, if the folder has such.
        missing = [key for key in ("filename_prefix", "tag") if not getattr(record, key)]
        if missing and fold_case(stem) not in self._stems:
            return self._note(f"{where} has no {' or '.join(missing)}, so it names no files and is ignored.")
        self._records[fold_case(stem)].append(record)
        if tag and not known_program(tag):
            self._custom_tags.append(
                (record, re.compile(rf"{re.escape(fold_case(stem))}(0|[1-9][0-9]{{0,8}})\.bin"))
            )
        return None

    def _note(self, text: str) -> None:
        self.notes.append(Note("metadata", f"{text} Give the settings yourself."))


def frame_overhead_s(frame_period_s: float | None, shutter_s: float | None, source: str | None) -> float:
    """Returns what a frame takes beyond `frame_period_s`, which is 0 unless that is the recorded, nominal
    one.
    """
    nominal = (READOUT_S, READOUT_S + (shutter_s or 0))
    is_nominal = source in ("metadata.json", "header") and any(is_close(frame_period_s, s) for s in nominal)
    return OVERHEAD_S if is_nominal else 0.0


def readout_share(shutter_s: float | None, frame_period_s: float | None) -> float:
    """Returns the share by which a rate per open shutter is too high if the readout is live.

    That is an open question under the long-exposure firmware. Only that has a shutter above the readout,
    or a frame of shutter plus readout. None and NaN mean not given.
    """
    if not (shutter_s and shutter_s > 0):
        return 0.0
    period_s, longest_s = frame_period_s or 0.0, READOUT_S + OVERHEAD_S + 2 * OVERHEAD_ERROR_S
    is_long = (
        (shutter_s > READOUT_S and not is_close(shutter_s, READOUT_S))
        or is_close(period_s, shutter_s + READOUT_S)
        or (period_s > longest_s and READOUT_S < period_s - shutter_s < longest_s)  # a measured period
    )
    return 1 - shutter_s / (shutter_s + READOUT_S + OVERHEAD_S) if is_long else 0.0
