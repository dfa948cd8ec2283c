"""The columns of the table of runs, and the words by which the filter finds a run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kelpiex._report.entries import Entry
from kelpiex._results.headlines import Value, built_in_columns
from kelpiex._results.summary import IS_DARK
from kelpiex._util.units import format_seconds


class Cell(NamedTuple):
    text: str = ""
    number: float | None = None  # what it sorts by
    qualifier: str = ""
    is_nan: bool = False
    error: float | None = None  # in the units of `number`


class Column(NamedTuple):
    heading: str
    cells: list[Cell]
    units: str = ""  # of the numbers, where the heading leaves them to the cells' text

    @property
    def is_numeric(self) -> bool:
        return all(cell.number is not None or cell.is_nan for cell in self.cells if cell.text)


def _shutter(seconds: float) -> str:
    return format_seconds(seconds) if seconds else "default"


_Formats = dict[str, tuple[str, Callable[[Any], str]]]
_BEFORE_RESULTS: _Formats = {"program": ("Program", str), "bias_voltage_v": ("Bias [V]", "{:g}".format)}
_AFTER_RESULTS: _Formats = {
    "shutter_s": ("Shutter", _shutter),
    "clock_period_s": ("Clock", format_seconds),
    "n_files": ("Files", "{:,}".format),
    "n_frames": ("Frames", "{:,}".format),
    "hits": ("Hits", "{:,}".format),
}
_CONDITIONS: dict[str, Callable[[Any], str]] = {
    "program": str,
    "bias_voltage_v": "{:g} V".format,
    "shutter_s": lambda seconds: f"shutter {_shutter(seconds)}",
    "clock_period_s": lambda seconds: f"clock {format_seconds(seconds)}",
}


def headlines_of(entries: Sequence[Entry]) -> dict[str, Value]:
    """One value of each column that any run fills: those of the kinds in their order, then users' own."""
    found = {name: value for entry in entries for name, value in entry.summary.values.items()}
    return {name: found[name] for name in (*built_in_columns(), *found) if name in found}


def columns_of(entries: Sequence[Entry]) -> list[Column]:
    """Those that any run fills."""
    variables = dict.fromkeys(name for entry in entries for name in entry.scan if name != IS_DARK)
    columns = [
        *_setting_columns(entries, _BEFORE_RESULTS),
        *(Column(name, [_cell(entry.scan.get(name), _scan_text) for entry in entries]) for name in variables),
        *(column for name in headlines_of(entries) for column in _result_columns(entries, name)),
        *_setting_columns(entries, _AFTER_RESULTS),
    ]
    return [column for column in columns if any(cell.text for cell in column.cells)]


def _setting_columns(entries: Sequence[Entry], formats: _Formats) -> list[Column]:
    return [
        Column(
            heading,
            [_cell(entry.summary.settings.get(name), text) for entry in entries],
            "s" * name.endswith("_s"),
        )
        for name, (heading, text) in formats.items()
    ]


def _result_columns(entries: Sequence[Entry], name: str) -> list[Column]:
    """Two versions of a user's measurement may differ in units, and then share no column."""
    columns: dict[str, list[Cell]] = {}
    for row, entry in enumerate(entries):
        if value := entry.summary.values.get(name):
            heading = value.column.heading + (f" [{value.units}]" if value.units else "")
            cells = columns.get(heading) or columns.setdefault(heading, [Cell()] * len(entries))
            has_error = value.number is not None and value.error and value.error > 0
            error = value._replace(value=value.error).number if has_error else None
            cells[row] = Cell(value.text, value.number, value.remark, not value.is_known, error)
    return [Column(*each) for each in columns.items()]


def _cell(value: Any, text: Callable[[Any], str]) -> Cell:
    return Cell() if value is None else Cell(text(value), None if isinstance(value, str) else float(value))


def _scan_text(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def conditions_of(entry: Entry) -> list[str]:
    """Such as `S0C`, `22 V` and `board D0`."""
    settings = [
        text(entry.summary.settings[name])
        for name, text in _CONDITIONS.items()
        if name in entry.summary.settings
    ]
    return settings + [f"{name} {_scan_text(value)}" for name, value in entry.scan.items() if name != IS_DARK]
