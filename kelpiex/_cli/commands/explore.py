"""`kelpiex explore`"""

from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import (
    Seconds,
    direction_option,
    parse_pixels,
    run_options,
    salvage_option,
    usage_errors,
)

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--a", multiple=True, callback=parse_pixels, metavar="PIXELS", help='Region A, as "8-9,8-9".')
@click.option("--b", multiple=True, callback=parse_pixels, metavar="PIXELS", help="Region B.")
@click.option("--mask", "masks", multiple=True, type=_FILE, help="A JSON mask of pixels to leave out.")
@click.option("--calibration", type=_FILE, help="A TDC calibration, for the times.")
@click.option("--period", "period_s", type=Seconds(period=True), help="A laser's period, such as 80MHz.")
@run_options
@direction_option
@salvage_option
def explore(
    folder: Path,
    a: list[tuple[int, int]] | None,
    b: list[tuple[int, int]] | None,
    masks: tuple[Path, ...],
    calibration: Path | None,
    period_s: float | None,
    **keywords: Any,
) -> None:
    """Look at the run in FOLDER in a window, and drag regions, a gate and a range of files.

    When the window is closed, the Python script that repeats what it showed is printed.

    \b
    Example:
      kelpiex explore demo/raw/pairs --clock 10MHz
    """
    from matplotlib import pyplot

    import kelpiex as kx
    from kelpiex._camera.settings import Options

    with usage_errors():
        Options.of(**keywords)
    run = kx.open_run(folder, **keywords)
    for mask in masks:
        run = kx.mask_pixels(run, mask)
    explorer = kx.explore(run, a=a, b=b, calibration=calibration, period_s=period_s)
    try:
        if not explorer.is_interactive:
            raise click.ClickException("No window can be opened here. Without a screen, use kelpiex report.")
        pyplot.show()
    finally:
        explorer.close()
    click.echo(explorer.code, nl=False)
