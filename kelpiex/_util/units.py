"""Parses and formats times and pixels as people type them: `200ns`, `10MHz`, `8-9,8-9`."""

import re
from decimal import Decimal
from itertools import product

from kelpiex._util.errors import KelpieError

_TIMES = {"s": 0, "ms": -3, "us": -6, "µs": -6, "μs": -6, "ns": -9, "ps": -12}
_FREQUENCIES = {"hz": 0, "khz": 3, "mhz": 6, "ghz": 9}
_QUANTITY = re.compile(r"([+-]?(?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20}))(e[+-]?[0-9]{1,2})?\s*([^\d\s]*)")
_BLOCK = re.compile(r"([0-9]{1,2})(?:-([0-9]{1,2}))?,([0-9]{1,2})(?:-([0-9]{1,2}))?")
# Word processors and papers put these for a hyphen.
_DASHES = str.maketrans("\N{EN DASH}\N{MINUS SIGN}", "--")


def parse_seconds(text: str, *, period: bool = False) -> float:
    """Parses a time with its unit. A `period` may be given as its frequency instead."""
    if match := _QUANTITY.fullmatch(text.translate(_DASHES).strip().lower()):
        # Decimal, so that 200ns is exactly the 2e-7 of metadata.json.
        number, unit = Decimal(match[1] + (match[2] or "")), match[3]
        if period and number < 0:
            raise KelpieError(f"{text!r} is negative. Give a period such as 100ns or 10MHz.")
        if unit in _TIMES or (not unit and not number):
            return float(number.scaleb(_TIMES.get(unit, 0)))
        if period and number > 0 and unit in _FREQUENCIES:
            return float(1 / number.scaleb(_FREQUENCIES[unit]))
    example = "100ns or 10MHz" if period else "200ns or 9.7us"
    raise KelpieError(
        f"{text!r} is not a time. Write a number with a decimal point and a unit, such as {example}."
    )


def parse_pixels(text: str) -> list[tuple[int, int]]:
    """Parses pixels such as `8,8 8,9` and blocks such as `21-23,21-23`, row by row and each pixel once."""
    pixels: dict[tuple[int, int], None] = {}
    closed_up = re.sub(r" ?([,-]) ?", r"\1", " ".join(text.translate(_DASHES).split()))
    for word in closed_up.replace(";", " ").split():
        ends = _BLOCK.fullmatch(word)
        spans = [range(int(ends[i]), int(ends[i + 1] or ends[i]) + 1) for i in (1, 3)] if ends else []
        if not spans or not all(spans):
            raise KelpieError(f"{word!r} is no pixel. Write ROW,COL as 8,9, or a block as 8-9,20-22.")
        pixels |= dict.fromkeys(product(spans[0], spans[1]))
    return list(pixels)


def names_pixels(text: str) -> bool:
    """Tells pixels, mistyped or not, from the path of a mask."""
    return "," in text and not re.search(r"[^0-9\s,;-]", text.translate(_DASHES))


def format_pixels(pixels: list[tuple[int, int]]) -> str:
    """Returns text that `parse_pixels` reads as the same pixels in sorted order."""
    blocks: list[list[int]] = []  # the first and last row, and the first and last column
    for row, col in sorted(set(pixels)):
        if blocks and blocks[-1][0] == row and blocks[-1][3] == col - 1:
            blocks[-1][3] = col
        else:
            blocks.append([row, row, col, col])
    for n in range(len(blocks) - 1, 0, -1):
        if blocks[n][0] == blocks[n - 1][1] + 1 and blocks[n][2:] == blocks[n - 1][2:]:
            blocks[n - 1][1] = blocks.pop(n)[1]
    return " ".join(
        ",".join(f"{low}" if low == high else f"{low}-{high}" for low, high in (block[:2], block[2:]))
        for block in blocks
    )


def format_seconds(value: float) -> str:
    unit = next((unit for unit in ("s", "ms", "us", "ns") if value >= 10.0 ** _TIMES[unit]), "ps")
    return f"{value / 10.0 ** _TIMES[unit]:.4g} {unit}"
