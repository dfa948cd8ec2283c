"""The columns of the table of runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kelpiex._plot.style import short, with_error
from kelpiex._report.entries import Entry
from kelpiex._units import format_seconds


class Cell(NamedTuple):
    text: str
    number: float | None = None  # what it sorts by


class Column(NamedTuple):
    heading: str
    cells: list[Cell]

    @property
    def is_numeric(self) -> bool:
        return all(cell.number is not None for cell in self.cells if cell.text)


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "program": ("Program", str),
    "bias_voltage_v": ("Bias [V]", "{:g}".format),
    "shutter_s": ("Shutter", lambda value: format_seconds(value) if value else "default"),
    "clock_period_s": ("Clock", format_seconds),
    "n_files": ("Files", "{:,}".format),
    "n_frames": ("Frames", "{:,}".format),
    "hits": ("Hits", "{:,}".format),
    "median_dcr": ("Median DCR [1/s]", short),
    "hot_fraction": ("Hot [%]", lambda value: f"{100 * value:.1f}"),
    "crosstalk": ("Cross-talk [%]", lambda value: short(100 * value)),
    "n_coincidences": ("Coincidences", "{:,.0f}".format),
    "peak_sigma": ("Peak sigma [ps]", short),
    "car": ("CAR", short),
}


def columns_of(entries: list[Entry]) -> list[Column]:
    """Those that any run fills."""
    columns = [
        Column(heading, [_cell(e.values, name) for e in entries]) for name, (heading, _) in _COLUMNS.items()
    ]
    scanned = dict.fromkeys(name for entry in entries for name in entry.scan)
    columns[1:1] = [
        Column(name, [_scan_cell(entry.scan.get(name, "")) for entry in entries]) for name in scanned
    ]
    return [column for column in columns if any(cell.text for cell in column.cells)]


def _cell(values: dict[str, Any], name: str) -> Cell:
    if (value := values.get(name)) is None:
        return Cell("")
    error = values.get(f"{name}_error")
    text = with_error(100 * value, 100 * error) if name == "crosstalk" and error else _COLUMNS[name][1](value)
    return Cell(text, None if isinstance(value, str) else float(value))


def _scan_cell(value: str | float) -> Cell:
    return Cell(value) if isinstance(value, str) else Cell(f"{value:g}", float(value))
