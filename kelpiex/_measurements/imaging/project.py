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
from kelpiex._measurements.imaging.joint import (
    INCLUDES_CROSSTALK,
    INHERITED,
    crosstalk_shifts,
    inherited,
    notes_on_light,
    square,
    whole_joint,
)
from kelpiex._physics.common_light import CROSSTALK_RADIUS
from kelpiex._physics.pixel_pairs import ONTO, Geometry
from kelpiex._physics.spot_fit import CENTRE, MIN_SIGMAS, NARROWEST, WIDTH, Spot, SpotFit
from kelpiex._schema.labelled import labelled, notes_with
from kelpiex._schema.shared import MAP, with_error
from kelpiex._schema.spec import Field, coordinate, parameter
from kelpiex._style.style import Caption
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COUNTED_SIGMAS = 4
_POOR_FIT = 2.0
_SPOT = ("centre_row", "centre_col", "width_row", "width_col")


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
        four widths of the peak. `centre_row`, `centre_col`, `width_row` and `width_col` are those of a
        Gaussian, in pixels and freed of the pixels' own size. Each has an `_error`. Without a
        significant peak these four are NaN, and `n_pairs` is that of the whole map.

    Examples:
        >>> _ = kx.simulate("far", nframes=5000, tail=False, pair_field="far", pairs_per_frame=10)
        >>> peak = kx.project(kx.joint_distribution(kx.open_run("far", clock_period_s=100e-9)), "sum")
        >>> print(f"{peak.width_row:.1f} pixels")
        0.8 pixels
    """
    if not isinstance(onto, str) or onto not in ONTO:
        raise KelpieError(f"onto is {onto!r}. Use 'sum' or 'minus'.")
    joint = whole_joint(joint)
    cells = Geometry(joint.row.values, joint.col.values).projection(onto)
    pair_excess = square(joint.excess)
    excess, variance = (
        cells.of(np.nan_to_num(each)) for each in (pair_excess, square(joint.excess_error) ** 2)
    )
    observed = cells.of(~np.isnan(pair_excess)) > 0
    shifts = np.array(
        [np.bincount(cells.cells[a, b], moves, excess.size) for a, b, moves in crosstalk_shifts(joint)]
    ).reshape(-1, *excess.shape)

    # In the sum projection both copies of a pair fall into one cell, and in the minus into mirrored ones.
    mirrored, copies = onto == "minus", 1 if onto == "minus" else 2
    fitted = observed & (
        np.arange(excess.size).reshape(excess.shape) > excess.size // 2 if mirrored else True
    )
    systematic = (shifts**2).sum(axis=0) / copies**2
    fit = SpotFit(
        cells.rows, cells.cols, excess / copies, variance / copies + systematic * mirrored, fitted, mirrored
    )
    significance, start = fit.strongest()
    spot = fit.best(start) if significance >= MIN_SIGMAS else None

    notes = notes_on_light(joint)
    values: dict[str, Any] = {"peak_found": bool(spot), "model": np.full(excess.shape, np.nan)}
    values |= dict.fromkeys((*_SPOT, *(f"{name}_error" for name in _SPOT), "reduced_chi2"), np.nan)
    counted = fitted
    if spot:
        # In the minus projection each error of the cross-talk is that of one cell, and so is in the fit.
        values |= _spot_values(spot, shifts[: 0 if mirrored else None, fitted] / copies, notes)
        values["model"] = np.where(observed, copies * spot.model, np.nan)
        counted = fitted & _near(fit, spot)
    else:
        notes.append(f"The {onto} projection has no peak of {MIN_SIGMAS} sigma that can be fitted.")
    near_zero = spot and (abs(spot.values[CENTRE]) <= CROSSTALK_RADIUS + 3 * spot.values[WIDTH]).all()
    if "crosstalk" not in joint.variables and mirrored and (near_zero or not spot):
        notes.append(INCLUDES_CROSSTALK)
    elif "crosstalk" not in joint.variables:
        notes.append(
            "Cross-talk between neighbouring pixels is not taken out. It widens this peak a little, and its "
            "coincidences within the peak count as pairs. Give joint_distribution a dark run as crosstalk=."
        )
    count_variance = variance[counted].sum() / copies + ((shifts[:, counted].sum(axis=1) / copies) ** 2).sum()
    if joint.common_light:
        accidentals = cells.of(np.nan_to_num(square(joint.accidentals)))
        count_variance += (
            float(joint.common_light_error) * accidentals[counted].sum() / accidentals[fitted].sum()
        ) ** 2
    values |= {
        "row": cells.rows,
        "col": cells.cols,
        "onto": onto,
        "excess": np.where(observed, excess, np.nan),
        "excess_error": np.where(observed, np.sqrt(copies * variance + copies**2 * systematic), np.nan),
        "n_pairs": fit.excess[counted].sum(),
        "n_pairs_error": np.sqrt(max(count_variance, 1)),
    }
    return labelled(PROJECT, inherited(joint) | values, joint.attrs | {"notes": notes_with(joint, *notes)})


def _spot_values(spot: Spot, shifts: Any, notes: list[str]) -> dict[str, Any]:
    moved = spot.response @ shifts.T
    errors = np.sqrt(
        np.diag(spot.covariance) * (spot.reduced_chi2 if spot.reduced_chi2 > _POOR_FIT else 1)
        + (moved**2).sum(axis=1)
    )
    if spot.reduced_chi2 > _POOR_FIT:
        notes.append("A Gaussian describes this projection poorly, so the errors of the fit are scaled up.")
    values = {"reduced_chi2": spot.reduced_chi2}
    for name, value, error in zip(_SPOT, spot.values[1:], errors[1:], strict=True):
        unresolved = name.startswith("width") and value < 1.5 * NARROWEST
        values |= {name: np.nan if unresolved else value, f"{name}_error": np.nan if unresolved else error}
        if unresolved:
            notes.append("The peak is far narrower than a pixel, so it has no width.")
    return values


def _near(fit: SpotFit, spot: Spot) -> Any:
    reach = _COUNTED_SIGMAS * np.sqrt(spot.values[WIDTH] ** 2 + 1 / 6)
    row, col = spot.values[CENTRE]
    near = np.hypot((fit.rows[:, None] - row) / reach[0], (fit.cols - col) / reach[1]) <= 1
    return near | near[::-1, ::-1] if fit.mirrored else near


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
            qualifier=lambda result: "" if result.crosstalk_removed else "with cross-talk",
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
            "excess": Field("float64", MAP, "coincidences above accidentals"),
            "excess_error": Field("float64", MAP, "error of the excess"),
            "model": Field("float64", MAP, "fitted peak"),
            "peak_found": Field("bool", (), "a significant peak was fitted"),
            **with_error("n_pairs", "pairs recorded"),
            **with_error("centre_row", "peak's row", "pixel"),
            **with_error("centre_col", "peak's column", "pixel"),
            **with_error("width_row", "peak's rms width in rows", "pixel"),
            **with_error("width_col", "peak's rms width in columns", "pixel"),
            "reduced_chi2": Field("float64", (), "chi-square over its degrees of freedom"),
            "row": coordinate("int64", ("row",), "sum or difference of the rows", "pixel"),
            "col": coordinate("int64", ("col",), "sum or difference of the columns", "pixel"),
            "onto": parameter(ONTO, "projection"),
        }
        | INHERITED,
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
            computation=Computation(follows="joint_distribution", make=_onto_alone(_onto), lazy=False),
            choice=Choice(by_default=lambda run: run.campaign),
        )
    )
