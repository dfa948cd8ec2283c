import json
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
    from kelpiex._camera.settings import Options
    from kelpiex._dataset.masks import sensor_mask
    from kelpiex._measurements.quality.quality import worst
    from kelpiex._tools.check import check_path

    with usage_errors():
        options = Options.of(**keywords)
        for mask in masks:
            sensor_mask(mask)
    report = []
    for name, findings in check_path(path, options, masks):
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
