from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import direction_option, parse_pixels, run_options, salvage_option, usage_errors
from kelpiex._cli.table import print_table, printable
from kelpiex._util.errors import warn


@click.command()
@click.argument("flat")
@click.option(
    "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file to write."
)
@click.option("--model", type=click.Choice(["taps", "dense"], False), default="taps", help="Default: taps.")
@click.option(
    "--order",
    type=click.Choice(["reference", "linear"], False),
    help="The order of the codes. Default: the one that the data favours.",
)
@click.option("--pairs", metavar="RUN", help="Take delays from this run of photon pairs.")
@click.option(
    "--a", multiple=True, callback=parse_pixels, metavar="PIXELS", help='Its group A, as "8,8 8,9".'
)
@click.option(
    "--b", multiple=True, callback=parse_pixels, metavar="PIXELS", help="Its group B. Default: search."
)
@click.option(
    "--laser", metavar="RUN", help="Take delays from this run of a laser that is locked to the clock."
)
@click.option("--crosstalk", is_flag=True, help="Take delays from neighbours' cross-talk in FLAT.")
@run_options
@direction_option
@salvage_option
@click.option("--overwrite", is_flag=True, help="Replace the file if it is there.")
def calibrate(
    flat: str,
    out: Path,
    model: str,
    order: str | None,
    pairs: str | None,
    a: Any,
    b: Any,
    laser: str | None,
    crosstalk: bool,
    overwrite: bool,
    **keywords: Any,
) -> None:
    """Calibrate the TDCs from FLAT, a run under dim, steady light, for `reprocess --calibration`.

    FLAT and RUN are folders of one run, or patterns such as "raw/laser_ORT*.bin". --clock, --header,
    --time-reversed and --salvage hold for both; the other settings are those of FLAT.

    \b
    Example:
      kelpiex calibrate raw/flat --clock 10MHz --laser raw/laser --out tdc.h5
    """
    import kelpiex as kx
    from kelpiex._camera.settings import Options
    from kelpiex._hdf5.publish import refuse_existing
    from kelpiex._schema.provenance import Provenance
    from kelpiex._tools.calibrate_runs import Source, calibration_of

    if sum(map(bool, (pairs, laser, crosstalk))) > 1:
        raise click.UsageError("Delays come from one of --pairs, --laser and --crosstalk. Choose one.")
    if (a or b) and not (a and b and pairs):
        raise click.UsageError("--a and --b name the two groups of --pairs. Give all three.")
    with usage_errors():
        Options.of(**keywords)
    refuse_existing(out, overwrite=overwrite)
    delays: Source | None = "pairs" if pairs else "laser" if laser else "crosstalk" if crosstalk else None
    calibration = calibration_of(flat, keywords, model, order, delays, pairs or laser, a, b)
    kx.save(out, calibration, overwrite=overwrite)

    rows = [("pixels calibrated", f"{int((~calibration.dead).sum()):,}")]
    if "lap" in calibration:
        rows.append(("lap", f"{calibration.lap.mean():.1f} ps, {calibration.lap.std():.1f} ps rms"))
    rows.append(
        ("code order", f"{calibration.order.item()}; the data favours: {calibration.favoured_order.item()}")
    )
    if "delay" in calibration:
        spread = (
            f"{calibration.delay.std():.0f} ps rms, median error {calibration.delay_error.median():.1f} ps"
        )
        rows.append(("delays", f"{int(calibration.delay.count()):,} pixels, {spread}"))
    print_table(("figure", "value"), rows, title=f"Wrote {out}")
    for note in calibration.notes.splitlines():
        click.echo(printable(note))
    for source in Provenance.of(calibration).inputs:
        if source.verdict:
            warn(f"Whatever uses this calibration is in doubt, since it rests on {source}.")
