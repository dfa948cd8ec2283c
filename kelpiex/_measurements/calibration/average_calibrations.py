"""One calibration from those of several SPADs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._engine.finished import distinct, joint_attrs, joint_provenance, listed, names_of, require_same
from kelpiex._measurements.calibration.tdc_tables import as_calibration, tap_model
from kelpiex._util.errors import KelpieError


def average_calibrations(calibrations: Sequence[xr.Dataset]) -> xr.Dataset:
    """Average the tables of several SPADs, for a program such as `ORT` that does not say which fired.

    Args:
        calibrations: Calibrations of one model and order, without delays. Dense ones need one clock.

    Returns:
        A calibration with the mean times. A pixel that is dead in some takes the mean of the rest.

    Examples:
        >>> for width in (74.0, 76.0):
        ...     np.save(f"taps{width}.npy", np.full((32, 32, 8), width))
        >>> tables = [kx.load_calibration(f"taps{width}.npy") for width in (74.0, 76.0)]
        >>> float(kx.average_calibrations(tables).lap.mean())
        600.0
    """
    each = listed(calibrations, "average_calibrations", "calibrate_tdc")
    first = each[0]
    same = ["model", "order", *(["clock_period_s"] if first.model == "dense" else [])]
    require_same(each, same, "Average calibrations that were made alike.")
    if any("delay" in one for one in each):
        raise KelpieError(
            f"{names_of(each)}: some hold pixel delays. Average first, then run calibrate_delays."
        )
    if not all(np.array_equal(one[dim], first[dim]) for one in each for dim in ("row", "col")):
        raise KelpieError(f"{names_of(each)} hold different pixels. Select the same rows and columns of all.")

    def mean(tables: list[xr.Variable]) -> Any:
        return (
            xr.Variable.concat(tables, "calibration").mean("calibration").transpose("row", "col", ...).values
        )

    n_codes = max(one.sizes["code"] for one in each)
    if first.model == "taps":
        values = tap_model(mean([one.tap_width.variable for one in each]), n_codes, first.order.item())
    else:
        # Past its edge, a dense table stays at the end of the period.
        tables = [
            one.code_time.variable.pad(code=(0, n_codes - one.sizes["code"]), mode="edge") for one in each
        ]
        values = {"code_time": mean(tables), "model": "dense"}
    n_dead = np.sum([one.dead.transpose("row", "col").values for one in each], axis=0)
    notes = [f"This is the mean of {len(each)} calibrations."]
    if partly := ((n_dead > 0) & (n_dead < len(each))).sum():
        notes.append(f"{partly} pixels are dead in some of them, and take the mean of the others.")
    decided = set(distinct(each, "favoured_order")) - {"undecided"}
    values |= {
        "favoured_order": decided.pop() if len(decided) == 1 else "undecided",
        "order": first.order.item(),
    }
    values |= {"row": first.row.values, "col": first.col.values}
    return as_calibration(values | joint_provenance(each), joint_attrs(each, *notes))
