"""Loads the measurements of a user's own module."""

import hashlib
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from kelpiex._engine.kind import Kind
from kelpiex._util.errors import KelpieError

# The modules that were found beside a recipe, and are not installed.
_local: dict[str, ModuleType] = {}


class OwnAnalysis(NamedTuple):
    module: str
    function: str
    folders: tuple[Path, ...]  # searched before the installed modules

    def __str__(self) -> str:
        return f"{self.module}:{self.function}"


class Modules:
    """Those of one campaign."""

    def __init__(self) -> None:
        self._loaded: dict[str, ModuleType] = {}
        self._kinds: dict[tuple[str, str], Kind] = {}
        self._sources = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Changes when their code is edited."""
        return self._sources.hexdigest()[:16]

    def kind_of(self, own: OwnAnalysis) -> Kind:
        if own.module not in self._loaded:
            if not self._loaded:
                hide_local_modules()  # an earlier campaign of this process may have had others
            self._loaded[own.module] = module = _imported(own)
            for each in (module, *_local.values()):
                if (path := getattr(each, "__file__", None)) and Path(path).is_file():
                    self._sources.update(Path(path).read_bytes())
        module = self._loaded[own.module]
        kind = getattr(getattr(module, own.function, None), "kind", None)
        if not isinstance(kind, Kind):
            raise KelpieError(
                f"{getattr(module, '__file__', None) or own.module} has no measurement {own.function}. "
                "Define a function of that name there, under @kx.measurement."
            )
        return self._kinds.setdefault(own[:2], kind)


def hide_local_modules() -> None:
    """Workers cannot import them. What cannot be imported here either, Dask sends with its code."""
    while _local:
        sys.modules.pop(_local.popitem()[0], None)


def _imported(own: OwnAnalysis) -> ModuleType:
    path, before, no_bytecode = list(sys.path), set(sys.modules), sys.dont_write_bytecode
    # The recipe may lie among the raw files, where we write nothing.
    sys.path[:0], sys.dont_write_bytecode = map(str, own.folders), True
    importlib.invalidate_caches()
    try:
        return importlib.import_module(own.module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{own.module}.".startswith(f"{error.name}."):
            raise KelpieError(
                f"Cannot run {own}: there is no {own.module}.py in {' or '.join(map(str, own.folders))}, "
                "and no such module is installed. Put it beside the recipe."
            ) from None
        raise KelpieError(f"Cannot run {own}: importing it raised {described(error)}. Correct it.") from error
    finally:
        sys.path[:], sys.dont_write_bytecode = path, no_bytecode
        for name in sorted(set(sys.modules) - before):  # their digest must not depend on the process
            # A package that was there before is not the recipe's, even in its folder, as kelpiex in a clone.
            top = name.partition(".")[0]
            if (top not in before or top in _local) and _lies_in(own.folders, top):
                _local[name] = sys.modules[name]


def _lies_in(folders: tuple[Path, ...], top: str) -> bool:
    """Directly: an environment's packages may lie further down in the same folder."""
    module = sys.modules.get(top)
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    return any(Path(place).parent in folders and Path(place).stem == top for place in places)


def described(error: BaseException) -> str:
    """With the last line of a user's code that it passed, which a traceback would have shown."""
    files = {getattr(module, "__file__", None) for module in _local.values()}
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename in files] or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else place}"
