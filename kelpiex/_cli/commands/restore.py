"""`kelpiex restore`."""

from pathlib import Path

import click

from kelpiex._cli.table import print_table
from kelpiex._cli.workers import say


@click.command()
@click.argument("src", type=click.Path(exists=True, path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="For the files.")
def restore(src: Path, out: Path) -> None:
    """Give back the raw files of the archives at SRC, byte for byte, with their names and times.

    No raw file is overwritten. Of a damaged archive, the sound files are restored and the lost ones
    named. Run the command again to go on after an interruption.

    \b
    Example:
      kelpiex restore archive --out raw
    """
    from kelpiex._tools.archive.restore import restore_all

    rows = restore_all(src, out, say)
    print_table(("archive", "status", "files written", "already there"), rows)
    raise SystemExit(int(any(row[1] == "failed" for row in rows)))
