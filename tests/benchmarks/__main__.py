import platform
import tempfile
from contextlib import ExitStack
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import click
from dask.system import CPU_COUNT

PARTS = (
    "speed",
    "scale",
    "ways",
    "events",
    "light",
    "watch",
    "campaign",
    "report",
    "short_runs",
    "scans",
    "archive",
    "imaging",
    "explore",
    "regressions",
)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--data", type=click.Path(path_type=Path), help="Keeps the simulated files (12 GB) here.")
@click.option("--files", default=100, show_default=True, help="Files of 10,000 frames in each run.")
@click.option("--rounds", default=3, show_default=True, help="How often each piece of work is done.")
@click.option(
    "--against",
    type=click.Path(exists=True, path_type=Path),
    help="A checkout with a .venv, for regressions and short_runs.",
)
@click.option("--row", "rows", multiple=True, help="Of regressions, only the rows with this in their label.")
def main(parts, data, files, rounds, against, rows):
    """Measure kelpiex beside dapkel and a bare read. The exit status is 1 if a target is missed."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("dapkel", "numpy", "xarray", "dask", "numba"))
    print(f"{CPU_COUNT} cores, {platform.machine()}, Python {platform.python_version()}, {versions}\n")
    with ExitStack() as stack:
        data = (data or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        met = [
            import_module(f"tests.benchmarks.{name}").report(data, files, rounds) for name in parts or PARTS
        ]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
