"""Writes a file whose datasets are larger than memory, by walking a layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from kelpiex._hdf5.streams import new_hdf5
from kelpiex._hdf5.writer import create_dataset, name_dimensions, root_attrs
from kelpiex._schema.spec import Format
from kelpiex._util.interrupts import stop_if_asked

_HELD_BYTES = 2**22


class Appender:
    """Fills one dataset from its start, with values of its stored type."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self._row = dataset, dataset.shape[1:]
        self._held: list[NDArray[Any]] = []
        self._held_bytes = self._n_rows = 0

    def append(self, values: NDArray[Any]) -> None:
        """Whole rows, which may be flat. They must not change afterwards."""
        if values.size:
            self._held.append(values.ravel())
            self._held_bytes += values.nbytes
        if self._held_bytes >= _HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        stop_if_asked()
        if self._held:
            values = np.concatenate(self._held).astype(self._dataset.dtype, copy=False)
            stop = self._n_rows + len(values) // prod(self._row)
            if self._dataset.ndim:
                self._dataset[self._n_rows : stop] = values.reshape(-1, *self._row)
            else:
                self._dataset[()] = values[0]
            self._held, self._held_bytes, self._n_rows = [], 0, stop

    @property
    def is_full(self) -> bool:
        return bool(self._n_rows * prod(self._row) == self._dataset.size)


@contextmanager
def streamed_file(
    path: Path, format: Format, sizes: Mapping[str, Mapping[str, int]], attrs: Mapping[str, str]
) -> Iterator[dict[str, Appender]]:
    """One group for each kind in `sizes`, which has the length of each of its dimensions.

    Each dataset lies in one stretch of the file, so that it can be read without HDF5. The caller
    validates and publishes the file.
    """
    # From this version on, HDF5's own structures have checksums.
    with new_hdf5(path, libver=("v110", "v110"), track_order=True) as file:
        file.attrs.update(root_attrs(format, attrs))
        appenders = {}
        for name, lengths in sizes.items():
            kind, group = format.kinds[name], file.create_group(name)
            group.attrs["analysis"] = name
            for key, field in kind.fields.items():
                shape = tuple(lengths[dim] for dim in field.dims)
                unfilled = {"fill_time": "never"} if field.dims else {}
                appenders[key] = Appender(create_dataset(group, key, field, shape, **unfilled))
            name_dimensions(group, kind, lengths, {key: field.dims for key, field in kind.fields.items()})
        yield appenders
        for key, appender in appenders.items():
            appender.flush()
            assert appender.is_full, key
