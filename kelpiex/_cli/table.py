"""Tables on stdout."""

import sys
from collections.abc import Iterable, Sequence

_COLOURS = {"pass": "green", "done": "green", "warn": "yellow", "fail": "red", "failed": "red"}


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def as_text(cell: object) -> Text:
        # A file's name is neither markup nor a terminal's escape code.
        text = "".join(
            char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in str(cell)
        )
        return Text(text, _COLOURS.get(text, ""))

    # In a log or a pipe nothing is wrapped, so that a name can be searched for.
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(as_text, row))
    with console.capture() as captured:
        if title:
            console.print(as_text(title), style="bold")
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
