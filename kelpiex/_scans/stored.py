"""Reads one result of one run from its file, and no more of it than is asked for."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._hdf5.nodes import Array, Node
from kelpiex._hdf5.reader import attrs_of, open_file
from kelpiex._results.layout import FORMATS, RESULTS
from kelpiex._results.results import read_one_result
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import reasons_of
from kelpiex._schema.shared import MAP, PAIRS, PIXELS
from kelpiex._schema.spec import DESCRIPTION, PARAMETER_VALUES
from kelpiex._util.errors import KelpieError

Positions = tuple[NDArray[np.intp], ...]  # along each axis


class NoSuchResult(KelpieError):
    """The file is sound, and holds other results."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(f"It holds only {', '.join(names)}.")
        self.names = names


class StoredResult:
    """Opening reads only what is needed to compare runs: attributes, parameters and axes.

    Results whose groups hold the same datasets share an entry of `examples`, the first of them read whole.
    """

    def __init__(self, path: Path, name: str, examples: dict[Any, xr.Dataset], *, may_fail: bool) -> None:
        """`may_fail` is False where the catalogue tells that the run has failed no check."""
        self.path, self.name, self._status = path, name, status_of(path)
        with open_file(path, *FORMATS) as (file, format):
            if format is not RESULTS or not isinstance(group := file.get(name), h5py.Group):
                raise NoSuchResult(list(file) if format is RESULTS else [])
            node, root, members = Node(group.id), Node(file["/"].id), tuple(group)
            self.attrs = attrs_of(node, but=[DESCRIPTION])
            self.scan = json.loads(root.text("scan") or "{}")
            self._is_old = root.attr("version") < RESULTS.version
            self.form = (self._is_old, members, node.attr(DESCRIPTION), self.attrs.get("analysis"))
            whole = read_one_result(file, name, path) if self._is_old or self.form not in examples else None
            example = examples[self.form] if whole is None else examples.setdefault(self.form, whole)

            def read(key: Any) -> NDArray[Any]:
                return Array(h5py.h5d.open(group.id, key.encode())).read()

            self.axes = {str(key): read(key) for key in (*example.dims, *PAIRS) if key in members}
            self.n_frames = int(read("file_frames").sum()) if "file_frames" in members else 0
            stated = node.attr(PARAMETER_VALUES) if PARAMETER_VALUES in node.attr_names else []
            lines = (str(line).partition(" = ") for line in np.atleast_1d(stated))
            self.parameters = {key: json.loads(text) for key, _, text in lines}
            texts = read("nan_reason").flat if "nan_reason" in members else ()
            self.reasons = [
                line for text in texts if isinstance(text, bytes) for line in text.decode().splitlines()
            ]
            # A map shows its masked pixels as NaN. Any other result would only be smaller for them.
            self.masked = [] if "row" in self.axes else _masked_pixels(file, self.axes)
            self.failures = list(_failed_checks(file)) if may_fail else []
        if whole is not None and self._is_old:
            self.reasons = reasons_of(whole)
            self.parameters = {
                str(key): str(each.values) if each.dtype.kind == "M" else each.item()
                for key, each in whole.coords.items()
                if not each.ndim
            }
        self.provenance = Provenance.of(self.attrs)
        if not self.failures:
            self.failures = [
                f"It rests on {each}." for each in self.provenance.inputs if each.verdict == "fail"
            ]

    def whole(self) -> xr.Dataset:
        with self._opened() as file:
            return read_one_result(file, self.name, self.path)

    def read(self, name: str, positions: Positions) -> NDArray[Any] | None:
        """These entries of a variable of plain numbers. None if they need the whole result to be decoded."""
        if self._is_old:
            return None
        with self._opened() as file:
            box = file[f"{self.name}/{name}"][tuple(slice(each.min(), each.max() + 1) for each in positions)]
        return np.asarray(box)[np.ix_(*(each - each.min() for each in positions))]

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        with open_file(self.path, RESULTS) as (file, _):
            if status_of(self.path) != self._status:
                raise KelpieError(f"{self.path} has changed since the scan was opened. Call load_scan again.")
            yield file


def status_of(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None  # opening it names the cause
    return status.st_size, status.st_mtime_ns


def _masked_pixels(file: h5py.File, axes: Mapping[str, NDArray[Any]]) -> list[tuple[int, int]]:
    """As far as the run's hitmap tells. Of a result for pairs of pixels, only those among them."""
    if not all(f"hitmap/{name}" in file for name in PIXELS) or file["hitmap/masked"].ndim != len(MAP):
        return []
    rows, cols = np.nonzero(file["hitmap/masked"][()])
    masked = set(
        zip(file["hitmap/row"][()][rows].tolist(), file["hitmap/col"][()][cols].tolist(), strict=True)
    )
    if PAIRS.keys() <= axes.keys():
        masked &= {each for arm in "ab" for each in zip(axes[f"row_{arm}"], axes[f"col_{arm}"], strict=True)}
    return sorted((int(row), int(col)) for row, col in masked)


def _failed_checks(file: h5py.File) -> Iterator[str]:
    if "quality" in file and Node(file["quality"].id).text("analysis") == "quality":
        quality = read_one_result(file, "quality", file.filename)
        for check, verdict, message in zip(
            *(quality[key].values for key in ("check", "verdict", "message")), strict=True
        ):
            if verdict == "fail":
                yield f"The run failed the check {check}. {' '.join(message.split())}"
