"""The joint distribution added up along the sum or the difference of the two positions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, View
from kelpiex._engine.registry import register
from kelpiex._measurements.imaging import views as imaging
from kelpiex._measurements.imaging.delays import Missed, with_delayed_pairs
from kelpiex._measurements.imaging.joint import (
    INHERITED,
    crosstalk_shifts,
    made_from,
    removed_crosstalk,
    square,
    whole_joint,
    with_reasons,
)
from kelpiex._physics.imaging.pixel_pairs import ONTO, Geometry
from kelpiex._physics.imaging.spot_fit import MIN_SIGMAS, NARROWEST, WIDTH, Peak, Projected, Spot
from kelpiex._schema.reasons import explained
from kelpiex._schema.shared import MAP, uncorrected, with_error
from kelpiex._schema.spec import Field, Migration, coordinate, parameter
from kelpiex._style.style import Caption
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POOR_FIT = 2.0
_SPOT = ("centre_row", "centre_col", "width_row", "width_col")
_CORRECTED = ("excess", "n_pairs", "width_row", "width_col")


def project(joint: xr.Dataset, onto: str) -> xr.Dataset:
    """Add up a joint distribution at the sum or the difference of its two positions, and fit the peak.

    Pairs that are anti-correlated in position, as in a crystal's far field, peak in the sum projection.
    Pairs that land together, as in its near field, peak in the minus projection.

    Args:
        joint: A fresh or loaded result of `joint_distribution`.
        onto: `"sum"` or `"minus"`.

    Returns:
        A computed result with the map `excess` (row, col), its `excess_error` and the fitted `model`.
        Like the joint distribution, the map holds each pair twice. `n_pairs` counts each once, within
        four widths of the peak, and includes those whose photons landed in one pixel. `centre_row`,
        `centre_col`, `width_row` and `width_col` are those of a Gaussian, in pixels, and are freed of the
        pixels' own size and of masks. Each has an `_error`. Without a significant peak these four are
        NaN, and `n_pairs` is that of the whole map.

    Examples:
        >>> _ = kx.simulate("far", nframes=5000, tail=False, pair_field="far", pairs_per_frame=10)
        >>> peak = kx.project(kx.joint_distribution(kx.open_run("far", clock_period_s=100e-9)), "sum")
        >>> print(f"{peak.width_row:.1f} pixels")
        0.8 pixels
    """
    if not isinstance(onto, str) or onto not in ONTO:
        raise KelpieError(f"onto is {onto!r}. Use 'sum' or 'minus'.")
    joint, missed = with_delayed_pairs(whole_joint(joint))
    geometry, variance = Geometry(joint.row.values, joint.col.values), square(joint.excess_error) ** 2
    projected = Projected(geometry, onto, square(joint.excess), variance)
    cells, copies = projected.cells, projected.copies
    size = cells.rows.size, cells.cols.size
    by_cell = [
        np.bincount(cells.cells[a, b], moves, size[0] * size[1]) for a, b, moves in crosstalk_shifts(joint)
    ]
    shifts = np.reshape(by_cell, (-1, *size)) / copies
    systematic = (shifts**2).sum(axis=0)
    if onto == "minus":  # each error of the cross-talk is then that of one cell, and so is in the fit
        projected, shifts = replace(projected, systematic=systematic), shifts[:0]
    fit, peak = projected.plain, projected.peak()
    is_hidden = bool(joint.hidden_radius) and (peak.is_hidden if peak else onto == "minus")
    peak = None if is_hidden or joint.common_light_unknown else peak

    def where_observed(values: Any) -> Any:
        return np.where(projected.observed, copies * values, np.nan)

    values: dict[str, Any] = {
        "row": cells.rows,
        "col": cells.cols,
        "onto": onto,
        "excess": where_observed(fit.excess),
        "excess_error": where_observed(np.sqrt(fit.variance + (shifts**2).sum(axis=0))),
        "model": where_observed(peak.spot.model if peak else np.nan),
        "peak_found": bool(peak),
        **_spot_values(peak and peak.spot, np.r_[shifts, _common_shift(joint, projected)][:, fit.fitted]),
        **_counted(joint, projected, peak, shifts, missed),
        **_uncorrected(joint, projected),
    }
    is_unresolved = bool(peak) and np.isnan(values["width_row"] + values["width_col"])
    is_bound = is_hidden or bool(joint.common_light_unknown)
    values["n_pairs_upper"] = _all_pairs(joint, projected) + missed.hinted if is_bound else np.nan
    # The pairs within one pixel follow from the width, and are most of a peak that is too narrow for one.
    if is_bound or (is_unresolved and peak and onto == "minus" and not peak.spot.values[1:3].any()):
        values |= dict.fromkeys(("n_pairs", "n_pairs_error"), np.nan)

    notes = []
    if peak and peak.spot.reduced_chi2 > _POOR_FIT:
        notes.append("A Gaussian describes this projection poorly, so the errors of the fit are scaled up.")
    result = made_from(joint, PROJECT, values, *notes)
    if is_bound:
        return with_reasons(result, joint)
    if not peak:
        return explained(
            result, "peak", f"The {onto} projection has no peak of {MIN_SIGMAS} sigma that can be fitted."
        )
    if is_unresolved:
        return explained(result, "width", "The peak is far narrower than a pixel. Magnify the image.")
    return result


def _common_shift(joint: xr.Dataset, projected: Projected) -> Any:
    """How far the error of the common light moves the cells, all together."""
    if not joint.common_light_error:
        return np.zeros((0, *projected.observed.shape))
    spread = projected.cells.of(np.nan_to_num(square(joint.accidentals)))
    return spread[None] * float(joint.common_light_error) / max(spread[projected.plain.fitted].sum(), 1)


def _spot_values(spot: Spot | None, shifts: Any) -> dict[str, Any]:
    if not spot:
        return dict.fromkeys((*_SPOT, *(f"{name}_error" for name in _SPOT), "reduced_chi2"), np.nan)
    scale = spot.reduced_chi2 if spot.reduced_chi2 > _POOR_FIT else 1
    errors = np.sqrt(np.diag(spot.covariance) * scale + ((spot.response @ shifts.T) ** 2).sum(axis=1))
    values = {"reduced_chi2": spot.reduced_chi2}
    for name, value, error in zip(_SPOT, spot.values[1:], errors[1:], strict=True):
        unresolved = name.startswith("width") and value < 1.5 * NARROWEST
        values |= {name: np.nan if unresolved else value, f"{name}_error": np.nan if unresolved else error}
    return values


def _counted(
    joint: xr.Dataset, projected: Projected, peak: Peak | None, shifts: Any, missed: Missed
) -> dict[str, float]:
    """The excess in the peak, and what the fit puts on pairs of working pixels that cannot be observed."""
    fit, cells = projected.plain, projected.cells
    counted = fit.fitted & fit.near(peak.spot.values) if peak else fit.fitted
    n_pairs, variance = fit.excess[counted].sum(), 0.0
    response = counted[fit.fitted].astype(np.float64)  # how far a count in each cell moves the result
    if peak:
        works = np.isfinite(joint.avalanches.transpose(*MAP).values.ravel())
        unseen = cells.of(peak.weights * (np.outer(works, works) & ~projected.seen)) * projected.copies / 2
        values = peak.spot.values
        added = (fit.gaussian(values) * unseen).sum()
        steps = np.diag(1e-4 * np.r_[max(values[0], 1), values[WIDTH], values[WIDTH]])
        slopes = [((fit.gaussian(values + step) * unseen).sum() - added) / step.sum() for step in steps]
        n_pairs, response = n_pairs + added, response + slopes @ peak.spot.response
        if peak.ridge:
            variance += (2 * peak.ridge.relative_area_error * added) ** 2
    variance += response**2 @ fit.variance[fit.fitted] + ((shifts[:, fit.fitted] @ response) ** 2).sum()
    if removed := removed_crosstalk(joint):  # each photon of a pair has its halo
        variance += (2 * removed.total_error * n_pairs) ** 2
    if joint.common_light_error:
        spread = cells.of(np.nan_to_num(square(joint.accidentals if joint.common_light else joint.excess)))
        variance += (float(joint.common_light_error) * spread[counted].sum() / spread[fit.fitted].sum()) ** 2
    if peak:
        share = missed.shares.get((peak.ridge or peak).projected.onto)
        variance += (missed.hinted if share is None else share * n_pairs) ** 2
    else:
        variance += missed.allowed**2
    return {"n_pairs": n_pairs, "n_pairs_error": np.sqrt(max(variance, 1))}


def _all_pairs(joint: xr.Dataset, projected: Projected) -> float:
    """The pairs in two pixels, if all that could not be told from pairs were pairs."""
    return float(
        np.nansum(np.where(projected.seen, projected.pair_excess, square(joint.excess_uncorrected))) / 2
    )


def _uncorrected(joint: xr.Dataset, projected: Projected) -> dict[str, Any]:
    """The same figures for the coincidences as they were recorded."""
    variance = np.where(projected.seen, projected.pair_variance, square(joint.counts))
    bare = Projected(projected.geometry, projected.onto, square(joint.excess_uncorrected), variance)
    fit, spot = bare.plain, bare.plain_spot
    widths = spot.values[WIDTH] if spot else [np.nan] * 2
    values = (
        np.where(bare.observed, bare.copies * fit.excess, np.nan),
        fit.excess[fit.fitted & (fit.near(spot.values) if spot else True)].sum(),
        *widths,
    )
    return {f"{name}_uncorrected": value for name, value in zip(_CORRECTED, values, strict=True)}


def both_projections(ax: Axes, joint: xr.Dataset) -> Caption:
    return imaging.projections(ax, [project(joint, onto) for onto in ONTO])


def _onto_alone(onto: str) -> Callable[[xr.Dataset], xr.Dataset]:
    return lambda joint: project(joint, onto)


def _headlines(onto: str) -> dict[str, Headline]:
    width = f"The {onto} width is the rms of the peak in the {onto} projection, freed of the pixels' size."

    def headline(variable: str, heading: str, meaning: str = "") -> Headline:
        return Headline(
            variable,
            heading,
            meaning=meaning,
            suits=lambda result: bool((result.onto == onto).all() and result.peak_found.all()),
        )

    return {
        f"{onto}_pairs": headline("n_pairs", f"Pairs in the {onto} peak"),
        f"{onto}_width_row": headline("width_row", f"{onto.capitalize()} width in rows", width),
        f"{onto}_width_col": headline("width_col", f"{onto.capitalize()} width in columns", width),
    }


PROJECT = register(
    Kind(
        name="project",
        rank=91,
        fields={
            "excess": Field("float64", MAP, "pairs of photons"),
            "excess_error": Field("float64", MAP, "error of the excess"),
            "model": Field("float64", MAP, "fitted peak"),
            "peak_found": Field("bool", (), "a significant peak was fitted"),
            **with_error("n_pairs", "pairs in the peak"),
            "n_pairs_upper": Field("float64", (), "most pairs in two pixels, where their number is NaN"),
            **with_error("centre_row", "peak's row", "pixel"),
            **with_error("centre_col", "peak's column", "pixel"),
            **with_error("width_row", "peak's rms width in rows", "pixel"),
            **with_error("width_col", "peak's rms width in columns", "pixel"),
            "excess_uncorrected": Field("float64", MAP, "coincidences above accidentals"),
            "n_pairs_uncorrected": Field("float64", (), "coincidences above accidentals in the peak"),
            "width_row_uncorrected": Field("float64", (), "their rms width in rows", "pixel"),
            "width_col_uncorrected": Field("float64", (), "their rms width in columns", "pixel"),
            **{
                f"{name}_error_uncorrected": Field(
                    "float64",
                    MAP if name == "excess" else (),
                    f"error of {name}_uncorrected, from format 1",
                    "pixel" if "width" in name else None,
                    optional="format 1",
                )
                for name in _CORRECTED
            },
            "reduced_chi2": Field("float64", (), "chi-square over its degrees of freedom"),
            "row": coordinate("int64", ("row",), "sum or difference of the rows", "pixel"),
            "col": coordinate("int64", ("col",), "sum or difference of the columns", "pixel"),
            "onto": parameter(ONTO, "projection"),
        }
        | INHERITED,
        migration=Migration(renamed=uncorrected(*_CORRECTED)),
        display=Display(
            title="Position correlations",
            headlines=_headlines("sum") | _headlines("minus"),
            views={
                "map": View(imaging.projection, "Correlation image"),
                "profile": View(
                    imaging.profile, "Profile of the correlation peak", lambda r: bool(r.peak_found)
                ),
            },
        ),
    )
)

for _onto in ONTO:
    register(
        replace(
            PROJECT,
            alias=f"{_onto}_projection",
            computation=Computation(
                version=3, follows="joint_distribution", make=_onto_alone(_onto), lazy=False
            ),
            choice=Choice(by_default=lambda run: run.campaign),
        )
    )
