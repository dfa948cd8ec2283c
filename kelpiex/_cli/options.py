"""Defines the flags that several commands share, and parses what is typed after them."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import click

from kelpiex._util import units
from kelpiex._util.errors import KelpieError


@contextmanager
def usage_errors() -> Iterator[None]:
    """Gives exit status 2 to an error in what the user typed, as opposed to one in their data."""
    try:
        yield
    except KelpieError as error:
        raise click.UsageError(str(error)) from error


def expanded(argument: str) -> list[str]:
    """Expands ~, variables and wildcards, which Windows' shells do not. `run[1]` stays a plain name."""
    argument = os.path.expandvars(os.path.expanduser(argument))
    return sorted(glob.glob(argument.replace("[", "[[]"), recursive=True)) or [argument]


class Seconds(click.ParamType):
    """A time with its unit. A `period` may also be given as a frequency."""

    name = "time"

    def __init__(self, *, period: bool = False) -> None:
        self.period = period

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return units.parse_seconds(value, period=self.period) if isinstance(value, str) else float(value)
        except KelpieError as error:
            self.fail(str(error), param, ctx)


def parse_pixels(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
    """The callback of a flag that takes a group of pixels, and may be repeated."""
    try:
        return units.parse_pixels(" ".join(texts)) if texts else None
    except KelpieError as error:
        raise click.BadParameter(str(error)) from None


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


def direction_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """For the commands that turn codes into times."""
    return click.option("--time-reversed", is_flag=True, help="A larger code is an earlier photon.")(command)


def salvage_option(command: Callable[..., Any]) -> Callable[..., Any]:
    return click.option(
        "--salvage",
        "errors",
        is_flag=True,
        callback=lambda ctx, param, value: "salvage" if value else "raise",
        help="Keep the whole frames of damaged files.",
    )(command)


def refuse_repeated(command: click.Command, name: str, arguments: list[str], parent: click.Context) -> None:
    """Refuses a flag that is given two values, of which Click would silently keep the last."""
    single = {
        option.name: option
        for option in command.params
        if isinstance(option, click.Option) and _single(option)
    }
    collecting = copy(command)
    collecting.params = [copy(parameter) for parameter in command.params]
    for parameter in collecting.params:
        parameter.multiple = parameter.multiple or parameter.name in single
    ctx = click.Context(command, parent, name, resilient_parsing=True)
    given, _, _ = collecting.make_parser(ctx).parse_args(list(arguments))
    for key, option in single.items():
        typed = given.get(key or "")
        if isinstance(typed, list) and len(typed) > 1:
            first, *others = (option.type(value, option, ctx) for value in typed)
            if any(other != first for other in others):
                values = "" if option.is_flag else f" ({', '.join(map(str, typed))})"
                flags = " or ".join(option.opts + option.secondary_opts)
                raise click.UsageError(f"{flags} is given different values{values}. Give it once.", ctx)


def _single(option: click.Option) -> bool:
    return not option.multiple and not option.count and option.nargs == 1
