"""Copies a user's function, with all that it refers to, as it is at this moment.

cloudpickle does the serialising. Left to itself, it would store only the name of whatever can be imported,
and would resolve a copied class or Numba function to its original. Here all the user's own code is copied,
and only the code of installed packages is referred to by name.
"""

import builtins
import dis
import glob
import hashlib
import io
import marshal
import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import dask.array as da
import xarray as xr
from dask.base import tokenize

from kelpiex._compat.pickling import class_by_value, numba_parts, numba_rebuilt
from kelpiex._util.errors import KelpieError

# These are never the user's code, even where they run from a clone.
_LIBRARIES = {"cloudpickle", "dask", "distributed", "numba", "numpy", "pandas", "scipy", "xarray"}
_CACHED_FUNCTION = type(lru_cache(print))
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_IMMUTABLE_TYPE = 1 << 8  # the flag of types that are written in C
_FUNCTION_ATTRS = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")


@dataclass(frozen=True)
class Snapshot:
    """A serialised function. Its identity is the same in every process, and ignores comments and paths."""

    identity: str
    pickled: bytes = field(repr=False)

    @classmethod
    def of(cls, function: Any, own_packages: Collection[str] = ()) -> "Snapshot":
        """Serialises a function. `own_packages` count as the user's code even if they are installed."""
        try:
            identity = _Describer.identity_of(function, own_packages)
            _Copier(stream := io.BytesIO(), own_packages).dump(function)
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise KelpieError(
                f"Cannot copy {getattr(function, '__name__', 'the function')} with all that it refers to: "
                f"{error}. Let it refer to data, and not to an open file, a generator or a connection."
            ) from error
        return cls(identity, stream.getvalue())

    def copy(self) -> Any:
        """Returns a new copy, which shares nothing that can change with the original or with other copies."""
        return pickle.loads(self.pickled)


@cache
def is_users_file(path: str) -> bool:
    """Tests for Python source that belongs neither to Python, an installed package nor kelpiex."""
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    libraries.append(str(Path(__file__).parents[1]))
    file = Path(path).resolve()
    top_levels = file, *file.parents  # one of them is its package, if pip has put that in another folder
    return (
        file.suffix == ".py"
        and {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        and not any(any(each.parent.glob(f"{glob.escape(each.stem)}-*.dist-info")) for each in top_levels)
        and not any(
            file.is_relative_to(Path(folder).resolve())
            for folder in libraries
            if Path(folder) != Path(sys.prefix)  # Windows lists the prefix itself
        )
    )


class _Globals:
    """Stands for the copy of a module, which the copies of its functions share as their globals."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        return ModuleType, (self.name,)


class _Copier(cloudpickle.Pickler):
    def __init__(self, stream: Any, own_packages: Collection[str]) -> None:
        super().__init__(stream)
        self.own_packages = own_packages
        self._globals: dict[int, _Globals] = {}
        self._cells: dict[int, _Cell] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType) and (self._is_own(obj.__globals__) or self._has_own_module(obj)):
            return self._function(obj)
        if isinstance(obj, ModuleType) and self._is_own(vars(obj)):
            members = {k: v for k, v in vars(obj).items() if not k.startswith("__") and _can_be_copied(v)}
            return _same, (self._globals_for(vars(obj)),), members
        if isinstance(obj, type) and self._has_own_module(obj):
            return self._class(obj)
        if isinstance(obj, _CACHED_FUNCTION) and self._has_own_module(obj):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if (parts := numba_parts(obj)) and self._has_own_module(getattr(obj, "py_func", obj)):
            return self._compiled(obj, *parts)
        if isinstance(obj, cached_property):
            return cached_property, (obj.func,), {"attrname": obj.attrname}
        if type(obj) in _LOCKS:
            return _new_lock, (_LOCKS[type(obj)] is threading.RLock,)
        return super().reducer_override(obj)

    def _is_own(self, namespace: dict[str, Any]) -> bool:
        name = str(namespace.get("__name__"))
        if name == "__main__" or name.partition(".")[0] in self.own_packages:
            return True
        if name.partition(".")[0] in _LIBRARIES:
            return False
        if file := namespace.get("__file__"):
            return is_users_file(file)
        if folders := namespace.get("__path__"):  # a package without an __init__.py
            return any(is_users_file(f"{folder}/__init__.py") for folder in folders)
        return getattr(sys.modules.get(name), "__dict__", None) is not namespace  # made on the fly, or a copy

    def _has_own_module(self, obj: Any) -> bool:
        name = getattr(obj, "__module__", None)
        if name in sys.modules:
            return self._is_own(vars(sys.modules[name]))
        return not isinstance(obj, type) or not obj.__flags__ & _IMMUTABLE_TYPE

    def _globals_for(self, namespace: dict[str, Any]) -> _Globals:
        return self._globals.setdefault(id(namespace), _Globals(str(namespace.get("__name__"))))

    def _function(self, function: FunctionType) -> Any:
        namespace, steps = function.__globals__, list(_instructions(function.__code__))
        names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        state = (
            {name: namespace[name] for name in names if name in namespace},
            dict(self._own_imports(steps, namespace)),
            {name: getattr(function, name) for name in _FUNCTION_ATTRS},
            [_contents(cell) for cell in function.__closure__ or ()],
        )
        cells = tuple(self._cells.setdefault(id(cell), _Cell()) for cell in function.__closure__ or ())
        arguments = self._code(function.__code__), self._globals_for(namespace), cells
        return _empty_function, arguments, state, None, None, _fill_function

    def _own_imports(self, steps: list[dis.Instruction], namespace: dict[str, Any]) -> Iterator[Any]:
        """Yields the user's modules that a function imports in its body, by the arguments of that import."""
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            key = step.argval, members.argval, level.argval
            if isinstance(importer := namespace["__builtins__"], _Builtins) and key in importer.modules:
                yield key, importer.modules[key]
            elif level.argval or self._names_own_module(step.argval.partition(".")[0]):
                with suppress(ImportError):  # the function may expect that
                    yield key, __import__(step.argval, namespace, None, members.argval, level.argval)

    def _names_own_module(self, name: str) -> bool:
        if name in sys.modules:
            return self._is_own(vars(sys.modules[name]))
        return bool((spec := find_spec(name)) and is_users_file(spec.origin or ""))

    def _code(self, code: CodeType) -> Any:
        return marshal.dumps(code)  # this keeps the file and the lines, for error messages

    def _class(self, cls: type) -> Any:
        # These are compared and caught by identity, so a copy must be the original where that exists.
        return class_by_value(cls, distinct=not issubclass(cls, Enum | BaseException))

    def _compiled(self, function: Any, cls: type, state: dict[str, Any]) -> Any:
        # Numba freezes globals when it compiles, so each identity is compiled anew, once in a process.
        return numba_rebuilt, (cls, state, _Describer.identity_of(function, self.own_packages))


class _Describer(_Copier):
    """Pickles only to be hashed, and leaves out all that differs between two processes."""

    @classmethod
    def identity_of(cls, obj: Any, own_packages: Collection[str]) -> str:
        cls(stream := io.BytesIO(), own_packages).dump(obj)
        return hashlib.sha256(stream.getbuffer()).hexdigest()[:32]

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is str:  # pickle notes whether two equal strings are one object
            return obj.encode("utf-8", "surrogatepass")
        if type(obj) in (set, frozenset):  # their order follows the hash seed
            return ["set", *sorted(obj, key=repr)]
        if isinstance(obj, xr.Dataset | xr.DataArray | da.Array):  # they hold caches
            return ["array", tokenize(obj)]
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            layout = obj.co_argcount, obj.co_posonlyargcount, obj.co_kwonlyargcount, obj.co_flags
            names = [list(each) for each in (obj.co_names, obj.co_varnames, obj.co_freevars, obj.co_cellvars)]
            return _same, ([layout, names, obj.co_code.hex(), obj.co_exceptiontable.hex(), *obj.co_consts],)
        return super().reducer_override(obj)

    def _code(self, code: CodeType) -> Any:
        return code

    def _class(self, cls: type) -> Any:
        return class_by_value(cls, distinct=True)

    def _compiled(self, function: Any, cls: type, state: dict[str, Any]) -> Any:
        return _same, (cls,), state


class _Cell:
    """Stands for the copy of a closure's variable, which several functions may share."""

    def __reduce__(self) -> Any:
        return _new_cell, ()


class _Builtins(dict[str, Any]):
    """Python's builtins, with an `import` that gives the copies of the user's modules."""

    def __init__(self) -> None:
        self.modules: dict[Any, ModuleType] = {}
        super().__init__(vars(builtins), __import__=partial(_import, self.modules))


def _import(modules: dict[Any, Any], name: str, *place: Any, **options: Any) -> Any:
    key = name, *(tuple(each) if isinstance(each, list) else each for each in place[2:])
    return modules.get(key) or __import__(name, *place, **options)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # the variable has no value yet
        return []


def _can_be_copied(member: Any) -> bool:
    """Tests whether a module's member can be pickled.

    A module may hold an open file, say, that the function never uses.
    """
    if callable(member) or isinstance(member, (ModuleType, *_LOCKS)):
        return True
    try:
        cloudpickle.dumps(member)
    except (pickle.PicklingError, TypeError, ValueError):
        return False
    return True


def _same(obj: Any) -> Any:
    return obj


def _new_cell() -> CellType:
    return CellType()


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _empty_function(code: bytes, module: ModuleType, cells: tuple[CellType, ...]) -> FunctionType:
    vars(module).setdefault("__builtins__", _Builtins())
    return FunctionType(marshal.loads(code), vars(module), closure=cells)


def _fill_function(function: FunctionType, state: Any) -> None:
    names, imports, attrs, cells = state
    function.__globals__.update(names)
    function.__globals__["__builtins__"].modules.update(imports)
    for name, value in attrs.items():
        setattr(function, name, value)
    for cell, contents in zip(function.__closure__ or (), cells, strict=True):
        if contents:
            (cell.cell_contents,) = contents
