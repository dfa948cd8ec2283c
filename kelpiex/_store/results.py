"""Saves and loads results."""

import os
from collections.abc import Mapping

import xarray as xr

from kelpiex._errors import KelpieError
from kelpiex._layout.labelled import as_result
from kelpiex._limits import require_memory
from kelpiex._store.layout import RESULTS
from kelpiex._store.publish import refuse_existing
from kelpiex._store.reader import known_groups, open_file, read_group, text_attrs
from kelpiex._store.validator import validate
from kelpiex._store.writer import write_file


def save(
    path: str | os.PathLike[str],
    results: xr.Dataset | xr.DataTree | Mapping[str, xr.Dataset],
    *,
    overwrite: bool = False,
    compress: bool = False,
) -> None:
    """Compute results and write them to one HDF5 file, which appears whole or not at all.

    Args:
        path: The file to write.
        results: One result, stored under the name of its function; a mapping from group name to
            result; or a DataTree from `analyse` or `load`.
        overwrite: Replaces a file that is there.
        compress: Compresses the arrays, which shrinks sparse histograms a great deal.
    """
    if isinstance(results, xr.DataTree) and results.children:
        results = dict(results.children)  # type: ignore[arg-type]
    if isinstance(results, xr.Dataset | xr.DataTree) or not isinstance(results, Mapping):
        single = as_result(results)
        results = {single.attrs["analysis"]: single}
    for name in results:
        if not isinstance(name, str) or name.strip(".") == "" or "/" in name or not name.isprintable():
            raise KelpieError(
                f"Cannot save to {path}: {name!r} is no group name. Use a word without a slash."
            )
    refuse_existing(path, overwrite=overwrite)  # before hours of computing
    tree = xr.DataTree.from_dict({str(name): as_result(result) for name, result in results.items()}).compute()
    groups = {str(name): node.to_dataset() for name, node in tree.children.items()}
    write_file(path, RESULTS, groups, overwrite=overwrite, compress=compress)


def load(path: str | os.PathLike[str]) -> xr.DataTree:
    """Validate a results file and read it into memory.

    Args:
        path: A file that `save` or `kelpiex reprocess` wrote.

    Returns:
        A DataTree with one child for each result, which works wherever a fresh result does.
    """
    validate(path)
    with open_file(path) as (file, format):
        if format is not RESULTS:
            raise KelpieError(f"{path} is a catalogue, not a results file. Read it with kx.load_catalog.")
        kinds = known_groups(file, format)
        fields = [
            (name, f.path(key))
            for name, kind in kinds.items()
            for key, f in format.kinds[kind].fields.items()
        ]
        size = sum(file[name][field].nbytes for name, field in fields if field in file[name])
        require_memory(
            size, f"Loading {path}", "Open it lazily with xr.open_datatree(path, engine='h5netcdf')."
        )
        groups = {name: read_group(file[name], kind, format) for name, kind in kinds.items()}
        root = xr.Dataset(attrs=text_attrs(file) | {"version": format.version})
    return xr.DataTree.from_dict({"/": root} | groups)
