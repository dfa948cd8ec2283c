"""The 64 x 64 map of single SPADs, from the results of several runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._camera.metadata import readout_share
from kelpiex._camera.programs import EITHER_OF_BOTH, SPAD_CELLS, SPAD_OF, field_of
from kelpiex._compat.xarray_internals import assigned, dataset_of
from kelpiex._engine.finished import (
    computed,
    distinct,
    joint_attrs,
    joint_provenance,
    listed,
    names_of,
    require_same,
)
from kelpiex._engine.kind import Display, Kind, View
from kelpiex._engine.registry import register
from kelpiex._measurements.rates.crosstalk import CROSSTALK
from kelpiex._measurements.rates.dcr import (
    DCR,
    MAPS,
    RATES,
    RENAMED,
    STATISTICAL,
    STORED_ONLY,
    Ranges,
    counted_rates,
    summarised,
)
from kelpiex._measurements.rates.hitmap import HITMAP, stored_overhead_s
from kelpiex._physics.sensor.rates import Estimate
from kelpiex._schema.labelled import as_dataset, labelled, variable
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of, reasons_of, withheld
from kelpiex._schema.shared import (
    CHECKED,
    MAP,
    PIXELS,
    PROVENANCE,
)
from kelpiex._schema.spec import MEASUREMENT_VERSION, Migration, coordinate, parameter
from kelpiex._util.errors import KelpieError

_PARTNER_OF = {program: int(program[-1]) for program in EITHER_OF_BOTH}
_SPAD_NAMES = {f"S{spad}": spad for spad in range(4)}
_BEFORE_RANGES = (*MAPS[1:], "live_s", *Ranges._fields)
_MAPS = {
    "hitmap": ("hits", "n_frames", "hits_per_frame", "rate", "rate_error", "rate_uncorrected"),
    "dcr": (*MAPS, "dcr_uncorrected"),
    "crosstalk": ("crosstalk", "crosstalk_error", "crosstalk_uncorrected"),
}


def full_sensor(results: Sequence[xr.Dataset] | Mapping[str, xr.Dataset] | xr.Dataset) -> xr.Dataset:
    """Interleave the maps of single SPADs into the map of the whole sensor.

    The SPADs of a macropixel are numbered clockwise: S0 (0, 0), S1 (0, 1), S2 (1, 1), S3 (1, 0).
    Each result's program says where it goes, so their order does not matter.

    Args:
        results: Results of one analysis that have maps, for the programs `S0C` to `S3C` or `S0T` to `S3T`.
            Your own results, scans and their fits work too, as does one scan with a `program` dimension.
            For maps that have lost their `program`, pass a mapping with the keys `"S0"` to `"S3"`.
            Of `crosstalk`, pass up to three directions. A direction sits in the cell of S0's
            partner, and S0's cell holds the mean of the directions.

    Returns:
        A computed result with the maps of that analysis on 64 x 64, and `spad`, the number of each
        cell's SPAD. A SPAD without a result is NaN. For `dcr`, `hot`, `median_dcr` and `mean_dcr`
        are those of the whole sensor. Of other analyses, what is no map stays with its SPAD, along
        `of_spad`.

    Examples:
        >>> runs = [kx.open_run("demo/raw/dark", program=f"S{spad}C") for spad in range(4)]
        >>> kx.full_sensor([kx.dcr(run) for run in runs]).dcr.shape
        (64, 64)
    """
    by_spad = _by_spad(results)
    each = list(by_spad.values())
    quantity = each[0].attrs.get("analysis", "")
    same = ["bias_voltage_v", "drop_idle", *(["shutter_s"] if quantity == "hitmap" else [])]
    same = [name for name in same if all(name in one.coords and not one[name].ndim for one in each)]
    require_same(each, same, "Use runs that were taken and analysed alike.")
    if quantity not in _MAPS or MEASUREMENT_VERSION in each[0].attrs:
        return _any_maps(dict(zip(by_spad, computed(each), strict=True)))
    listed(each, "full_sensor", quantity)
    if quantity == "hitmap" and (by_file := [one for one in each if "file" in one.hits.dims]):
        raise KelpieError(f"{names_of(by_file)}: the hitmap is by file. Make it with by_file=False.")
    return _rates(dict(zip(by_spad, computed(each), strict=True)), quantity)


def _interleaved(by_spad: Mapping[int, xr.Dataset], name: Any) -> xr.Variable:
    """A cell without a value is NaN, False or empty text."""
    parts = {spad: each.variables[name].transpose(..., *MAP) for spad, each in by_spad.items()}
    first = next(iter(parts.values()))
    elsewhere = {"b": False, "O": "", "U": "", "M": "NaT", "m": "NaT"}.get(first.dtype.kind, np.nan)
    dtype = np.result_type(*(each.dtype for each in parts.values()), *[float] * (elsewhere is np.nan))
    sensor = np.full((*first.shape[:-2], 2 * SIDE, 2 * SIDE), elsewhere, dtype)
    for spad, part in parts.items():
        rows, cols = (by_spad[spad][dim].values for dim in MAP)
        _cells(sensor, spad)[..., rows[:, None], cols] = part.transpose(*first.dims).values
    return xr.Variable(first.dims, sensor, first.attrs, fastpath=True)


def _of_sensor(by_spad: Mapping[int, xr.Dataset], first_spad: int = 0) -> tuple[dict[str, Any], list[str]]:
    """The coordinates of the cells, and the notes."""
    spads = np.zeros((2 * SIDE, 2 * SIDE), np.int64)
    for spad in range(4):
        _cells(spads, spad)[:] = spad
    absent = [f"S{spad}" for spad in range(first_spad, 4) if spad not in by_spad]
    notes = [f"There is no result for {', '.join(absent)}; those cells are NaN."] if absent else []
    return {"row": np.arange(2 * SIDE), "col": np.arange(2 * SIDE), "spad": spads}, notes


def _any_maps(by_spad: Mapping[int, xr.Dataset]) -> xr.Dataset:
    """A plain Dataset, since the figures of a sensor cannot be derived from the maps in general."""
    each = list(by_spad.values())
    shared = [str(name) for name in each[0].variables if all(name in one.variables for one in each)]
    maps = [name for name in shared if all(set(MAP) <= set(one.variables[name].dims) for one in each)]
    if not set(maps) & set(each[0].data_vars) or max(one[dim].max() for one in each for dim in MAP) >= SIDE:
        raise KelpieError(
            f"full_sensor needs maps over the row and col of the sensor. {names_of(each)} has none."
        )
    for dim in {dim for one in each for name in maps for dim in one.variables[name].dims} - set(MAP):
        if not all(dim in one.dims and np.array_equal(one[dim], each[0][dim]) for one in each):
            raise KelpieError(f"{names_of(each)} do not go together: they differ in {dim}. Select the same.")
    cells, notes = _of_sensor(by_spad)
    variables = {name: variable(FULL_SENSOR.fields[name], values) for name, values in cells.items()}
    variables |= {name: _interleaved(by_spad, name) for name in maps}
    sizes = {dim: size for name in maps for dim, size in variables[name].sizes.items() if dim not in MAP}
    for name in (name for name in shared if name not in variables):
        parts = [one.variables[name] for one in each]
        if all(part.sizes.items() <= sizes.items() and part.dims == parts[0].dims for part in parts):
            is_common = name in each[0].coords and all(part.equals(parts[0]) for part in parts)
            variables[name] = parts[0] if is_common else xr.Variable.concat(parts, "of_spad")
    variables["of_spad"] = xr.Variable("of_spad", list(by_spad), {"long_name": "number of the SPAD"})
    if "nan_reason" not in variables:
        reasons = dict.fromkeys(
            f"{line} (S{spad})" for spad, one in by_spad.items() for line in reasons_of(one)
        )
        variables["nan_reason"] = variable(CHECKED["nan_reason"], "\n".join(reasons))
    attrs = joint_attrs(each, *notes)
    attrs = {"interleaved": attrs.pop("analysis", ""), **attrs}
    attrs.pop(MEASUREMENT_VERSION, None)
    return dataset_of(variables, set(variables) - set(each[0].data_vars), attrs)


def _rates(by_spad: Mapping[int, xr.Dataset], quantity: str) -> xr.Dataset:
    """Of the kinds whose figures are derived anew for the whole sensor."""
    each = list(by_spad.values())
    values: dict[Any, Any] = {
        name: _interleaved(by_spad, name).values for name in (*_MAPS[quantity], "masked") if name in each[0]
    }
    reasons = [line for result in by_spad.values() for line in reasons_of(result) if "few_hits" not in line]
    values["nan_reason"] = "\n".join(dict.fromkeys(reasons))
    if quantity == "crosstalk":
        _fill_first_spad(values["crosstalk"], values["crosstalk_error"])
        _fill_first_spad(values["crosstalk_uncorrected"], values["crosstalk_error"].copy())
    cells, notes = _of_sensor(by_spad, first_spad=quantity == "crosstalk")
    if len(distinct(each, "shutter_s")) > 1:
        notes.append("The runs have different shutters; each is normalised by its own.")
    values |= cells | {"quantity": quantity}
    for name in (name for name, field in CHECKED.items() if field.adds):
        if all(name in result for result in each):
            values[name] = sum(int(result[name]) for result in by_spad.values())
    sensor = labelled(FULL_SENSOR, values | joint_provenance(each), joint_attrs(each, *notes))
    if quantity == "dcr":
        parts = {spad: _before_ranges(result) for spad, result in by_spad.items()}
        error, lower, upper, live_s, *ranges = (_interleaved(parts, name).values for name in _BEFORE_RANGES)
        rate = Estimate(values["dcr"], error, lower, upper)
        whole: Any = summarised(sensor, rate, live_s, Ranges(*ranges)).variables
        sensor = labelled(FULL_SENSOR, whole, sensor.attrs)
    return withheld(sensor, faults_of(sensor))


def _before_ranges(dcr: xr.Dataset) -> xr.Dataset:
    """The counting errors of a `dcr` apart from its ranges, which do not average out over pixels."""
    with np.errstate(divide="ignore", invalid="ignore"):
        _, rate, live_s, ranges = counted_rates(dcr)
    is_stated = dcr.variables["dcr_lower"].transpose(*MAP).notnull().values
    maps = (np.where(is_stated, each, np.nan) for each in (*rate[1:], live_s, *ranges))
    return assigned(dcr, **{name: (MAP, each) for name, each in zip(_BEFORE_RANGES, maps, strict=True)})


def _cells(sensor: NDArray[Any], spad: int) -> NDArray[Any]:
    row, col = SPAD_CELLS[spad]
    return sensor[..., row::2, col::2]


def _by_spad(results: Any) -> dict[int, xr.Dataset]:
    if isinstance(results, xr.DataTree):
        results = results.children
    elif isinstance(results, xr.Dataset | xr.DataArray) and "program" in results.dims:
        results = [results.isel(program=each) for each in range(results.sizes["program"])]
    if isinstance(results, xr.Dataset | xr.DataArray | str) or not isinstance(results, Iterable):
        raise KelpieError(f"full_sensor needs a list of results, not one {type(results).__name__}.")
    keyed = results.items() if isinstance(results, Mapping) else enumerate(results)
    named = {str(key).strip().upper(): as_dataset(each) for key, each in keyed}
    analyses = list(dict.fromkeys(each.attrs.get("analysis", "your own") for each in named.values()))
    if len(analyses) != 1:
        raise KelpieError(
            f"full_sensor needs results of one analysis, and got {' and '.join(analyses) or 'none'}. "
            "Pass those of one."
        )
    cell_of = _PARTNER_OF if analyses == ["crosstalk"] else SPAD_OF
    by_spad: dict[int, xr.Dataset] = {}
    modes = set()
    for key, result in named.items():
        name = result.attrs.get("run", "A result")
        program = (
            result["program"].item() if "program" in result.coords and not result["program"].ndim else ""
        )
        spad = cell_of.get(program) if program else _SPAD_NAMES.get(key[:2])
        if spad is None:
            raise KelpieError(
                f"{name} is of the program {program or 'unknown'}, which names no single SPAD. "
                f"Use runs of {', '.join(cell_of)}."
            )
        if spad in by_spad:
            raise KelpieError(f"{name} is a second result for S{spad}. Combine them with kx.pool first.")
        modes |= {field_of(program)} if program else set()
        if len(modes) > 1:
            raise KelpieError(
                f"{name}: the results mix counts and timestamps. Use one of the two for all SPADs."
            )
        by_spad[spad] = result
    return by_spad


def _fill_first_spad(crosstalk: NDArray[np.float64], error: NDArray[np.float64]) -> None:
    values, errors = (np.stack([_cells(sensor, spad) for spad in (1, 2, 3)]) for sensor in (crosstalk, error))
    n_directions = (~np.isnan(values)).sum(axis=0)
    n_directions = np.where(n_directions > 0, n_directions, np.nan)
    _cells(crosstalk, 0)[:] = np.nansum(values, axis=0) / n_directions
    _cells(error, 0)[:] = np.sqrt(np.nansum(errors**2, axis=0)) / n_directions


def _from_version_1(old: xr.Dataset) -> Any:
    """Only maps were stored. They give the rates, but not the accidentals of a cross-talk."""
    if "rate_uncorrected" in old:
        stated_s = float(old.frame_period_s)
        factor = stated_s / (stated_s + stored_overhead_s(old))
        return {"rate": old.rate_uncorrected * factor}
    if "dcr_uncorrected" not in old or Provenance.of(old).gates:
        return {}
    stored: dict[str, Any] = {name: old[f"{name}_uncorrected"].variable for name in MAPS}
    if "dcr_corrected" in old:
        shutter_s = float(old.shutter_s)
        stored = {name: -np.log1p(-rate * shutter_s) / shutter_s for name, rate in stored.items()}
        stored |= {"dcr": old.dcr_corrected.variable, "dcr_error": old.dcr_corrected_error.variable}
    # The error of a count is its root, so the maps give the live time. Without hits, take the usual one.
    live_s = (old.dcr_uncorrected / old.dcr_error_uncorrected**2).values
    usual_s = np.nanmedian(live_s) if np.isfinite(live_s).any() else np.nan
    readout = readout_share(float(old.shutter_s), float(old.frame_period_s))
    ranges = Ranges(readout=readout, is_counter="dcr_corrected" not in old)
    rate = Estimate(*(stored[name].values for name in MAPS))
    return summarised(old, rate, np.where(np.isfinite(live_s), live_s, usual_s), ranges)


def _draw_map(ax: Any, result: xr.Dataset, *, log: bool | None = None) -> Any:
    made_of = next((kind for kind in (DCR, CROSSTALK) if kind.name in result), HITMAP)
    return made_of.display.views["map"].draw(ax, result, log=log)


# Counts are floats here, since a SPAD that was not measured is NaN.
FULL_SENSOR = register(
    Kind(
        name="full_sensor",
        fields={
            name: replace(
                kind.fields[name],
                type="bool" if name == "hot" else "float64",
                leading=None,
                adds=False,
                optional=label,
            )
            for label, kind, names in (
                ("hitmap", HITMAP, _MAPS["hitmap"]),
                ("dcr", DCR, tuple(RATES)),
                ("crosstalk", CROSSTALK, _MAPS["crosstalk"]),
                ("format_1_crosstalk", CROSSTALK, ("crosstalk_error_uncorrected",)),
            )
            for name in names
        }
        | STATISTICAL
        | STORED_ONLY
        | {
            "spad": coordinate("int64", MAP, "number of the SPAD in its macropixel"),
            "quantity": parameter(("hitmap", "dcr", "crosstalk"), "analysis that the map is made of"),
        }
        | PIXELS
        | PROVENANCE,
        migration=Migration(
            renamed=RENAMED
            | {name: f"{name}_uncorrected" for name in ("rate", "crosstalk", "crosstalk_error")},
            derive=_from_version_1,
        ),
        display=Display(
            views={
                "map": View(_draw_map, "Full sensor"),
                "distribution": View(
                    DCR.display.views["distribution"].draw, suits=lambda result: "dcr" in result
                ),
            }
        ),
    )
)
