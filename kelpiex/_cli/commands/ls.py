import os
from typing import Any

import click

from kelpiex._cli.table import print_table
from kelpiex._util.errors import KelpieError
from kelpiex._util.units import format_seconds

_SETTINGS = {
    "nframes": "{:,}".format,
    "shutter_s": format_seconds,
    "frame_period_s": format_seconds,
    "clock_period_s": format_seconds,
    "bias_voltage_v": "{:g} V".format,
    "run_number": str,
}


@click.command()
@click.argument("root", type=click.Path(exists=True, file_okay=False))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every column of kx.find_runs.")
def ls(root: str, as_json: bool) -> None:
    """List the runs under ROOT, with each setting and where it came from.

    \b
    Example:
      kelpiex ls demo/raw
    """
    from kelpiex._dataset.find_runs import find_runs
    from kelpiex._util.limits import readable_size
    from kelpiex._util.paths import absolute

    runs = find_runs(root)
    if runs.empty:
        raise KelpieError(f"{root} holds no raw .bin files. Check the path.")
    if as_json:
        click.echo(runs.to_json(orient="records", date_format="iso", double_precision=15, indent=2))
    else:
        rows = [
            (
                os.path.relpath(run["folder"], absolute(root)),
                run["prefix"],
                f"{run['program']} ({run['program_source'] or 'file name'})" if run["program"] else "unknown",
                run["n_files"],
                f"{run['n_frames']:,}" if run["n_frames"] else "",
                readable_size(run["size_bytes"]),
                _settings(run),
            )
            for run in runs.astype(object).where(runs.notna(), None).to_dict("records")
        ]
        print_table(("folder", "prefix", "program", "files", "frames", "size", "settings"), rows)
        for label, column in (("Warning", "notes"), ("Error", "error")):
            for line in dict.fromkeys(line for text in runs[column] for line in text.splitlines()):
                click.echo(f"{label}: {line}", err=True)
    raise SystemExit(int((runs["error"] != "").any()))


def _settings(run: dict[Any, Any]) -> str:
    by_source: dict[str, list[str]] = {}
    for name, shown in _SETTINGS.items():
        if run[name] is not None and run[f"{name}_source"]:
            label = name.removesuffix("_s").removesuffix("_voltage_v").replace("_", " ")
            by_source.setdefault(run[f"{name}_source"], []).append(f"{label} {shown(run[name])}")  # type: ignore[operator]
    parts = [f"{', '.join(values)} ({source})" for source, values in by_source.items()]
    parts += [f"chip_config {run['chip_config']}"] if run["chip_config"] is not None else []
    return "; ".join(parts + ([f"firmware {run['firmware']}"] if run["firmware"] else []))
