"""`kelpiex demo`."""

from pathlib import Path

import click

from kelpiex._cli.commands.reprocess import reprocess
from kelpiex._cli.options import usage_errors


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def demo(folder: Path) -> None:
    """Simulate a small campaign in DIR/raw (550 MB), calibrate, and reprocess it into DIR/results.

    \b
    Example:
      kelpiex demo demo
    """
    import kelpiex as kx
    from kelpiex._tools.demo import make_campaign

    folder = folder.expanduser()
    raw, results = folder / "raw", folder / "results"
    click.echo(f"All data of this demo is simulated. Its raw files go to {click.format_filename(raw)}.")
    with usage_errors():
        make_campaign(folder)
    arguments = [f"--out={results}", f"--recipe={folder / 'recipe.toml'}", "--", str(raw)]
    with reprocess.make_context("kelpiex reprocess", arguments) as context:
        reprocess.invoke(context)
    click.echo(f"Open the report on this simulated campaign: {click.format_filename(kx.report(results))}")
