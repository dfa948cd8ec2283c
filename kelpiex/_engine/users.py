"""Makes a measurement of a user's function."""

from collections.abc import Callable
from functools import update_wrapper
from inspect import signature
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._engine import registry
from kelpiex._engine.frames import frames_of
from kelpiex._engine.kind import Computation, Kind
from kelpiex._schema.labelled import notes_with, variable
from kelpiex._schema.provenance import built_on
from kelpiex._schema.shared import PROVENANCE
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import whole_number


def measurement(function: Callable[..., Any] | None = None, *, version: int = 1) -> Any:
    """Make a measurement of a function from a run to a Dataset.

    Its result then records the run's settings, files and notes, and the options that it was made
    with. It can be saved, loaded and plotted, and a recipe can name it as `"module:function"`.

    Args:
        function: The function. It takes the run, and then its options by keyword. It may use plain
            xarray, `sum_tiles` or other measurements, and returns a Dataset or a DataArray.
        version: Raise it when you change the function, so that `kelpiex reprocess` redoes its runs.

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
        result = self._function(frames.ds if isinstance(ds, xr.DataTree) else ds, *arguments, **options)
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
        call = signature(self._function).bind(ds, *arguments, **options)
        call.apply_defaults()
        stated = ", ".join(f"{key}={_shown(value)}" for key, value in list(call.arguments.items())[1:])
        notes = [each.attrs.get("notes", "") for each in result.data_vars.values()]
        attrs = {
            **frames.attrs,
            **built_on(frames.ds, result, **dict(list(call.arguments.items())[1:])),
            "notes": notes_with(result, frames.attrs["notes"], *notes),
            "options": stated,
        }
        attrs |= {"analysis": self._name, "measurement_version": str(self._version)}
        return result.assign_coords(provenance).assign_attrs(attrs)


def _shown(value: Any) -> str:
    if isinstance(value, xr.Dataset | xr.DataTree):
        return f"<{value.attrs.get('run', 'a Dataset')}>"
    return "<an array>" if isinstance(value, np.ndarray | xr.DataArray) and value.size > 16 else repr(value)
