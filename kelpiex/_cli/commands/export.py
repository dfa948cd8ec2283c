from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import direction_option, parse_pixels, run_options, salvage_option, usage_errors

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("src", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .parquet file, or a .h5 or .hdf5 file for Photon-HDF5.",
)
@click.option(
    "--pixels",
    multiple=True,
    callback=parse_pixels,
    metavar="PIXELS",
    help='Only these, as "8,8 8,9"; 21-23,21-23 is a block.',
)
@click.option("--mask", "masks", multiple=True, type=_FILE, help="A JSON mask of pixels to leave out.")
@click.option("--calibration", type=_FILE, help="A TDC calibration, for the times.")
@run_options
@direction_option
@salvage_option
@click.option("--compress", is_flag=True, help="Make the file smaller, which takes longer.")
@click.option("--overwrite", is_flag=True, help="Replace a file that is there.")
def export(
    src: Path,
    out: Path,
    pixels: list[tuple[int, int]] | None,
    masks: tuple[Path, ...],
    calibration: Path | None,
    compress: bool,
    overwrite: bool,
    **keywords: Any,
) -> None:
    """Write the hits of the run at SRC to one Parquet or Photon-HDF5 file.

    The file appears whole or not at all. SRC is never changed.

    \b
    Example:
      kelpiex export demo/raw/pairs --out photons.parquet
    """
    from kelpiex._camera.settings import Options
    from kelpiex._dataset.masks import sensor_mask
    from kelpiex._events.export import NoPixels, export_source, require_target

    with usage_errors():
        Options.of(**keywords)
        require_target(out, (src, calibration), overwrite=overwrite)
        chosen = None if pixels is None else sensor_mask(pixels)[0]
    try:
        n_rows, n_frames = export_source(
            src, out, keywords, chosen, masks, calibration, overwrite=overwrite, compress=compress
        )
    except NoPixels as error:
        raise click.UsageError(str(error)) from error
    click.echo(f"Wrote {n_rows:,} rows from {n_frames:,} frames to {out}.")
