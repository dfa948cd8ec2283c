"""Turns a user's function into a measurement, which records its run and its options."""

import copy
import pickle
from collections.abc import Callable
from functools import update_wrapper
from inspect import signature
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._engine import registry
from kelpiex._engine.frames import frames_of
from kelpiex._engine.kind import Computation, Kind
from kelpiex._schema.labelled import variable
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import PROVENANCE
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import in_seconds, whole_number


def measurement(function: Callable[..., Any] | None = None, *, version: int = 1) -> Any:
    """Make a measurement of a function from a run to a Dataset.

    Its result then records the run's settings, files and notes, and the options that it was made
    with. It can be saved, loaded and plotted, and a recipe can name it as `"module:function"`.
    Each call gets copies of the run and of the options, which the function is free to change.
    An option whose name ends in `_s` may be given as text such as `"5ns"`, and arrives in seconds.

    Args:
        function: The function. It takes the run, and then its options by keyword. It may use plain
            xarray, `sum_tiles` or other measurements, and returns a Dataset or a DataArray.
        version: `kelpiex reprocess` redoes a run when the function, what it refers to, or a file that an
            option names has changed. Raise the version for any other change, such as that of a file
            which the function opens by itself.

    Returns:
        The measurement, which is called like the function.

    Examples:
        >>> @kx.measurement(version=1)
        ... def busiest_frame(ds):
        ...     return xr.Dataset({"hits": (ds.time_series > 0).sum(["row", "col"]).max()})
        >>> result = busiest_frame(kx.open_run("demo/raw/pairs"))
        >>> result.attrs["analysis"], result.sizes["file"]
        ('busiest_frame', 4)
    """
    version = whole_number("version", version, 0, 2**31)

    def decorate(function: Callable[..., Any]) -> "Measurement":
        return Measurement(function, version)

    return decorate if function is None else decorate(function)


class Measurement:
    """A user's function that records, in its result, the run and the options that it was given."""

    def __init__(self, function: Callable[..., Any], version: int) -> None:
        name = getattr(function, "__name__", "")
        if not callable(function) or not name.isidentifier():
            raise KelpieError("Put @kx.measurement(version=1) above a function that has a name.")
        if name in registry.analyses() or name in registry.KINDS:
            raise KelpieError(f"{name} is the name of a built-in measurement. Give your function another.")
        self._function, self._name, self._version = function, name, version
        update_wrapper(self, function)

    @property
    def kind(self) -> Kind:
        return Kind(
            name=self._name,
            fields={},
            computation=Computation(version=self._version, make=self),
        )

    def __call__(self, ds: xr.Dataset, *arguments: Any, **options: Any) -> xr.Dataset:
        frames = frames_of(ds)
        run = (frames.ds if isinstance(ds, xr.DataTree) else ds).copy(deep=True)
        call = signature(self._function).bind(run, *arguments, **options)
        call.apply_defaults()
        given = in_seconds(dict(list(call.arguments.items())[1:]))
        call.arguments.update({key: _own_copy(value) for key, value in given.items()})
        result = self._function(*call.args, **call.kwargs)
        if isinstance(result, xr.DataArray):
            result = result.to_dataset(name=result.name or self._name)
        if not isinstance(result, xr.Dataset):
            raise KelpieError(f"{self._name} returned a {type(result).__name__}. Return an xarray Dataset.")
        provenance = {
            name: variable(PROVENANCE[name], value)
            for name, value in (frames.settings | frames.files.coords).items()
        }
        if taken := sorted(provenance.keys() & result.data_vars.keys()):
            raise KelpieError(f"{self._name} returns {taken[0]}, which records the run. Choose another name.")
        if result.sizes.get("file", len(frames.files.ids)) != len(frames.files.ids):
            raise KelpieError(
                f"{self._name}: the dimension file must have one entry for each file. Rename it."
            )
        record = frames.provenance.using(result, **given)
        for each in (result, *result.data_vars.values()):
            record = record.noting(*Provenance.of(each.attrs).cautions)
        attrs = record.attrs(frames.attrs)
        attrs["options"] = ", ".join(f"{key}={_shown(value)}" for key, value in given.items())
        attrs |= {"analysis": self._name, "measurement_version": str(self._version)}
        return result.assign_coords(provenance).assign_attrs(attrs)


def _own_copy(option: Any) -> Any:
    try:
        return copy.deepcopy(option)
    except (TypeError, pickle.PicklingError):  # an open file, say, of which there can be only one
        return option


def _shown(value: Any) -> str:
    if isinstance(value, xr.Dataset | xr.DataTree):
        return f"<{value.attrs.get('run', 'a Dataset')}>"
    return "<an array>" if isinstance(value, np.ndarray | xr.DataArray) and value.size > 16 else repr(value)
