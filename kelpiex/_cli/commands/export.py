from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import direction_option, parse_pixels, run_options, salvage_option, usage_errors
from kelpiex._util.errors import KelpieError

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
    import kelpiex as kx
    from kelpiex._camera.settings import Options
    from kelpiex._dataset.masks import sensor_mask
    from kelpiex._events.export import export_run, writer_for
    from kelpiex._util.progress import progress_bar

    with usage_errors():
        Options.of(**keywords)
        writer_for(out)
        if out.exists() and not overwrite:
            raise KelpieError(f"{out} exists. Choose another --out, or pass --overwrite.")
        if out.exists() and any(each and out.samefile(each) for each in (src, calibration)):
            raise KelpieError(f"{out} is an input of this command, and is left alone. Choose another --out.")
        left_out = [*masks, *([] if pixels is None else [~sensor_mask(pixels)[0]])]
    ds = kx.open_run(src, **keywords)
    for each in left_out:
        ds = kx.mask_pixels(ds, each)
    if left_out and ds.masked.all():
        raise click.UsageError("No pixel is left to export. Choose other --pixels, or another --mask.")
    times = kx.load_calibration(calibration) if calibration else None
    with progress_bar("Exporting", ds.sizes["frame"], "frame", unit_scale=True) as bar:
        n_rows = export_run(
            ds, out, calibration=times, overwrite=overwrite, compress=compress, on_frames=bar.update
        )
    click.echo(f"Wrote {n_rows:,} rows from {ds.sizes['frame']:,} frames to {out}.")
