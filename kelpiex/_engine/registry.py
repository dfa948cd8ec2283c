"""Lists every kind of result. A measurement's file registers its own."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module

from kelpiex._engine.kind import Kind
from kelpiex._schema.spec import RESULT_KINDS

_registered: dict[str, Kind] = {}


def register(kind: Kind) -> Kind:
    _registered[kind.analysis] = kind
    return kind


@cache
def _all() -> list[Kind]:
    package = import_module("kelpiex._measurements")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    return sorted(_registered.values(), key=lambda kind: (kind.rank, kind.analysis))


def analyses() -> dict[str, Kind]:
    """Returns what `analyse` and a recipe can name."""
    return {kind.analysis: kind for kind in _all() if kind.computation.plan or kind.computation.make}


class _Kinds(Mapping[str, Kind]):
    """The kinds, by the `analysis` attribute of their results.

    Looking up one that is imported already imports no other.
    """

    def __getitem__(self, name: str) -> Kind:
        if name not in _registered:
            _all()
        if _registered[name].alias:
            raise KeyError(name)
        return _registered[name]

    def __iter__(self) -> Iterator[str]:
        return (kind.name for kind in _all() if not kind.alias)

    def __len__(self) -> int:
        return sum(1 for _ in self)


KINDS = _Kinds()
RESULT_KINDS.maps.append(KINDS)  # type: ignore[arg-type]
