"""Cross-talk between the SPADs of a macropixel, from a "both" run and an "either" run."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from kelpiex._camera.metadata import readout_share
from kelpiex._camera.programs import EITHER_OF_BOTH
from kelpiex._camera.settings import are_known_to_differ
from kelpiex._dataset.dataset import run_in
from kelpiex._engine.finished import listed
from kelpiex._engine.graph import task
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, View
from kelpiex._engine.measurement import Plan, lazy_result
from kelpiex._engine.registry import register
from kelpiex._measurements.rates.hitmap import HITMAP, hitmap, with_saturation_explained
from kelpiex._measurements.rates.views import by_direction, crosstalk_map
from kelpiex._physics.sensor.rates import is_hot
from kelpiex._schema.labelled import variable
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import explained, faults_of
from kelpiex._schema.shared import (
    CHECKED,
    FILES,
    HITS,
    MAP,
    PIXELS,
    PROVENANCE,
    SETTINGS,
)
from kelpiex._schema.spec import Field, Migration, close, parameter
from kelpiex._util.errors import KelpieError

_TAKEN = ("hits", "n_frames", "saturated_frames", *CHECKED)


def crosstalk(*, both: xr.Dataset, either: xr.Dataset, drop_idle: bool = False) -> xr.Dataset:
    """Measure the chance that one SPAD of a macropixel fires the other.

    It is the rate at which both SPADs fired, less the accidental coincidences, over the rate at which
    either did. Each run is normalised by its own exposure: frames times shutter, or frames alone when
    neither shutter is known.

    Two SPADs that share the rate r of "either" meet by chance at up to (r / 2)^2 * shutter, which they
    reach if the chip's coincidence window is the whole shutter. That window is not known, so half of this is
    taken off, and the other half is part of the error. A short shutter makes it small.

    Args:
        both: A `coincS0S1`, `coincS0S2` or `coincS0S3` run, or its hitmap.
        either: The `ORS0S1`, `ORS0S2` or `ORS0S3` run of the same direction, or its hitmap.
        drop_idle: Leaves every frame that looks idle out of the exposures. Most dark "both" frames may.

    Returns:
        A lazy result with `crosstalk` and `crosstalk_error` (NaN without "either" counts), `hot`,
        and `pooled_crosstalk` over the pixels that are not hot, with its error. The bare ratios are
        `crosstalk_uncorrected` and `pooled_crosstalk_uncorrected`.

    Raises:
        KelpieError: The runs are no pair, or only one of their shutters is known.

    Examples:
        >>> both, either = (kx.open_run("demo/raw/crosstalk", program=p) for p in ("coincS0S1", "ORS0S1"))
        >>> result = kx.crosstalk(both=both, either=either).compute()
        >>> print(f"{result.pooled_crosstalk:.2%} +- {result.pooled_crosstalk_error:.2%}")
        1.18% +- 0.16%
    """
    top, bottom = _hitmap_of(both, drop_idle), _hitmap_of(either, drop_idle)
    _require_pair(top, bottom)
    shutters = [float(each.shutter_s) or np.nan for each in (top, bottom)]
    masked = top.masked.variable | bottom.masked.variable
    coords = {"row": top.row, "col": top.col, "masked": masked, "drop_idle": top.drop_idle}
    coords |= {"shutter_s": shutters[0], "either_shutter_s": shutters[1]}
    files = {name: np.concatenate([top[name].values, bottom[name].values]) for name in FILES}
    provenance = {name: top[name] for name in SETTINGS} | files | {"file": np.arange(len(files["file"]))}

    record = Provenance.of(top).using(either=bottom).noting(*Provenance.of(bottom).cautions)
    if np.isnan(shutters[0]):
        record = record.noting("Neither shutter is known, so they are assumed to be equal.")
    plan, attrs = Plan([], coords, _collect, optional=["counts"]), record.attrs(top.attrs)
    return lazy_result(CROSSTALK, plan, [_gathered(top), _gathered(bottom)], provenance, attrs)


def _gathered(hitmap: xr.Dataset) -> Delayed:
    """The sums of a lazy or computed hitmap, as one task."""
    sums = {name: hitmap.variables[name] for name in _TAKEN if name in hitmap}
    arrays = [
        each.transpose(*MAP, ..., missing_dims="ignore").to_base_variable().chunk(-1)
        for each in sums.values()
    ]
    chunks = [array.data.to_delayed(optimize_graph=False).item() for array in arrays]
    return task("gather", partial(_dataset, list(sums)), chunks, list(sums))


def _dataset(names: list[str], *sums: Any) -> xr.Dataset:
    return xr.Dataset({name: variable(HITMAP.fields[name], s) for name, s in zip(names, sums, strict=True)})


def _collect(both: xr.Dataset, either: xr.Dataset) -> dict[str, Any]:
    values: dict[str, Any] = {
        f"{role}_{name}": each[source].copy()
        for role, each in (("both", both), ("either", either))
        for name, source in (("hits", "hits"), ("frames", "n_frames"))
    }
    of_both = ["saturated_frames", *(name for name, field in CHECKED.items() if field.adds)]
    values |= {name: both.get(name, 0) + either.get(name, 0) for name in of_both}
    return values | {"nan_reason": "\n".join(faults_of(both, either))}


def _hitmap_of(data: xr.Dataset, drop_idle: bool) -> xr.Dataset:
    if run_in(data) is not None:
        return hitmap(data, drop_idle=drop_idle)
    (result,) = listed([data], "crosstalk", "hitmap")
    if "file" in result.hits.dims or bool(result.drop_idle) != drop_idle:
        raise KelpieError(
            f"crosstalk needs a hitmap with by_file=False and drop_idle={drop_idle}. Pass the run."
        )
    return result


def _require_pair(both: xr.Dataset, either: xr.Dataset) -> None:
    names = f"{both.attrs.get('run', 'both')} and {either.attrs.get('run', 'either')}"
    programs = both.program.item(), either.program.item()
    if (
        "occupancy" in both
        or "occupancy" in either
        or (any(programs) and programs not in EITHER_OF_BOTH.items())
    ):
        raise KelpieError(
            f"{names} are no cross-talk pair: both= holds {programs[0]!r} and either= holds {programs[1]!r}. "
            "Pass coincS0S1 as both= with ORS0S1 as either=, and likewise for S0S2 and S0S3."
        )
    if bool(both.shutter_s > 0) != bool(either.shutter_s > 0):
        raise KelpieError(
            f"{names}: shutter_s is known for only one of them. Open both with their shutter_s."
        )
    if are_known_to_differ(float(both.bias_voltage_v), float(either.bias_voltage_v)):
        raise KelpieError(f"{names} were taken at different bias voltages. Use two runs at the same one.")
    if not all(np.array_equal(both[dim], either[dim]) for dim in ("row", "col")):
        raise KelpieError(f"{names} hold different pixels. Select the same rows and columns of both.")


def _derive(r: xr.Dataset) -> xr.Dataset:
    maps = [name for name, field in CROSSTALK.fields.items() if field.adds and field.dims and name in r]
    r = r.assign({name: r[name].variable * ~r.masked.variable for name in maps})
    both, either = r.both_hits.variable, r.either_hits.variable
    observed = (r.both_frames.variable > 0) & (r.either_frames.variable > 0)
    shutters_s = np.nan_to_num([float(r.shutter_s), float(r.either_shutter_s)], nan=1)
    both_exposure, either_exposure = (
        r[f"{role}_frames"].variable.where(observed) * shutter_s
        for role, shutter_s in zip(("both", "either"), shutters_s, strict=True)
    )
    both_rate, either_rate = both / both_exposure, either / either_exposure
    hot, usable = is_hot(either_rate, either_exposure), observed
    if "saturated_frames" in r:
        usable = usable & (r.saturated_frames.variable == 0)
        r = with_saturation_explained(r, "their counts, and no crosstalk")
    # H (H - 1) estimates the square of a Poisson mean without bias.
    by_chance = either_rate * (either - 1) / either_exposure * shutters_s[0] / 4
    terms = both_rate, both_rate / both_exposure, by_chance, either_rate, either_rate / either_exposure
    one_count = 1 / both_exposure.where(usable)
    each, each_error = _chance([term.where(usable) for term in terms], one_count)
    totals = [term.where(usable & ~hot).sum() for term in terms]
    pooled, pooled_error = _chance(totals, one_count.fillna(0).max())
    if mismatch := _exposure_mismatch(r):
        each_error, pooled_error = (
            np.hypot(each_error, mismatch * each),
            np.hypot(pooled_error, mismatch * pooled),
        )
    if np.isnan(pooled) and usable.any():
        r = explained(r, "few_hits", "The 'either' run has no count, so there is no pooled_crosstalk.")
    all_both, all_either = (rate.where(~hot).sum() for rate in (both_rate, either_rate))
    return r.assign(
        crosstalk=each,
        crosstalk_error=each_error,
        crosstalk_uncorrected=both_rate / either_rate.where(either > 0),
        pooled_crosstalk=pooled,
        pooled_crosstalk_error=pooled_error,
        pooled_crosstalk_uncorrected=all_both / all_either.where(all_either > 0),
        hot=hot,
    )


def _exposure_mismatch(r: xr.Dataset) -> float:
    """The share by which a live readout would change the ratio of the rates. It is 0 for equal shutters."""
    both_s, either_s, period_s = (
        float(r[name]) for name in ("shutter_s", "either_shutter_s", "frame_period_s")
    )
    if not are_known_to_differ(both_s, either_s):
        return 0.0
    # The period of the "either" run is not stored. Either firmware may have taken it.
    of_either = (readout_share(either_s, each) for each in (None, period_s - both_s + either_s))
    return max(abs(1 - (1 - readout_share(both_s, period_s)) / (1 - each)) for each in of_either)


def _chance(rates: list[Any], one: Any) -> Any:
    """The cross-talk and its error. `one` is the rate of one "both" count."""
    both, both_variance, by_chance, either, either_variance = rates
    either, both_variance = either.where(either > 0), np.maximum(both_variance, one**2)
    # The rates of a hot macropixel's SPADs are far from equal, and its "both" counts show it.
    half_range = np.minimum(by_chance, both + 2 * np.sqrt(both_variance)) / 2
    chance = (both - half_range) / either
    return chance, np.sqrt(both_variance + half_range**2 + chance**2 * either_variance) / either


def _of_hitmap(both: xr.Dataset, *, either: xr.Dataset) -> xr.Dataset:
    return crosstalk(both=both, either=either, drop_idle=bool(both.drop_idle))


CROSSTALK = register(
    Kind(
        name="crosstalk",
        rank=20,
        fields={
            "crosstalk": Field("float64", MAP, "cross-talk probability"),
            "crosstalk_error": Field("float64", MAP, "error of the cross-talk probability"),
            "pooled_crosstalk": Field("float64", (), "cross-talk probability without hot pixels"),
            "pooled_crosstalk_error": Field("float64", (), "error of the pooled probability"),
            "crosstalk_uncorrected": Field("float64", MAP, "rate of both SPADs over the rate of either"),
            "pooled_crosstalk_uncorrected": Field("float64", (), "that ratio without hot pixels"),
            "crosstalk_error_uncorrected": Field("float64", MAP, "error of the ratio", optional="format_1"),
            "pooled_crosstalk_error_uncorrected": Field(
                "float64", (), "error of the pooled ratio", optional="format_1"
            ),
            "saturated_frames": HITS["saturated_frames"],
            "hot": Field("bool", MAP, "hot pixel"),
            "both_hits": Field("int64", MAP, "counts of both SPADs", adds=True),
            "both_frames": Field("int64", MAP, "frames of the 'both' run", adds=True),
            "either_hits": Field("int64", MAP, "counts of either SPAD", adds=True),
            "either_frames": Field("int64", MAP, "frames of the 'either' run", adds=True),
            "either_shutter_s": parameter("float64", "open shutter time of the 'either' run", "s"),
            "drop_idle": HITS["drop_idle"],
        }
        | PIXELS
        | PROVENANCE,
        relations={
            "crosstalk_uncorrected is the ratio of the two rates": lambda r: close(
                r.crosstalk_uncorrected,
                (r.both_hits / r.both_frames / r.shutter_s.fillna(1))
                / (r.either_hits / r.either_frames / r.either_shutter_s.fillna(1)),
            )
        },
        migration=Migration(
            renamed={
                f"{pooled}crosstalk{error}": f"{pooled}crosstalk{error}_uncorrected"
                for pooled in ("", "pooled_")
                for error in ("", "_error")
            },
            derive=_derive,
        ),
        computation=Computation(
            version=3,
            follows="hitmap",
            make=_of_hitmap,
            derive=_derive,
            needs=lambda run: (
                None if "either" in run.given else "cross-talk needs the partner run. Pass it as either=."
            ),
        ),
        choice=Choice(
            suits=lambda run: run.program in EITHER_OF_BOTH,
            by_default=lambda run: run.campaign or "either" in run.given,
            partner=("either", EITHER_OF_BOTH),
        ),
        display=Display(
            views={"map": View(crosstalk_map, "Cross-talk")},
            together=View(by_direction, "Cross-talk by direction"),
            title="Cross-talk in a macropixel",
            headlines={
                "crosstalk": Headline(
                    "pooled_crosstalk",
                    "Cross-talk",
                    percent=True,
                    scanned=True,
                    meaning="Cross-talk leaves out hot pixels. Its error covers the accidentals.",
                )
            },
        ),
    )
)
