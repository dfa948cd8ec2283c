"""The whole layout of `kelpiex-catalog`, and the names in an output folder.

docs/results-format.md lists it, and a test compares the two.

In version 2 the headline figures are the corrected ones, and only a dark run has a dark count rate.
"""

import re
from dataclasses import replace

from kelpiex._schema.shared import SETTINGS, VERDICTS
from kelpiex._schema.spec import Field, Format, Layout

RUN = ("run",)
FILENAME = "catalog.h5"
WORKING = ".kelpiex"  # what only saves time, and may be deleted
STATUSES = ("done", "failed")
_SUPERSEDED = re.compile(r"(?P<stem>.*)\.earlier-[0-9]{8}T[0-9]{6}(-[0-9]+)?\.h5", re.DOTALL)

# Every catalogue has these. Any further headline is a column that describes itself: see `Column`.
COLUMNS = {
    "result": Field("text", RUN, "results file, relative to the catalogue"),
    "folder": Field("text", RUN, "folder, relative to the root"),
    "prefix": Field("text", RUN, "prefix of the file names"),
    "status": Field(STATUSES, RUN, "status"),
    "error": Field("text", RUN, "why the run failed"),
    "verdict": Field(VERDICTS, RUN, "worst verdict of the checks"),
    "analyses": Field("text", RUN, "groups of the results file"),
    "notes": Field("text", RUN, "what was skipped, dropped or assumed"),
    "nan_reason": Field("text", RUN, "why a headline figure is NaN or only a bound", optional="reasons"),
    "finished": Field("time", RUN, "when the run was processed (UTC)"),
    **{
        name: replace(field, dims=RUN, role="data", optional="direction" if name == "time_reversed" else None)
        for name, field in SETTINGS.items()
    },
    "n_files": Field("int64", RUN, "files"),
    "n_frames": Field("int64", RUN, "frames"),
    "hits": Field("int64", RUN, "hits"),
    "median_dcr": Field("float64", RUN, "median dark count rate", "1/s"),
    "mean_dcr": Field("float64", RUN, "mean dark count rate", "1/s"),
    "hot_fraction": Field("float64", RUN, "share of hot pixels"),
    "crosstalk": Field("float64", RUN, "cross-talk probability without hot pixels"),
    "crosstalk_error": Field("float64", RUN, "error of the cross-talk probability"),
    "n_coincidences": Field("float64", RUN, "coincidences above accidentals"),
    "peak_sigma": Field("float64", RUN, "width of the coincidence peak", "ps"),
    "car": Field("float64", RUN, "ratio of excess to accidentals"),
}

# For each ragged list: its flat datasets, along a dimension of the list's name.
RAGGED = {
    "file": {"file_path": Field("text", ("file",), "path of the file")},
    "hot_pixel": {
        "hot_row": Field("int64", ("hot_pixel",), "row of the hot pixel", "pixel"),
        "hot_col": Field("int64", ("hot_pixel",), "column of the hot pixel", "pixel"),
    },
    "scan": {
        "scan_name": Field("text", ("scan",), "scan variable"),
        "scan_value": Field("float64", ("scan",), "its value, if a number", "unspecified"),
        "scan_text": Field("text", ("scan",), "its value, if text"),
    },
}
# What `load_catalog` makes of the first two lists. Scan variables become columns of their own.
LIST_COLUMNS = ("files", "hot_pixels")
_OFFSETS = {
    f"{rows}_offsets": Field(
        "int64", ("run_edge",), f"where each run's {rows} rows start", offsets=("run", rows)
    )
    for rows in RAGGED
}

RUNS = Layout(
    "runs",
    COLUMNS | {name: field for fields in RAGGED.values() for name, field in fields.items()} | _OFFSETS,
    {
        "a run has an error text exactly when it failed": lambda r: (
            (r.status == "failed") == (r.error != "")
        ).all()
    },
    appended=True,
)
# No further column can have one of these names.
RESERVED = {*RUNS.fields, *LIST_COLUMNS, *(dim for field in RUNS.fields.values() for dim in field.dims)}

CATALOG = Format("kelpiex-catalog", version=2, kinds={"runs": RUNS})


def original_name(result: str) -> str | None:
    """The name that a results file had before a run of other data took it. None for any other file."""
    return (match := _SUPERSEDED.fullmatch(result)) and f"{match['stem']}.h5"


def superseded_note(result: str) -> str:
    return (
        f"This result is superseded: it is of other data than {original_name(result)}, and was kept when "
        "that run took its name. Its figures are not quoted; read them with kx.load."
    )
