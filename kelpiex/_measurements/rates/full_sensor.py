"""The 64 x 64 map of single SPADs, from the results of several runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._camera.programs import EITHER_OF_BOTH, SPAD_CELLS, SPAD_OF
from kelpiex._engine.finished import computed, distinct, joint_attrs, joint_provenance, listed, require_same
from kelpiex._engine.kind import Display, Kind, View
from kelpiex._engine.registry import register
from kelpiex._measurements.rates.crosstalk import CROSSTALK
from kelpiex._measurements.rates.dcr import DCR, MAPS, RATES, RENAMED, STORED_ONLY, summarised
from kelpiex._measurements.rates.hitmap import HITMAP, stored_overhead_s
from kelpiex._schema.labelled import labelled
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of, reasons_of, withheld
from kelpiex._schema.shared import (
    CHECKED,
    MAP,
    PIXELS,
    PROVENANCE,
)
from kelpiex._schema.spec import Migration, coordinate, parameter
from kelpiex._util.errors import KelpieError

_PARTNER_OF = {program: int(program[-1]) for program in EITHER_OF_BOTH}
_MAPS = {
    "hitmap": ("hits", "n_frames", "hits_per_frame", "rate", "rate_error", "rate_uncorrected"),
    "dcr": (*MAPS, "dcr_uncorrected"),
    "crosstalk": ("crosstalk", "crosstalk_error", "crosstalk_uncorrected"),
}


def full_sensor(results: Sequence[xr.Dataset] | Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Interleave the maps of single SPADs into the map of the whole sensor.

    The SPADs of a macropixel are numbered clockwise: S0 (0, 0), S1 (0, 1), S2 (1, 1), S3 (1, 0).
    Each result's program says where it goes, so their order does not matter.

    Args:
        results: Results of `dcr` or of `hitmap` for programs `S0C` to `S3C`, or `S0T` to `S3T`; or
            of `crosstalk` for up to three directions. A direction sits in the cell of S0's
            partner, and S0's cell holds the mean of the directions.

    Returns:
        A computed result with the maps of that analysis on 64 x 64, and `spad`, the number of each
        cell's SPAD. A SPAD without a result is NaN. For `dcr`, `hot`, `median_dcr` and `mean_dcr`
        are those of the whole sensor.

    Examples:
        >>> runs = [kx.open_run("demo/raw/dark", program=f"S{spad}C") for spad in range(4)]
        >>> kx.full_sensor([kx.dcr(run) for run in runs]).dcr.shape
        (64, 64)
    """
    each = listed(results, "full_sensor", "hitmap", "dcr", "crosstalk")
    quantity = each[0].attrs["analysis"]
    spads = _spads(each, quantity)
    same = ["bias_voltage_v", "drop_idle", *(["shutter_s"] if quantity == "hitmap" else [])]
    require_same(each, same, "Use runs that were taken and analysed alike.")
    by_spad = dict(zip(spads, computed(each), strict=True))
    if quantity == "dcr":
        by_spad = {spad: r.assign(live_s=r.n_frames * float(r.shutter_s)) for spad, r in by_spad.items()}

    def interleaved(name: str, elsewhere: Any = np.nan) -> NDArray[Any]:
        sensor = np.full((2 * SIDE, 2 * SIDE), elsewhere)
        for spad, result in by_spad.items():
            _cells(sensor, spad)[np.ix_(result.row.values, result.col.values)] = result[name].transpose(
                "row", "col"
            )
        return sensor

    values: dict[Any, Any] = {name: interleaved(name) for name in _MAPS[quantity] if name in each[0]}
    values["masked"] = interleaved("masked", False)
    reasons = [line for result in by_spad.values() for line in reasons_of(result) if "few_hits" not in line]
    values["nan_reason"] = "\n".join(dict.fromkeys(reasons))
    if quantity == "crosstalk":
        _fill_first_spad(values["crosstalk"], values["crosstalk_error"])
        _fill_first_spad(values["crosstalk_uncorrected"], values["crosstalk_error"].copy())
    values["spad"] = np.zeros((2 * SIDE, 2 * SIDE), np.int64)
    for spad in range(4):
        _cells(values["spad"], spad)[:] = spad

    absent = [f"S{spad}" for spad in range(quantity == "crosstalk", 4) if spad not in by_spad]
    notes = [f"There is no result for {', '.join(absent)}; those cells are NaN."] if absent else []
    if len(distinct(each, "shutter_s")) > 1:
        notes.append("The runs have different shutters; each is normalised by its own.")
    values |= {"row": np.arange(2 * SIDE), "col": np.arange(2 * SIDE), "quantity": quantity}
    for name in (name for name, field in CHECKED.items() if field.adds):
        if all(name in result for result in each):
            values[name] = sum(int(result[name]) for result in by_spad.values())
    sensor = labelled(FULL_SENSOR, values | joint_provenance(each), joint_attrs(each, *notes))
    if quantity == "dcr":
        sensor = labelled(FULL_SENSOR, summarised(sensor, interleaved("live_s")).variables, sensor.attrs)
    return withheld(sensor, faults_of(sensor))


def _cells(sensor: NDArray[Any], spad: int) -> NDArray[Any]:
    row, col = SPAD_CELLS[spad]
    return sensor[row::2, col::2]


def _spads(results: list[xr.Dataset], quantity: str) -> list[int]:
    cell_of = _PARTNER_OF if quantity == "crosstalk" else SPAD_OF
    spads: list[int] = []
    for result in results:
        name, program = result.attrs.get("run", "A result"), result.program.item()
        if program not in cell_of:
            raise KelpieError(
                f"{name} is of the program {program or 'unknown'}, which names no single SPAD. "
                f"Use runs of {', '.join(cell_of)}."
            )
        if cell_of[program] in spads:
            raise KelpieError(
                f"{name} is a second result for S{cell_of[program]}. Combine them with kx.pool first."
            )
        if quantity != "crosstalk" and program[-1] != results[0].program.item()[-1]:
            raise KelpieError(
                f"{name}: the results mix counts and timestamps. Use one of the two for all SPADs."
            )
        if quantity == "hitmap" and "file" in result.hits.dims:
            raise KelpieError(f"{name}: the hitmap is by file. Make it with by_file=False.")
        spads.append(cell_of[program])
    return spads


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
    stored = {name: old[f"{name}_uncorrected"].variable for name in MAPS}
    if "dcr_corrected" in old:
        shutter_s = float(old.shutter_s)
        stored = {name: -np.log1p(-rate * shutter_s) / shutter_s for name, rate in stored.items()}
        stored |= {"dcr": old.dcr_corrected.variable, "dcr_error": old.dcr_corrected_error.variable}
    # The error of a count is its root, so the maps give the live time. Without hits, take the usual one.
    live_s = (old.dcr_uncorrected / old.dcr_error_uncorrected**2).values
    usual_s = np.nanmedian(live_s) if np.isfinite(live_s).any() else np.nan
    return summarised(old.assign(stored), np.where(np.isfinite(live_s), live_s, usual_s))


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
