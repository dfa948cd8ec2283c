"""Reads and writes the versioned file header. docs/raw-format.md describes it for those who write one."""

import math
import struct
from typing import Any, NamedTuple

from kelpiex._camera.programs import require_program
from kelpiex._camera.settings import Settings, Setup
from kelpiex._util.errors import KelpieError

MARKER = 0xEFFF
LAST_HEADERLESS = 0x0FFF
VERSION = 1
FIXED = struct.Struct(">HHHHIB")
RUN_ID_BYTES = 48
SETUP_OFFSET = 117
# Other writers were told that these bytes are skipped, and may have left anything in them.
SETUP_MARK = "SET"
WRITTEN_LENGTH = 128

# The optional fields of each version, in file order.
VERSIONS = {
    1: {
        "program": struct.Struct("16s"),
        "nframes": struct.Struct(">I"),
        "shutter_s": struct.Struct(">d"),
        "frame_period_s": struct.Struct(">d"),
        "clock_period_s": struct.Struct(">d"),
        "bias_voltage_v": struct.Struct(">d"),
        "run_id": struct.Struct(f"{RUN_ID_BYTES}s"),
        "checksum": struct.Struct(">I"),
        "setup_mark": struct.Struct("3s"),
        "chip_changes": struct.Struct(">I"),
        "firmware_id": struct.Struct(">I"),
    }
}

_FORCE = "If the file holds plain frames, pass header=False."
_REFUSED_MARKERS = {
    0xFFFF: f"it is an old windowed file (first bits 0xFFFF), and Kelpie has no layout for those. {_FORCE}",
    0xFFEF: "its header is in the wrong byte order (first bits 0xFFEF). Write the header big-endian.",
}


class Header(NamedTuple):
    settings: Settings = Settings()
    program: str | None = None
    start_time: int | None = None  # seconds since 1970 UTC
    run_id: str | None = None
    checksum: int | None = None  # CRC-32 of all bytes after the header
    length: int = WRITTEN_LENGTH
    setup: Setup = Setup()


def has_unused_bits_set(start: bytes) -> bool:
    return int.from_bytes(start[:2]) > LAST_HEADERLESS


def parse_header(path: str, start: bytes, size: int, *, expected: bool | None) -> Header | None:
    """Reads the first WRITTEN_LENGTH bytes of a file. `expected` is the `header` option."""
    if expected is False:
        return None
    marker = int.from_bytes(start[:2])
    try:
        if marker == MARKER:
            return _parse(start, size)
        if marker in _REFUSED_MARKERS:
            raise KelpieError(_REFUSED_MARKERS[marker])
        if expected:
            raise KelpieError("it has no header, and header=True requires one. Leave that option out.")
    except KelpieError as error:
        raise KelpieError(f"Cannot read {path}: {error}") from None
    return None


def _parse(start: bytes, size: int) -> Header:
    if len(start) < FIXED.size:
        raise KelpieError(f"its header is cut short at {len(start)} of {FIXED.size} bytes. Copy it again.")
    _, version, length, run_number, start_time, mode = FIXED.unpack_from(start)
    if version not in VERSIONS:
        raise KelpieError(f"its header has the unknown version {version}. Upgrade kelpiex. {_FORCE}")
    if length < FIXED.size:
        raise KelpieError(f"its header length is {length}, below the least of {FIXED.size}. {_FORCE}")
    if length > size:
        raise KelpieError(f"its header length is {length}, past the end of its {size} bytes. Copy it again.")
    if mode != 0:
        name = "windowed" if mode == 1 else "unknown"
        raise KelpieError(f"its readout mode is {mode} ({name}). Record the run as full frames.")

    fields: dict[str, Any] = {"run_number": run_number or None}
    offset = FIXED.size
    for name, layout in VERSIONS[version].items():
        if offset + layout.size > length:
            break
        (value,) = layout.unpack_from(start, offset)
        if isinstance(value, bytes):
            value = value.partition(b"\0")[0].decode(errors="replace")
        fields[name] = value or None
        offset += layout.size
    try:
        settings = Settings(*(fields.get(name) for name in Settings._fields)).checked()
        program = require_program("program", fields["program"]) if fields.get("program") else None
        if not math.isfinite(settings.bias_voltage_v or 0):
            raise KelpieError("bias_voltage_v is not a number.")
    except KelpieError as error:
        raise KelpieError(f"its header is damaged: {error} Convert or copy the file again.") from None
    marked = fields.get("setup_mark") == SETUP_MARK
    setup = Setup(*(fields.get(name) or 0 for name in Setup._fields if marked))
    run_id, checksum = fields.get("run_id"), fields.get("checksum")
    return Header(settings, program, start_time or None, run_id, checksum, length, setup)


def pack_header(header: Header) -> bytes:
    values = (
        header.settings._asdict()
        | header.setup._asdict()
        | {
            "program": (header.program or "").encode(),
            "run_id": (header.run_id or "").encode(errors="replace"),
            "checksum": header.checksum,
            "setup_mark": SETUP_MARK.encode() if any(header.setup) else None,
        }
    )
    run_number = header.settings.run_number or 0
    packed = FIXED.pack(MARKER, VERSION, WRITTEN_LENGTH, run_number, header.start_time or 0, 0)
    for name, layout in VERSIONS[VERSION].items():
        packed += layout.pack(values[name]) if values[name] else bytes(layout.size)
    return packed.ljust(WRITTEN_LENGTH, b"\0")
