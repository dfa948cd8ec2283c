"""The headline values of a results file, with all that must be said beside them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kelpiex._report.figures import Group
from kelpiex._results.headlines import Column, headlines
from kelpiex._style.style import capitalised, short, with_error


class Value(NamedTuple):
    value: Any
    error: float
    column: Column
    topic: str  # the heading of the summary under which it stands
    meaning: str = ""
    qualifier: str = ""
    calibrated: bool = False
    needs_dark: bool = False

    @property
    def number(self) -> float | None:
        """In the units shown."""
        return self.value * (100 if self.column.percent else 1) if isinstance(self.value, float) else None

    @property
    def units(self) -> str:
        return "%" if self.column.percent else self.column.units or ""

    @property
    def text(self) -> str:
        if self.number is None:
            return str(self.value)
        error = self.error * (100 if self.column.percent else 1)
        is_count = self.number.is_integer() and abs(self.number) < 1e15
        return (
            with_error(self.number, error)
            if error > 0
            else f"{self.number:,.0f}"
            if is_count
            else short(self.number)
        )

    @property
    def text_with_units(self) -> str:
        return f"{self.text} {self.units.removeprefix('1') if self.units[:2] == '1/' else self.units}".strip()


def values_of(groups: Sequence[Group]) -> dict[str, Value]:
    """By the catalogue's column. An error is part of its value."""
    numbers, columns = headlines({group.name: group.result for group in groups})
    values = {}
    for name, kind, result, _ in groups:
        for column in headlines({name: result})[0]:
            is_error = column.endswith("_error") and column.removesuffix("_error") in columns
            if column not in numbers or is_error:
                continue
            error = numbers.get(f"{column}_error")
            value = Value(
                numbers[column], error if isinstance(error, float) else math.nan, columns[column], name
            )
            if kind:
                value = value._replace(
                    topic=kind.display.title or capitalised(kind.name.replace("_", " ")),
                    meaning=kind.display.headlines[column].meaning,
                    qualifier=kind.display.headlines[column].qualifier(result),
                    calibrated="calibration_id" in result.coords and bool(result["calibration_id"].item()),
                    needs_dark=kind.display.lighting == "dark",
                )
            values[column] = value
    return values
