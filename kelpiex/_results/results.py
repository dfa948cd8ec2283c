"""Saves, loads and validates results."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import xarray as xr
from dask.base import is_dask_collection

from kelpiex._hdf5.nodes import Group
from kelpiex._hdf5.publish import refuse_existing
from kelpiex._hdf5.reader import attrs_of, kind_in, layout_in, open_file, read_group, read_other
from kelpiex._hdf5.validator import valid_root
from kelpiex._hdf5.writer import stored_form, write_file
from kelpiex._results.layout import FORMATS, RESULTS
from kelpiex._schema.attributes import storable_attrs
from kelpiex._schema.described import NUMBERS, as_described, require_name
from kelpiex._schema.labelled import as_dataset, migrated
from kelpiex._schema.opened import results_in
from kelpiex._schema.spec import PARAMETERS
from kelpiex._util.errors import KelpieError, first_few, warn
from kelpiex._util.limits import require_memory

_MOST_MIGRATED_BYTES = 2**28  # a larger file is validated with bounded reads alone
_LAZILY = "Open it lazily with xr.open_datatree(path, engine='h5netcdf')."
_OF_THE_ROOT = ("format", "version", "created")
_Result = xr.Dataset | xr.DataArray | xr.DataTree


def save(
    path: str | os.PathLike[str],
    results: _Result | Mapping[str, Any],
    *,
    overwrite: bool = False,
    compress: bool = False,
) -> None:
    """Compute results and write them to one HDF5 file, which appears whole or not at all.

    Args:
        path: The file to write.
        results: One result, stored under the name of its function; a Dataset or DataArray of your
            own, stored under its name or as `result`; a mapping from group name to any of these;
            or a DataTree, such as one from `analyse` or `load`.
        overwrite: Replaces a file that is there.
        compress: Compresses the arrays, which shrinks sparse histograms a great deal.

    Examples:
        >>> hitmap = kx.hitmap(kx.open_run("demo/raw/dark", program="S0C"))
        >>> kx.save("rows.h5", {"hitmap": hitmap, "rows": hitmap.hits.sum("col")}, overwrite=True)
        >>> kx.load("rows.h5")["rows"].hits.dims
        ('row',)
    """
    try:
        groups = dict(_groups(_named(results)))
        attrs = _root_attrs(results)
    except ValueError as error:
        raise KelpieError(f"Cannot save to {path}: {error}.") from None
    # All of this before hours of computing.
    refuse_existing(path, overwrite=overwrite)
    own = {name: ds for name, ds in groups.items() if not RESULTS.kind_of(ds.attrs)}
    require_memory(
        sum(ds.nbytes for ds in own.values()),
        f"Saving {first_few(list(own))} to {path}",
        "Reduce it first, such as by a sum over frame. To store the frames of a run, use kelpiex archive.",
    )
    for name, ds in groups.items():
        unknown = [
            key
            for key, each in ds.variables.items()
            if is_dask_collection(each) and each.dtype.name not in NUMBERS
        ]
        stored_form(RESULTS, ds.drop_vars(unknown) if unknown else ds, f"Cannot save {name} to {path}")

    if lazy := [name for name, ds in groups.items() if is_dask_collection(ds)]:
        # One graph for all, so that results of one read stay one read.
        tree = xr.DataTree.from_dict({str(n): groups[name] for n, name in enumerate(lazy)}).compute()
        groups |= {name: tree.children[str(n)].to_dataset() for n, name in enumerate(lazy)}
    write_file(path, RESULTS, groups, overwrite=overwrite, compress=compress, attrs=attrs)


def _named(results: Any) -> Any:
    if isinstance(results, xr.DataTree) and results_in(results):
        return results
    if isinstance(results, _Result) or not isinstance(results, Mapping):
        name = (
            results.name if isinstance(results, xr.DataArray) else as_dataset(results).attrs.get("analysis")
        )
        return {name if isinstance(name, str) and name.isidentifier() else "result": results}
    return results


def _groups(results: Any, parent: str = "") -> Iterator[tuple[str, xr.Dataset]]:
    """By their paths, each parent before its children."""
    is_tree = isinstance(results, xr.DataTree)
    if is_tree and results.data_vars:
        raise ValueError(
            f"the node {parent or '/'} has variables and children. Move its variables to a child"
        )
    for name, each in (results_in(results) if is_tree else results).items():
        require_name(name, "group")
        if parent and name == PARAMETERS:
            raise ValueError(f"the name {PARAMETERS} is kept for the settings. Rename that group")
        if isinstance(each, xr.DataTree):
            children = list(results_in(each).values())
            # A file of one result, as `load` gives it, stands for that result.
            is_one = not children or (not is_tree and len(children) == 1 and "analysis" in children[0].attrs)
        else:
            is_one = isinstance(each, _Result) or not isinstance(each, Mapping)
        if is_one:
            yield parent + name, as_dataset(each)
        else:
            yield parent + name, xr.Dataset(attrs=_own_attrs(each))
            yield from _groups(each, f"{parent}{name}/")


def _own_attrs(tree: Any) -> dict[Any, Any]:
    """Those of a loaded file's root describe that file, and not the new one."""
    is_own = isinstance(tree, xr.DataTree) and "kelpiex_version" not in tree.attrs
    return {key: value for key, value in tree.attrs.items() if key != "analysis"} if is_own else {}


def _root_attrs(results: Any) -> dict[str, Any]:
    is_tree = isinstance(results, xr.DataTree) and results_in(results)
    return storable_attrs(_own_attrs(results) if is_tree else {}, "the tree", _OF_THE_ROOT)


def load(path: str | os.PathLike[str]) -> xr.DataTree:
    """Validate a results file and read it into memory.

    Args:
        path: A file that `save` or `kelpiex reprocess` wrote.

    Returns:
        A DataTree with one child for each result, which works wherever a fresh result does. Your
        own results load without the code that made them. A dataset that this release cannot
        place is named in a warning. In a file of format version 1, a stored value that is now
        corrected is `<name>_uncorrected`, and the corrected one is derived from the stored sums, or NaN.

    Examples:
        >>> tree = kx.load("demo/results/pairs/SPDC_ORT.h5")
        >>> tree["hitmap"].hits.shape
        (32, 32)
    """
    attrs, groups = read_results(path)
    nodes = {"": xr.DataTree(xr.Dataset(attrs=attrs))} | {
        name: xr.DataTree(ds) for name, ds in groups.items()
    }
    children: dict[str, dict[str, xr.DataTree]] = {}
    for name in groups:
        parent, _, child = name.rpartition("/")
        children.setdefault(parent, {})[child] = nodes[name]
    for parent, its in children.items():
        nodes[parent].children = its  # `from_dict` would copy each group several times
    return nodes[""]


def read_results(path: str | os.PathLike[str]) -> tuple[dict[Any, Any], dict[str, xr.Dataset]]:
    """The attributes of a valid results file, and its groups by their paths."""
    attrs, groups = read_as_stored(path)
    return attrs, in_todays_format(groups, attrs["version"], path)


def read_one_result(file: h5py.File, name: str, path: object) -> xr.Dataset:
    """One group of an open results file, in today's format. The file is not validated."""
    group, version = Group(file[name].id, depth=1), int(file.attrs["version"])
    require_memory(sum(each.nbytes for each in group.arrays.values()), f"Loading {name} of {path}", _LAZILY)
    if not (kind := kind_in(group, name, RESULTS)):
        return read_other(group, layout_in(group))
    stored = read_group(group, kind.in_version_1(group.arrays) if version < RESULTS.version else kind)
    return in_todays_format({name: stored}, version, path)[name]


def in_todays_format(groups: Mapping[str, xr.Dataset], version: int, path: object) -> dict[str, xr.Dataset]:
    groups = dict(groups)
    for name, ds in groups.items():
        if version < RESULTS.version and (kind := RESULTS.kind_of(ds.attrs)):
            try:
                groups[name] = migrated(kind, ds)
            except ValueError as error:
                raise KelpieError(f"{path} is damaged: in {name}, {error}. Make or copy it again.") from error
    return groups


def read_as_stored(path: str | os.PathLike[str]) -> tuple[dict[Any, Any], dict[str, xr.Dataset]]:
    """Like `read_results`, but the groups of an old file keep their stored names."""
    with open_file(path, *FORMATS) as (file, format):
        if format is not RESULTS:
            remedy = "kx.load_catalog" if format.name.endswith("catalog") else "kx.open_run"
            what = "a catalogue" if format.name.endswith("catalog") else f"a {format.name} file"
            raise KelpieError(f"{path} is {what}, not a results file. Read it with {remedy}.")
        root = valid_root(file, format, path)
        groups, left = _read_groups(root, path)
        attrs = as_described(xr.Dataset(attrs=attrs_of(root))).attrs
    if left:
        warn(
            f"{path} also holds {first_few(left, 10)}, which this kelpiex does not know and leaves out. "
            "Upgrade kelpiex, or read them with h5py."
        )
    return attrs, groups


def _read_groups(root: Group, path: object) -> tuple[dict[str, xr.Dataset], list[str]]:
    """With the paths of the datasets that no layout knows."""
    stored = root.descendants()
    kinds = {name: kind_in(group, name, RESULTS) for name, group in stored.items()}
    if root.attr("version") < RESULTS.version:
        kinds = {name: kind and kind.in_version_1(stored[name].arrays) for name, kind in kinds.items()}
    layouts = {name: kinds[name] or layout_in(group) for name, group in stored.items()}
    wanted = {f"{name}/{f.path(key)}" for name, each in layouts.items() for key, f in each.fields.items()}
    found = root.arrays | {
        f"{name}/{key}": array for name, group in stored.items() for key, array in group.arrays.items()
    }
    size = sum(found[name].nbytes for name in found.keys() & wanted)
    require_memory(size, f"Loading {path}", _LAZILY)
    groups = {
        name: (read_group if kinds[name] else read_other)(group, layouts[name])
        for name, group in stored.items()
    }
    return groups, [name for name, array in found.items() if name not in wanted and array.has_values]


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
    with open_file(path, *FORMATS) as (file, format):
        root = valid_root(file, format, path)
        arrays = [array for group in root.descendants().values() for array in group.arrays.values()]
        is_old = format is RESULTS and root.attr("version") < RESULTS.version
        # Only its migration shows whether an old group still has all the sums that it needs.
        if is_old and sum(array.nbytes for array in arrays) < _MOST_MIGRATED_BYTES:
            in_todays_format(_read_groups(root, path)[0], root.attr("version"), path)
