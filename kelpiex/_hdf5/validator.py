"""Checks a file against its layout, with bounded reads."""

import os
from collections import defaultdict
from collections.abc import Iterator

import h5py
import numpy as np

from kelpiex._hdf5.encoding import stored_dtype
from kelpiex._hdf5.reader import dims_of, groups_in, known_groups, open_file, read_group, text_attrs
from kelpiex._schema.described import DESCRIPTION, described_layout
from kelpiex._schema.spec import Field, Format, Layout
from kelpiex._util.errors import KelpieError, first_few

# Numerical relations are tested on this many first entries of each dimension.
_HEAD = {"file": 64, "pair": 8, "lag": 16, "delta": 2**15, "row": 64, "col": 64, "code": 2048, "bright": 64}
_HEAD_OF_OTHERS = 2**16


def validate(path: str | os.PathLike[str]) -> None:
    """Check a results file or a catalogue against its layout.

    It checks the format and version, required datasets, types, shapes, units, offsets and numerical
    relations, and that optional datasets come together. Unknown extra fields are accepted. A group of
    your own is checked against the description that it carries.

    Args:
        path: A file that kelpiex wrote.

    Raises:
        KelpieError: With every problem found.

    Examples:
        >>> print(kx.validate("demo/results/catalog.h5"))
        None
    """
    if problems := problems_of(path):
        raise KelpieError(f"{path} is damaged: {first_few(problems, 10, '; ')}. Make or copy it again.")


def problems_of(path: str | os.PathLike[str]) -> list[str]:
    with open_file(path) as (file, format):
        problems = [
            f"the attribute {key} is missing"
            for key in ("kelpiex_version", "created")
            if key not in file.attrs
        ]
        if not (groups := groups_in(file)):
            problems.append("it holds no group")
        for name, kind in known_groups(groups, format).items():
            problems += [f"{name}/{problem}" for problem in _group_problems(groups[name], kind, format)]
        for name, group in groups.items():
            if DESCRIPTION in group.attrs:
                layout = described_layout(group.attrs[DESCRIPTION])
                problems += [f"{name}/{problem}" for problem in _shape_problems(group, layout, {})]
    return problems


def _shape_problems(group: h5py.Group, layout: Layout, sizes: dict[str, int]) -> list[str]:
    """Fills `sizes` with the length of each dimension."""
    problems = list(_missing(group, layout))
    present = [(f.path(name), f) for name, f in layout.fields.items() if f.path(name) in group]
    # Coordinates first, so that they are the measure of the others.
    for path, field in sorted(present, key=lambda item: item[1].role != "coordinate"):
        problems += [f"{path} {problem}" for problem in _dataset_problems(group[path], field, sizes)]
    return problems


def _group_problems(group: h5py.Group, kind: str, format: Format) -> list[str]:
    layout = format.kinds[kind]
    sizes: dict[str, int] = {}
    if problems := _shape_problems(group, layout, sizes):
        return problems
    for path, field in layout.fields.items():
        lengths = [sizes.get(dim, 0) for dim in field.offsets or ()]
        if lengths and path in group and not _offsets_fit(group[path], *lengths):
            problems.append(
                f"{path} has bad offsets: they must rise from 0 to the row count, one more than records"
            )
    head = read_group(group, kind, format, {dim: _HEAD.get(dim, _HEAD_OF_OTHERS) for dim in sizes})
    head = head.reset_coords()  # each operation would otherwise compare all the settings
    with np.errstate(all="ignore"):
        return problems + [
            f"breaks the rule that {rule}" for rule, holds in layout.relations.items() if not holds(head)
        ]


def _missing(group: h5py.Group, layout: Layout) -> Iterator[str]:
    together: dict[str | None, list[str]] = defaultdict(list)
    for name, field in layout.fields.items():
        together[field.optional].append(field.path(name))
    for label, paths in together.items():
        absent = [path for path in paths if path not in group]
        if label is None or len(absent) < len(paths):
            yield from (f"{path} is missing" for path in absent)


def _dataset_problems(dataset: object, field: Field, sizes: dict[str, int]) -> Iterator[str]:
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        yield "is not a dataset"
        return
    expected, found = stored_dtype(field), dataset.dtype
    is_text, is_enum = (
        bool(check(found)) == bool(check(expected))
        for check in (h5py.check_string_dtype, h5py.check_enum_dtype)
    )
    if (found.kind, found.itemsize) != (expected.kind, expected.itemsize) or not (is_text and is_enum):
        yield f"has the dtype {found}, not {'an enum' if isinstance(field.type, tuple) else field.type}"
    if (units := text_attrs(dataset).get("units")) != field.units:
        yield f"has the units {units}, not {field.units}"
    dims = dims_of(field, dataset)
    if len(dims) != dataset.ndim:
        yield f"has the shape {dataset.shape}, which does not fit the dims {dims}"
        return
    shape = tuple(sizes.setdefault(dim, size) for dim, size in zip(dims, dataset.shape, strict=True))
    if shape != dataset.shape:
        yield f"has the shape {dataset.shape}, not {shape}"
    elif dataset.size and not dataset.id.get_storage_size():
        yield "was never written"


def _offsets_fit(dataset: h5py.Dataset, n_records: int, n_rows: int) -> bool:
    if len(dataset) != n_records + 1 or dataset[0] != 0 or dataset[-1] != n_rows:
        return False
    steps = range(0, n_records, _HEAD_OF_OTHERS)
    return all((np.diff(dataset[start : start + _HEAD_OF_OTHERS + 1]) >= 0).all() for start in steps)
