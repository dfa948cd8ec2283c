"""Loads the measurements of a user's own module."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kelpiex._engine.kind import Kind
from kelpiex._engine.snapshot import Snapshot, is_users_file
from kelpiex._engine.user_measurement import Measurement
from kelpiex._util.errors import KelpieError


class OwnAnalysis(NamedTuple):
    module: str
    function: str
    folders: tuple[Path, ...]  # searched before the installed modules
    snapshot: Any = None  # of a measurement that was given itself, and not by its name

    def __str__(self) -> str:
        return f"{self.module}:{self.function}"


def load(own: OwnAnalysis) -> tuple[Kind, Snapshot]:
    """The kind of a user's measurement, and the measurement as it is now."""
    if own.snapshot:
        return own.snapshot.copy().kind, own.snapshot
    with _importing_from(own.folders):
        module = _module_of(own)
        measurement = getattr(module, own.function, None)
        if not isinstance(measurement, Measurement):
            raise KelpieError(
                f"{getattr(module, '__file__', None) or own.module} has no measurement {own.function}. "
                "Define a function of that name there, under @kx.measurement."
            )
        return measurement.kind, Snapshot.of(measurement, [own.module.partition(".")[0]])


def imported(own: OwnAnalysis) -> Any:
    """A plain function of a user's module."""
    with _importing_from(own.folders):
        if not callable(function := getattr(_module_of(own), own.function, None)):
            raise KelpieError(f"{own.module} has no function {own.function}. Define it there.")
        return function


def _module_of(own: OwnAnalysis) -> Any:
    try:
        return importlib.import_module(own.module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{own.module}.".startswith(f"{error.name}."):
            raise KelpieError(
                f"Cannot run {own}: there is no {own.module}.py in {' or '.join(map(str, own.folders))}, "
                "and no such module is installed. Put it beside the recipe."
            ) from None
        raise KelpieError(f"Cannot run {own}: importing it raised {described(error)}. Correct it.") from error


@contextmanager
def _importing_from(folders: tuple[Path, ...]) -> Iterator[None]:
    """The modules that are found there are forgotten afterwards, so the next campaign reads them anew."""
    path, before, no_bytecode = list(sys.path), set(sys.modules), sys.dont_write_bytecode
    # The recipe may lie among the raw files, where we write nothing.
    sys.path[:0], sys.dont_write_bytecode = map(str, folders), True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # A package that was there before is not the recipe's, even in its folder, as kelpiex in a clone.
        local = {top for top in set(sys.modules) - before if _lies_in(folders, top)}
        for name in [name for name in list(sys.modules) if name.partition(".")[0] in local]:
            del sys.modules[name]
        sys.path[:], sys.dont_write_bytecode = path, no_bytecode


def _lies_in(folders: tuple[Path, ...], top: str) -> bool:
    """Whether a module lies directly in one of them. An environment's packages may lie further down."""
    module = sys.modules.get(top)
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    return any(Path(place).parent in folders and Path(place).stem == top for place in places)


def described(error: BaseException) -> str:
    """The error, with the last line of a user's code that it passed, which a traceback would have shown."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users_file(frame.filename)] or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else place}"
