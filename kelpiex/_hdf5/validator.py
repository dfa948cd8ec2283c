"""Checks a file against its layout, with bounded reads."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import h5py
import numpy as np
import xarray as xr

from kelpiex._compat.xarray_internals import unindexed
from kelpiex._hdf5.encoding import stored_dtype
from kelpiex._hdf5.nodes import Array, Group
from kelpiex._hdf5.reader import attrs_of, dims_of, kind_in, open_file, read_variables
from kelpiex._schema.attributes import restored_attrs
from kelpiex._schema.described import described_layout
from kelpiex._schema.reasons import faults_of
from kelpiex._schema.spec import DESCRIPTION, Field, Format, Layout
from kelpiex._util.errors import KelpieError, first_few

# Numerical relations are tested on this many first entries of each dimension.
_HEAD = {"file": 64, "pair": 8, "lag": 16, "delta": 2**15, "row": 64, "col": 64, "code": 2048, "bright": 64}
_HEAD_OF_OTHERS = 2**16


def problems_of(path: str | os.PathLike[str], *formats: Format) -> list[str]:
    """All that is wrong with a file of one of `formats`."""
    with open_file(path, *formats) as (file, format):
        return _file_problems(Group.root_of(file), format)


def valid_root(file: h5py.File, format: Format, path: object) -> Group:
    """Validate an open file. Reading on from its root opens and reads nothing twice."""
    root = Group.root_of(file)
    if problems := _file_problems(root, format):
        raise KelpieError(f"{path} is damaged: {first_few(problems, 10, '; ')}. Make or copy it again.")
    return root


def _file_problems(root: Group, format: Format) -> list[str]:
    required = ("kelpiex_version", "created")
    problems = [f"the attribute {key} is missing" for key in required if key not in root.attr_names]
    if not root.children:
        problems.append("it holds no group")
    is_old = format.migrates and root.attr("version") < format.version
    for name, group in root.descendants().items():
        if kind := kind_in(group, name, format):
            found = _group_problems(group, _old_layout(group, kind) if is_old else kind)
            problems += [f"{name}/{problem}" for problem in found]
        elif DESCRIPTION in group.attr_names:
            layout = described_layout(group.attr(DESCRIPTION))
            problems += [f"{name}/{problem}" for problem in _shape_problems(group, layout, {})]
    return problems


def _old_layout(group: Group, kind: Layout) -> Layout:
    """What the group holds and what its migration needs, with the relations that it can be tested on."""
    stored, renamed = kind.in_version_1(group.arrays).fields, kind.migration.renamed
    names = {name: renamed.get(name, name) for name in stored}
    needed = {
        name: field
        for name, field in kind.fields.items()
        if field.is_essential and name not in names.values() and not kind.migration.derive
    }

    def holds(relation: Callable[[xr.Dataset], Any], old: xr.Dataset) -> Any:
        try:
            return relation(unindexed({names[str(n)]: each for n, each in old.variables.items()}, old.attrs))
        except (AttributeError, KeyError):  # it is about a variable that was added since
            return True

    relations = {rule: partial(holds, relation) for rule, relation in kind.relations.items()}
    return Layout(kind.name, {**needed, **stored}, relations)


def _shape_problems(group: Group, layout: Layout, sizes: dict[str, int]) -> list[str]:
    """Fills `sizes` with the length of each dimension."""
    problems = list(_missing(group, layout))
    present = [(f.path(name), f) for name, f in layout.fields.items() if f.path(name) in group.arrays]
    # Coordinates first, so that they are the measure of the others.
    for path, field in sorted(present, key=lambda item: item[1].role != "coordinate"):
        problems += [f"{path} {problem}" for problem in _dataset_problems(group.arrays[path], field, sizes)]
    return problems


def _group_problems(group: Group, layout: Layout) -> list[str]:
    sizes: dict[str, int] = {}
    if problems := _shape_problems(group, layout, sizes):
        return problems
    for path, field in layout.fields.items():
        lengths = [sizes.get(dim, 0) for dim in field.offsets or ()]
        if lengths and path in group.arrays and not _offsets_fit(group.arrays[path], *lengths):
            problems.append(
                f"{path} has bad offsets: they must rise from 0 to the row count, one more than records"
            )
    variables = read_variables(group, layout, {dim: _HEAD.get(dim, _HEAD_OF_OTHERS) for dim in sizes})
    head = unindexed(variables, restored_attrs(attrs_of(group)))
    if faults_of(head):  # its derived values are withheld
        return problems
    with np.errstate(all="ignore"):
        return problems + [
            f"breaks the rule that {rule}" for rule, holds in layout.relations.items() if not holds(head)
        ]


def _missing(group: Group, layout: Layout) -> Iterator[str]:
    together: dict[str | None, list[str]] = defaultdict(list)
    for name, field in layout.fields.items():
        together[field.optional].append(field.path(name))
    for label, paths in together.items():
        absent = [path for path in paths if path not in group.arrays]
        if label is None or len(absent) < len(paths):
            yield from (f"{path} is missing" for path in absent)


def _dataset_problems(dataset: Array, field: Field, sizes: dict[str, int]) -> Iterator[str]:
    if dataset.shape is None:
        yield "is not a dataset"
        return
    expected, found = stored_dtype(field), dataset.dtype
    is_text, is_enum = (
        bool(check(found)) == bool(check(expected))
        for check in (h5py.check_string_dtype, h5py.check_enum_dtype)
    )
    if (found.kind, found.itemsize) != (expected.kind, expected.itemsize) or not (is_text and is_enum):
        yield f"has the dtype {found}, not {'an enum' if isinstance(field.type, tuple) else field.type}"
    if (units := dataset.text("units")) != field.units:
        yield f"has the units {units}, not {field.units}"
    dims = dims_of(field, dataset)
    if len(dims) != len(dataset.shape):
        yield f"has the shape {dataset.shape}, which does not fit the dims {dims}"
        return
    shape = tuple(sizes.setdefault(dim, size) for dim, size in zip(dims, dataset.shape, strict=True))
    if shape != dataset.shape:
        yield f"has the shape {dataset.shape}, not {shape}"
    elif all(shape) and not dataset.id.get_storage_size():
        yield "was never written"


def _offsets_fit(array: Array, n_records: int, n_rows: int) -> bool:
    dataset = h5py.Dataset(array.id)
    if len(dataset) != n_records + 1 or dataset[0] != 0 or dataset[-1] != n_rows:
        return False
    steps = range(0, n_records, _HEAD_OF_OTHERS)
    return all((np.diff(dataset[start : start + _HEAD_OF_OTHERS + 1]) >= 0).all() for start in steps)
