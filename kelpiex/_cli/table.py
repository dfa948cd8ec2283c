"""Prints tables on stdout."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import click
import wcwidth

_COLOURS = {"pass": "green", "done": "green", "warn": "yellow", "fail": "red", "failed": "red"}
_GAP = "  "


def printable(text: object) -> str:
    """Escapes control characters, so that a file's name cannot send commands to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(text))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    table = [[printable(cell).split("\n") for cell in row] for row in (columns, *rows)]
    widths = [
        max(wcwidth.width(line) for cell in column for line in cell) for column in zip(*table, strict=True)
    ]
    # In a log or a pipe nothing is wrapped, so that a name can be searched for.
    if sys.stdout.isatty():
        room = max(shutil.get_terminal_size().columns - len(_GAP) * (len(widths) - 1), 2 * len(widths))
        while sum(widths) > room:
            widths[widths.index(max(widths))] -= 1

    if title:
        click.secho(printable(title), bold=True)
    for number, row in enumerate(table):
        for parts in zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            line = _GAP.join(map(_padded, parts, widths)).rstrip()
            click.secho(line, bold=number == 0)


def _wrapped(lines: list[str], width: int) -> list[str]:
    return [
        part
        for line in lines
        for part in ([line] if wcwidth.width(line) <= width else wcwidth.wrap(line, width))
    ]


def _padded(text: str, width: int) -> str:
    return wcwidth.ljust(click.style(text, _COLOURS[text]) if text in _COLOURS else text, width)
