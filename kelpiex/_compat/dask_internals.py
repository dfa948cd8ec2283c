"""Holds the private names of Dask that kelpiex uses. If one changes, the tests of the compiled path fail."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from operator import getitem
from typing import Any

from dask._task_spec import DataNode, GraphNode, Task, TaskRef, convert_legacy_task
from dask.array import array_expr_enabled
from dask.array.core import getter
from dask.blockwise import Blockwise
from dask.layers import ArraySliceDep

from kelpiex._util.errors import KelpieError

# Tasks made only of functions from these packages do nothing of their own accord.
_TRUSTED = ("dask", "numpy", "_operator", "builtins", "xarray", "kelpiex")


class _Unfused(Task):
    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def item_task(key: Any, source: Any, name: str) -> Task:
    """Takes an item of another task's result. Fused with the next task, it would take far longer to run."""
    return _Unfused(key, getitem, TaskRef(source), DataNode(None, name))


def require_task_graphs() -> None:
    """Refuses Dask's query planning for arrays, whose expressions kelpiex can neither read nor build."""
    if array_expr_enabled():
        raise KelpieError(
            "kelpiex does not work with Dask's array.query-planning. Switch it off in Dask's configuration, "
            "or set DASK_ARRAY__QUERY_PLANNING=False, and start Python again."
        )


def node_of(key: Any, tasks: Mapping[Any, Any]) -> Any:
    """Returns a callable from the values of its `dependencies` to the value of `key`."""
    node = tasks[key]
    if not isinstance(node, GraphNode):
        node = convert_legacy_task(key, node, tasks)
    return node if isinstance(node, GraphNode) else DataNode(key, node)


def cuts_of(layer: Any) -> Iterator[tuple[Any, Any, tuple[slice, ...]]]:
    """For a layer that `from_array` made: each block's key, the key of the array, and the block's slices.

    It yields nothing for any other layer. Making the layer's tasks would take several times as long.
    """
    if type(layer) is not Blockwise or getattr(layer.task, "func", None) is not getter:
        return
    match layer.indices, [*layer.io_deps.items()]:
        case ((TaskRef(key=source), None), (name, axes)), [(its_name, ArraySliceDep() as slices)]:
            if (name, axes) == (its_name, layer.output_indices):
                for block in product(*map(range, slices.numblocks)):
                    yield (layer.output, *block), source, slices[block]


def is_data(node: Any) -> bool:
    return isinstance(node, DataNode)


def value_of(entry: Any) -> Any:
    """Returns what an entry of a graph holds, if it is data."""
    return entry.value if isinstance(entry, DataNode) else entry


def runs_foreign_code(node: Any) -> bool:
    return any(
        str(getattr(function, "__module__", None) or "numpy").partition(".")[0] not in _TRUSTED
        for function in _functions(node)
    )


def _functions(part: Any) -> Iterator[Callable[..., Any]]:
    inner: Any = ()
    if isinstance(part, Task):
        inner = (part.func, *part.args, *part.kwargs.values())
    elif isinstance(part, partial):
        inner = (part.func, *part.args, *part.keywords.values())
    elif isinstance(part, DataNode):
        inner = (part.value,)
    elif isinstance(part, dict):
        inner = part.values()
    elif callable(part) and not isinstance(part, GraphNode):
        yield part
    for each in inner:
        if callable(each) or isinstance(each, dict):
            yield from _functions(each)
