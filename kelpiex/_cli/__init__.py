"""The `kelpiex` command. Exit status: 0 when all is well, 1 for problems in the data, 2 for usage."""

import atexit
import ctypes
import gc
import io
import os
import pkgutil
import platform
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from kelpiex._cli import commands
from kelpiex._cli.options import expanded, refuse_repeated
from kelpiex._util.address_space import require_address_space
from kelpiex._util.errors import KelpieError, KelpieWarning
from kelpiex._util.interrupts import signals_as_ctrl_c
from kelpiex._util.version import __version__

INTERRUPTED = 130
# M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX of mallopt(3): a run reuses the arrays of the last one.
_MALLOC_OPTIONS = {-1: 2**27, -3: 2**25, -8: 1}


class _Commands(click.Group):
    def main(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # redirected, Windows would use a code page
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        if args is None:  # this process and its workers are ours to configure, before Dask is imported
            os.environ["DASK_ARRAY__QUERY_PLANNING"] = "False"
            _keep_memory()
        if args is None and os.name == "nt":
            args = [each for argument in sys.argv[1:] for each in expanded(argument)]
        return super().main(args, *more, **options)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if name and command and not ctx.resilient_parsing:
            refuse_repeated(command, name, arguments, ctx)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("default", KelpieWarning)
            warnings.showwarning = _show_warning
            try:
                require_address_space()
                with signals_as_ctrl_c():
                    return super().invoke(ctx)
            except KelpieError as error:
                raise click.ClickException(str(error)) from error
            except KeyboardInterrupt:
                with suppress(OSError):  # after a hang-up, the terminal is gone
                    click.echo("Interrupted.", err=True)
                ctx.exit(INTERRUPTED)


def _keep_memory() -> None:
    """Spares the search for garbage among the libraries' objects, and the clearing of fresh pages."""
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    atexit.register(gc.collect)  # this runs first; Python's own exit would collect several times
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__)
def main() -> None:
    """Analyse the raw files of the Kelpie SPAD camera.

    \b
    Example:
      kelpiex demo demo
    """


for _module in pkgutil.iter_modules(commands.__path__):
    main.add_command(getattr(import_module(f"{commands.__name__}.{_module.name}"), _module.name))
