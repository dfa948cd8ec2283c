"""`kelpiex report`"""

import warnings
from pathlib import Path

import click

from kelpiex._util.errors import KelpieWarning


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page to write. [default: DIR/report.html]",
)
def report(folder: Path, out: Path | None) -> None:
    """Write one HTML page on the results in DIR.

    The page has a table of the runs and each run's checks and figures, and needs no other file.
    A .h5 file that cannot be read is named on it, and the exit status is then 1.

    \b
    Example:
      kelpiex report demo/results
    """
    import kelpiex as kx

    with warnings.catch_warnings(record=True) as caught:
        path = kx.report(folder, out=out)
    for each in caught:
        warnings.showwarning(each.message, each.category, each.filename, each.lineno)
    click.echo(path)
    if any(each.category is KelpieWarning for each in caught):
        raise click.exceptions.Exit(1)
