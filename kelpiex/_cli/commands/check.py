import json
import os
from itertools import chain
from typing import Any

import click

from kelpiex._cli.options import run_options, usage_errors
from kelpiex._cli.table import print_table


@click.command()
@click.argument("path", type=click.Path(exists=True))
@run_options
@click.option(
    "--mask",
    "masks",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="A JSON mask of pixels to leave out. Several add up.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def check(path: str, masks: tuple[str, ...], as_json: bool, **keywords: Any) -> None:
    """Report every problem in the raw data or archives at PATH, or validate one of our HDF5 files.

    The exit status is 1 if a check fails.

    \b
    Example:
      kelpiex check demo/raw/pairs --clock 10MHz
    """
    import h5py

    from kelpiex._archive.layout import OTHER_FILES
    from kelpiex._camera.names import is_archive_name
    from kelpiex._camera.settings import Options
    from kelpiex._dataset.masks import sensor_mask
    from kelpiex._measurements.quality.quality import worst
    from kelpiex._runs.source import find_listings
    from kelpiex._tools.check import check_other_files, check_run, check_stored

    with usage_errors():
        options = Options.of(**keywords)
        for mask in masks:
            sensor_mask(mask)
    is_hdf5 = os.path.isfile(path) and (path.lower().endswith((".h5", ".hdf5")) or h5py.is_hdf5(path))
    if is_hdf5 and (not is_archive_name(path) or os.path.basename(path) == OTHER_FILES):
        checked = iter([(path, check_stored(path))])
    else:
        listings = find_listings(path, options)
        runs = ((f"{each.folder}: {each}", check_run(each, options, masks)) for each in listings)
        checked = chain(runs, check_other_files(path))

    report = []
    for name, findings in checked:
        rows = [(check, verdict, message) for check, (verdict, message) in findings.items()]
        columns = ("check", "verdict", "message")
        overall = worst(verdict for _, verdict, _ in rows)
        report.append(
            {"name": name, "verdict": overall, "checks": [dict(zip(columns, r, strict=True)) for r in rows]}
        )
        if not as_json:
            print_table(columns, rows, title=f"{name}: {overall}")
            click.echo()
    if as_json:
        click.echo(json.dumps(report, indent=2))
    raise SystemExit(int(any(each["verdict"] == "fail" for each in report)))
