"""Flags that several commands share."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from kelpiex._util.errors import KelpieError
from kelpiex._util.units import parse_seconds


@contextmanager
def usage_errors() -> Iterator[None]:
    """For checking what the user typed, as opposed to their data: exit status 2."""
    try:
        yield
    except KelpieError as error:
        raise click.UsageError(str(error)) from error


def expanded(argument: str) -> list[str]:
    """What Windows' shells leave to a program. Unlike in Click, `run[1]` is a name and no pattern."""
    argument = os.path.expandvars(os.path.expanduser(argument))
    return sorted(glob.glob(argument.replace("[", "[[]"), recursive=True)) or [argument]


class Seconds(click.ParamType):
    name = "time"

    def __init__(self, *, period: bool = False) -> None:
        self.period = period

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_seconds(value, period=self.period) if isinstance(value, str) else float(value)
        except KelpieError as error:
            self.fail(str(error), param, ctx)


def run_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags that stand for the keywords of `open_run`, under the keywords' names."""
    options = [
        click.option(
            "--program", metavar="NAME", help="Only runs of this program; also what untagged files hold."
        ),
        click.option("--prefix", help="Only runs whose file names have this prefix."),
        click.option("--read-as", metavar="NAME", help="The program that the files really hold."),
        click.option("--nframes", type=int, help="Frames in each file."),
        click.option("--shutter", "shutter_s", type=Seconds(), help="Open shutter time, such as 200ns."),
        click.option("--frame-period", "frame_period_s", type=Seconds(period=True), help="Such as 9.7us."),
        click.option("--clock", "clock_period_s", type=Seconds(period=True), help="Such as 10MHz or 100ns."),
        click.option(
            "--header/--no-header", default=None, help="Require file headers, or read plain frames."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def salvage_option(command: Callable[..., Any]) -> Callable[..., Any]:
    return click.option(
        "--salvage",
        "errors",
        is_flag=True,
        callback=lambda ctx, param, value: "salvage" if value else "raise",
        help="Keep the whole frames of damaged files.",
    )(command)
