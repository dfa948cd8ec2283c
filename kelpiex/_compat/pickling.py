"""Holds the private names of cloudpickle and Numba with which a user's classes and kernels are copied."""

import sys
from typing import Any

from cloudpickle.cloudpickle import _dynamic_class_reduce


def class_by_value(cls: type, *, distinct: bool) -> Any:
    """Returns how pickle rebuilds a class.

    Unless it is to be `distinct`, that gives the original where it exists.
    """
    make, (*definition, tracking_id, extra), *rest = _dynamic_class_reduce(cls)
    return make, (*definition, None if distinct else tracking_id, extra), *rest


def numba_parts(obj: Any) -> tuple[type, dict[str, Any]] | None:
    """Returns the class and the state of a function that Numba compiles, and None for anything else."""
    serialize = sys.modules.get("numba.core.serialize")
    if serialize is None or not isinstance(obj, serialize.ReduceMixin):
        return None
    state = dict(obj._reduce_states())
    if "uuid" in state:
        state["uuid"] = None
    if state.get("frozen") is False:  # a ufunc that compiles for each new type
        state |= {key: [] for key in ("siglist", "typesigs") if key in state}
    return obj._reduce_class(), state


def numba_rebuilt(cls: Any, state: dict[str, Any], identity: str) -> Any:
    """Rebuilds a compiled function from `numba_parts`.

    Numba keeps the functions that it has lately rebuilt, with their machine code, by their `uuid`.
    """
    return cls._rebuild(**state | ({"uuid": identity} if "uuid" in state else {}))
