"""Defines the layout of `kelpiex-archive`. docs/archive-format.md lists it, and a test compares the two."""

from kelpiex._schema.shared import SETTINGS
from kelpiex._schema.spec import Field, Format, Layout, parameter

BLOCK_KINDS = ("listed", "bright", "replay", "other")
LISTED, BRIGHT, REPLAY, OTHER = range(len(BLOCK_KINDS))
MAX_BLOCK_BYTES = 2**21
HEAD_BYTES = 128
SECTOR = 4096  # what a disk loses at a time
# The archive of the files in a folder that belong to no run, such as notes and masks.
OTHER_FILES = "other-files.kelpie.h5"

_FILE, _BLOCK = ("file",), ("block",)
_SINCE_2 = "from version 2"

# The options of `kelpiex archive`, which hold whenever the archive is opened without them.
GIVEN = {
    "program": parameter("text", "--program, for files whose names have none"),
    "read_as": parameter("text", "--read-as"),
    "nframes": parameter("int64", "--nframes"),
    "shutter_s": parameter("float64", "--shutter", "s"),
    "frame_period_s": parameter("float64", "--frame-period", "s"),
    "clock_period_s": parameter("float64", "--clock", "s"),
    "header": parameter("int64", "1 for --header, 0 for --no-header"),
}

# An archive holds codes and no times, so their direction is stated when it is opened.
RECORDED = {name: field for name, field in SETTINGS.items() if name != "time_reversed"}

PHOTONS = Layout(
    "photons",
    {
        "offsets": Field("int64", ("frame_edge",), "where each frame's hits start", offsets=("frame", "hit")),
        "pixel": Field("int16", ("hit",), "32 * row + col"),
        "value": Field("int16", ("hit",), "TDC code, or photons in the frame for a count program"),
        "idle": Field("bool", ("frame",), "idle frame"),
        "bright_frame": Field("int64", ("bright",), "number of a frame whose hits are not listed"),
        "bright_bytes": Field("uint8", ("bright", "frame_byte"), "that frame as the camera wrote it"),
        **RECORDED,
    },
)
FILES = Layout(
    "files",
    {
        "name": Field("uint8", ("file", "name_byte"), "name of the file in UTF-8, padded with zeros"),
        "size": Field("int64", _FILE, "size of the file", "B"),
        "modified": Field("int64", _FILE, "time of the last change, since 1970 UTC", "ns"),
        "held": Field("bool", _FILE, "false for a file of another run, which is only described"),
        "n_frames": Field("int64", _FILE, "frames of the file in the group photons"),
        "checksum": Field("uint64", _FILE, "XXH3-64 of the whole file"),
        "head": Field("uint8", ("file", "head_byte"), "copy of the first 128 bytes, padded with zeros"),
        "tail_confirmed": Field("bool", _FILE, "the replay starts exactly where the frames end"),
        "block_offsets": Field(
            "int64", ("file_edge",), "where each file's blocks start", offsets=("file", "block")
        ),
        "block_kind": Field(BLOCK_KINDS, _BLOCK, "how the block is stored"),
        "block_size": Field("int64", _BLOCK, "bytes of the file that the block stands for", "B"),
        "block_hits": Field("int64", _BLOCK, "hits listed for the block"),
        "block_idle": Field("int64", _BLOCK, "idle frames of the block"),
        "block_checksum": Field("uint64", ("block", "part"), "XXH3-64 of each part of the block"),
        "rest_offsets": Field(
            "int64", ("block_edge",), "where each block's rest starts", offsets=("block", "rest_byte")
        ),
        "rest": Field("uint8", ("rest_byte",), "all that is not a hit, compressed with Zstandard"),
        **{f"given_{name}": field for name, field in GIVEN.items()},
        "mode": Field("int64", _FILE, "POSIX rights to read and write the file", optional=_SINCE_2),
        "group": Field("int64", _FILE, "id of the group that has more rights than others", optional=_SINCE_2),
        "table_checksum": Field("uint64", (), "XXH3-64 of the settings and the other tables"),
        "recovery": Field("uint8", ("recovery_byte",), "second copy of the tables", optional=_SINCE_2),
    },
)
# Version 2 has chunks and more tables under `table_checksum`, which a reader of version 1 takes for damage.
ARCHIVE = Format("kelpiex-archive", version=2, kinds={"photons": PHOTONS, "files": FILES})

# The large datasets, of which each block has a share, in the order of `block_checksum`.
PARTS = {
    "offsets": PHOTONS,
    "pixel": PHOTONS,
    "value": PHOTONS,
    "idle": PHOTONS,
    "bright_frame": PHOTONS,
    "bright_bytes": PHOTONS,
    "rest": FILES,
}
# What `table_checksum` covers, in its order. These names are fixed for each version.
TABLES_OF_VERSION_1 = {
    **dict.fromkeys(("program", "shutter_s", "frame_period_s", "clock_period_s"), PHOTONS),
    **dict.fromkeys(("bias_voltage_v", "run_number", "start_time", "readout_mode"), PHOTONS),
    **dict.fromkeys(("name", "size", "modified", "held", "n_frames", "checksum", "head"), FILES),
    **dict.fromkeys(("tail_confirmed", "block_offsets", "block_kind", "block_size", "block_hits"), FILES),
    **dict.fromkeys(("block_idle", "block_checksum", "rest_offsets"), FILES),
    **{f"given_{name}": FILES for name in GIVEN},
}
TABLES = TABLES_OF_VERSION_1 | dict.fromkeys(("mode", "group"), FILES)
