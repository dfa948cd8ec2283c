"""The position, width and size of the coincidence peak."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import optimize, special

from kelpiex._engine.finished import coincidence_histogram, variables_of
from kelpiex._engine.kind import Headline, Kind, View, has_timestamps
from kelpiex._engine.registry import register
from kelpiex._errors import KelpieError, first_few
from kelpiex._layout.labelled import labelled, notes_with
from kelpiex._layout.shared import (
    CALIBRATION_USED,
    DELTA,
    FILES,
    PAIRS,
    PROVENANCE,
    SETTINGS,
    with_error,
)
from kelpiex._layout.spec import Field, parameter
from kelpiex._limits import seconds, whole_number
from kelpiex._measurements.coincidences import COINCIDENCES, DEFAULT_WINDOW_S
from kelpiex._measurements.common.significance import require_significance
from kelpiex._plot.peak import TIME_DIFFERENCE_VIEWS, centres, peak
from kelpiex._raw.frame import NOMINAL_CODE_PS
from kelpiex._timing.peak import peak_model
from kelpiex._timing.peak.peak_background import Background, Floats, triangle
from kelpiex._timing.peak.peak_model import (
    AREA,
    CENTRE,
    SCALE,
    SIGMA,
    SIGMA_WIDE,
    WIDE_SHARE,
    Fit,
    Likelihood,
)
from kelpiex._timing.peak.peak_search import strongest_bump

BACKGROUNDS = ("measured", "triangle")
MIN_BINS = 9
WINDOW_SIGMAS = 4
_SIDEBAND_SIGMAS = 5
_RESOLVED_BINS = 0.3
_POOR_FIT = 1e-4
_ACCIDENTALS_TO_JUDGE = 200
_TRIANGLE_TOLERANCE = 0.3  # six standard deviations at that many; real clocks differ by a factor


def fit_peak(
    coincidences: xr.Dataset,
    *,
    per_pair: bool = False,
    n_gaussians: int = 1,
    background: str = "measured",
    window_s: float | None = None,
    centre_s: float | None = None,
    min_significance: float = 3.0,
) -> xr.Dataset:
    """Fit the coincidence peak by Poisson likelihood, and count the coincidences in it.

    Args:
        coincidences: A fresh or loaded result of `coincidences`.
        per_pair: Fits each pair by itself, instead of their sum.
        n_gaussians: 2 adds a wider Gaussian with the same centre, for tails.
        background: `"measured"` takes the shape of the shifted frames, `"triangle"` the ideal one,
            which needs the clock. Its scale is fitted either way.
        window_s: `n_coincidences` and `car` count the bins within this of the centre. By default
            it is four sigmas of the widest Gaussian. A stated window needs no peak.
        centre_s: The centre of that window. By default the fitted one, or 0 without a peak.
        min_significance: The least significance of a peak in sigmas, allowing for every position,
            width and pair that was tried.

    Returns:
        A computed result with `peak_found` and `significance`; `centre`, `sigma`, `fwhm` (in ps),
        `area`, `background_scale`, `n_coincidences` and `car`, each with its `_error`; the window
        used; `reduced_chi2` and `p_value`; and the curves `counts`, `background` and `model`.
        Two Gaussians add `sigma_wide` and `wide_share`. Without a peak the values are NaN, and
        the notes say why.
    """
    n_gaussians = whole_number("n_gaussians", n_gaussians, 1, 2)
    if background not in BACKGROUNDS:
        raise KelpieError(f"background is {background!r}. Use 'measured' or 'triangle'.")
    window_ps = None if window_s is None else seconds("window_s", window_s, 0, 1e-3) * 1e12
    centre_ps = None if centre_s is None else seconds("centre_s", centre_s, -1e-3, 1e-3) * 1e12
    min_significance = require_significance(min_significance)
    result = coincidence_histogram(coincidences)
    usable = _usable_pairs(result, background)
    sets = [np.flatnonzero(usable)]
    if per_pair:
        sets = [np.array([pair] if usable[pair] else [], int) for pair in range(len(usable))]
    axis = result.delta.values, float(result.bin_s) * 1e12
    fitter = _Fitter(*axis, n_gaussians, window_ps, centre_ps, min_significance, len(sets))

    fields = {
        name: field
        for name, field in FIT_PEAK.fields.items()
        if field.role == "data" and (n_gaussians == 2 or not field.optional)
    }
    values = {
        name: np.full((len(sets), *(result.sizes[dim] for dim in field.dims)), field.not_given, field.dtype)
        for name, field in fields.items()
    }
    remarks = defaultdict(list)
    same_frame = result.counts.values[0]
    period_ps = float(result.clock_period_s) * 1e12 if result.wrap else None
    ideal = triangle(result.delta.values, _half_base_ps(result), period_ps)
    for number, pairs in enumerate(sets):
        values["counts"][number] = counts = same_frame[pairs].sum(axis=0)
        found: dict[str, Any] = {}
        its_remarks = ["No peak was fitted: there are no frames, or no shifted ones"]
        if len(pairs):
            shape = measured = _measured(result, pairs, ideal)
            if measured and background == "triangle":
                _require_triangle(result, measured)
            if shape is None or background == "triangle":
                shape = Background.noiseless(ideal, (measured.raw if measured else counts).sum())
            found, its_remarks = fitter.describe(counts, shape, measured or shape)
        for name, value in found.items():
            values[name][number] = value
        for remark in its_remarks:
            remarks[remark].append(int(result.pair.values[number]))

    notes = [
        f"{remark} ({len(pairs)} of {len(sets)} pairs: {first_few(pairs)})." if per_pair else f"{remark}."
        for remark, pairs in remarks.items()
    ]
    if not per_pair and not usable.all():
        notes.append(
            f"{(~usable).sum()} of {len(usable)} pairs have no frames or no background, and are left out."
        )
    kept = variables_of(result, PAIRS, DELTA, CALIBRATION_USED, SETTINGS, FILES, ("bin_s", "wrap"))
    return labelled(
        FIT_PEAK,
        {name: value if per_pair else value[0] for name, value in values.items()}
        | kept
        | {"background_model": background},
        result.attrs | {"notes": notes_with(result, *notes)},
    )


def _usable_pairs(result: xr.Dataset, background: str) -> NDArray[np.bool_]:
    name = result.attrs.get("run", "The result")
    if result.sizes["delta"] < MIN_BINS:
        raise KelpieError(f"{name}: a fit needs {MIN_BINS} bins. Use a wider window_s or a smaller bin_s.")
    observed = result.n_frames.values[0] > 0
    if background == "triangle":
        if not result.clock_period_s > 0:
            raise KelpieError(
                f"{name}: the triangle needs the clock. Open the run with clock_period_s= (--clock)."
            )
        return np.asarray(observed)
    has_background = ~np.isnan(result.background.values[:, 0])
    if observed.any() and not has_background.any():
        raise KelpieError(
            f"{name} has no shifted frames to measure the background from. "
            "Use max_lag of 1 or more on consecutive frames, or background='triangle'."
        )
    return np.asarray(observed & has_background)


def _require_triangle(result: xr.Dataset, measured: Background) -> None:
    """Under a triangle of the wrong base, the accidentals themselves would be fitted as a peak."""
    if measured.raw.sum() < _ACCIDENTALS_TO_JUDGE * measured.weight:
        return
    seen, expected = (np.average(abs(result.delta), weights=each) for each in (measured.raw, measured.ideal))
    if abs(seen / expected - 1) > _TRIANGLE_TOLERANCE:
        raise KelpieError(
            f"{result.attrs.get('run', 'The result')}: the accidentals are {seen / expected:.2g} times as "
            "wide as the triangle of its clock and shutter. Correct clock_period_s or shutter_s, or use "
            "background='measured'."
        )


def _half_base_ps(result: xr.Dataset) -> float:
    period_s, shutter_s = float(result.clock_period_s), float(result.shutter_s)
    return 1e12 * min(period_s if period_s > 0 else DEFAULT_WINDOW_S, shutter_s if shutter_s > 0 else np.inf)


def _measured(result: xr.Dataset, pairs: NDArray[np.intp], ideal: Floats) -> Background | None:
    raw = result.background.values[pairs].sum(axis=0)
    if np.isnan(raw).any():
        return None
    variance = (result.residual_error.values[pairs] ** 2 - result.counts.values[0, pairs]).sum()
    weight = variance / raw.sum() if raw.any() else 1 / max(result.sizes["lag"] - 1, 1)
    return Background.measured(raw, weight, ideal, _half_base_ps(result) / (float(result.bin_s) * 1e12))


@dataclass(frozen=True)
class _Fitter:
    delta: Floats
    bin_ps: float
    n_gaussians: int
    window_ps: float | None
    centre_ps: float | None
    min_significance: float
    n_histograms: int

    def describe(
        self, counts: NDArray[np.int64], background: Background, search_against: Background
    ) -> tuple[dict[str, Any], list[str]]:
        """The values of one histogram, and remarks on them."""
        remarks: list[str] = []
        bump = strongest_bump(counts, search_against, self.n_histograms)
        values: dict[str, Any] = {"significance": bump.significance}
        fit, code_bins = None, NOMINAL_CODE_PS / self.bin_ps
        if bump.significance < self.min_significance:
            remarks.append(f"No peak reaches {self.min_significance:g} sigma")
        elif not (fit := Likelihood(counts, background, bump).fit(self.n_gaussians, code_bins)):
            remarks.append("No peak was fitted: the fit failed on a significant excess")
        elif min(fit.values[CENTRE], len(counts) - fit.values[CENTRE]) < 2 * fit.values[SIGMA]:
            remarks.append("No peak was fitted: the excess runs past the histogram's end; widen its window_s")
            fit = None

        sidebands = background.sidebands
        centre_ps, window_ps = self.centre_ps, self.window_ps
        if fit:
            values |= self._fitted(fit, remarks)
            widest_ps = fit.values[-1] * self.bin_ps
            sidebands = sidebands & (
                abs(self.delta - values["centre"]) > _SIDEBAND_SIGMAS * widest_ps + self.bin_ps
            )
            centre_ps = values["centre"] if centre_ps is None else centre_ps
            window_ps = WINDOW_SIGMAS * widest_ps if window_ps is None else window_ps
            values["background"] = fit.values[SCALE] * background.shape
            on_top = peak_model.peak_in(np.arange(len(counts) + 1.0), fit.values)[0]
            values["model"] = values["background"] + on_top
        else:
            scale = counts[sidebands].sum() / background.shape[sidebands].sum()
            values["background"] = scale * background.shape
        if window_ps is not None:
            values |= self._counted(counts, background, sidebands, centre_ps or 0.0, window_ps, remarks)
        return values, remarks

    def _fitted(self, fit: Fit, remarks: list[str]) -> dict[str, Any]:
        names = {SCALE: "background_scale", AREA: "area", CENTRE: "centre", SIGMA: "sigma"}
        if len(fit.values) > WIDE_SHARE:
            names |= {WIDE_SHARE: "wide_share", SIGMA_WIDE: "sigma_wide"}
        elif self.n_gaussians == 2:
            remarks.append("The data needs no second Gaussian, so one was fitted")
        values: dict[str, Any] = {"peak_found": True}
        for index, name in names.items():
            unit = self.bin_ps if index in (CENTRE, SIGMA, SIGMA_WIDE) else 1
            values[name] = unit * fit.values[index]
            values[f"{name}_error"] = unit * np.sqrt(abs(fit.covariance[index, index]))
        values["centre"] += self.delta[0] - self.bin_ps / 2
        gradient = optimize.approx_fprime(fit.values, peak_model.fwhm, 1e-6)
        values["fwhm"] = self.bin_ps * peak_model.fwhm(fit.values)
        values["fwhm_error"] = self.bin_ps * np.sqrt(abs(gradient @ fit.covariance @ gradient))
        if fit.values[SIGMA] < _RESOLVED_BINS:
            remarks.append("The peak is narrower than the bins, so it has no width; use a smaller bin_s")
            values |= dict.fromkeys(("sigma", "sigma_error", "fwhm", "fwhm_error"), np.nan)
            values["centre_error"] = self.bin_ps / np.sqrt(12)
        if fit.degrees_of_freedom > 0:
            values["reduced_chi2"] = fit.chi2 / fit.degrees_of_freedom
            values["p_value"] = special.chdtrc(fit.degrees_of_freedom, fit.chi2)
            if values["p_value"] < _POOR_FIT:
                remarks.append(
                    "The model describes the histogram poorly, so the fitted errors may be too small. "
                    "Under a triangle, check clock_period_s too"
                )
        return values

    def _counted(
        self,
        counts: NDArray[np.int64],
        background: Background,
        sidebands: NDArray[np.bool_],
        centre_ps: float,
        window_ps: float,
        remarks: list[str],
    ) -> dict[str, Any]:
        """The excess in the window, with the background scaled to the sidebands. No peak model enters."""
        inside = abs(self.delta - centre_ps) <= max(window_ps, self.bin_ps / 2) * (1 + 1e-9)
        sidebands = sidebands & ~inside
        if not inside.any() or not sidebands.any():
            remarks.append("No coincidences were counted: the histogram must hold their window and sidebands")
            return {}
        start, stop = self.delta[inside][[0, -1]] + [-self.bin_ps / 2, self.bin_ps / 2]
        if start > centre_ps - window_ps + self.bin_ps or stop < centre_ps + window_ps - self.bin_ps:
            remarks.append("The histogram's end cuts the coincidence window")
        on, off = counts[inside].sum(), counts[sidebands].sum()
        shape_off = background.shape[sidebands].sum()
        ratio = background.shape[inside].sum() / shape_off
        accidentals = ratio * off
        variance = ratio**2 * max(off, 1) + background.covariance(
            off / shape_off * (inside - ratio * sidebands)
        )
        values = {
            "window_start": start,
            "window_stop": stop,
            "n_coincidences": on - accidentals,
            "n_coincidences_error": np.sqrt(max(on, 1) + variance),
        }
        if not off:
            remarks.append("The sidebands are empty, so there is no ratio to accidentals")
            return values
        car_error = np.sqrt(max(on, 1) + (on / accidentals) ** 2 * variance) / accidentals
        return values | {"car": on / accidentals - 1, "car_error": car_error}


_PEAK = (
    {
        "peak_found": Field("bool", (), "a significant peak was fitted"),
        "significance": Field("float64", (), "significance in sigmas, allowing for the search"),
    }
    | with_error("centre", "centre", "ps")
    | with_error("sigma", "standard deviation", "ps")
    | with_error("fwhm", "full width at half maximum", "ps")
    | with_error("area", "area of the fitted peak")
    | with_error("sigma_wide", "standard deviation of the wide Gaussian", "ps", optional="two_gaussians")
    | with_error("wide_share", "wide Gaussian's share of the area", optional="two_gaussians")
    | with_error("background_scale", "scale of the background")
    | with_error("n_coincidences", "excess in the coincidence window")
    | with_error("car", "ratio of excess to accidentals")
    | {
        "window_start": Field("float64", (), "start of the coincidence window", "ps"),
        "window_stop": Field("float64", (), "end of the coincidence window", "ps"),
        "reduced_chi2": Field("float64", (), "chi-square over its degrees of freedom"),
        "p_value": Field("float64", (), "chance of a worse fit"),
        "counts": Field("int64", ("delta",), "time differences in the same frame"),
        "background": Field("float64", ("delta",), "fitted accidentals"),
        "model": Field("float64", ("delta",), "fitted peak and accidentals"),
    }
)

FIT_PEAK = register(
    Kind(
        name="fit_peak",
        rank=70,
        fields={name: replace(f, leading="pair") for name, f in _PEAK.items()}
        | {
            "background_model": parameter(BACKGROUNDS, "shape of the background"),
            "bin_s": COINCIDENCES.fields["bin_s"],
            "wrap": COINCIDENCES.fields["wrap"],
        }
        | PAIRS
        | DELTA
        | CALIBRATION_USED
        | PROVENANCE,
        relations={
            "a centre is given where a peak was found": lambda r: (r.centre.notnull() == r.peak_found).all()
        },
        follows="coincidences",
        make=fit_peak,
        lazy=False,
        suits=has_timestamps,
        by_default=lambda run: run.campaign,
        views={
            "centres": View(
                centres, "Peak centres", lambda result: "centre" in result and "pair" in result["centre"].dims
            )
        }
        | TIME_DIFFERENCE_VIEWS
        | {"peak": View(peak, "Coincidence peak")},
        headlines={
            "n_coincidences": Headline("n_coincidences", "Coincidences"),
            "peak_sigma": Headline("sigma", "Peak sigma", scanned=True),
            "car": Headline("car", "CAR", scanned=True),
        },
    )
)
