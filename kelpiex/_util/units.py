"""Times as people type them: `200ns`, `9.7 us`, or a clock's `10MHz`."""

import re
from decimal import Decimal

from kelpiex._util.errors import KelpieError

_TIMES = {"s": 0, "ms": -3, "us": -6, "µs": -6, "μs": -6, "ns": -9, "ps": -12}
_FREQUENCIES = {"hz": 0, "khz": 3, "mhz": 6, "ghz": 9}
_QUANTITY = re.compile(r"\s*([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(e[+-]?[0-9]{1,2})?\s*([^\d\s]*)\s*")


def parse_seconds(text: str, *, period: bool = False) -> float:
    """A time with its unit. A `period` may be given as its frequency instead."""
    if match := _QUANTITY.fullmatch(text.lower()):
        # Decimal, so that 200ns is exactly the 2e-7 of metadata.json.
        number, unit = Decimal(match[1] + (match[2] or "")), match[3]
        if unit in _TIMES or (not unit and not number):
            return float(number.scaleb(_TIMES.get(unit, 0)))
        if period and number and unit in _FREQUENCIES:
            return float(1 / number.scaleb(_FREQUENCIES[unit]))
    example = "100ns or 10MHz" if period else "200ns or 9.7us"
    raise KelpieError(
        f"{text!r} is not a time. Write a number with a decimal point and a unit, such as {example}."
    )


def format_seconds(value: float) -> str:
    unit = next((unit for unit in ("s", "ms", "us", "ns") if value >= 10.0 ** _TIMES[unit]), "ps")
    return f"{value / 10.0 ** _TIMES[unit]:.4g} {unit}"
