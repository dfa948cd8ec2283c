"""Histograms of time differences, with their accidentals and fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine.kind import View
from kelpiex._physics.peak.accidentals import Background
from kelpiex._physics.peak.peak_search import find_peak
from kelpiex._style.style import (
    BLUE,
    GREEN,
    GREY,
    PS_PER_NS,
    RED,
    Caption,
    finish_chart,
    headroom,
    label_of,
    log_y,
    number,
    say,
    short,
    variable,
    whole_ticks,
    with_dims,
    with_error,
)
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BINS = 160
_FEWEST_BINS = 25
_ZOOM_SIGMAS = 4
_WEIGHT = 1 / 8  # of one difference in the mean of the usual shifted frames
_DELTA = "time difference B - A [ns]"
_LIGHTS = {
    "flickering": ", in flickering light",
    "pulsed": ", in pulsed light",
    "free_running": ", in free-running pulses",
    "bunched": ", or thermal bunching",
    "bursts": ", made by bursts",
}


@dataclass(frozen=True)
class Histogram:
    """Summed over the pairs. Bin number `index` is centred on `index * bin_ps`."""

    index: NDArray[np.int64]
    bin_ps: float
    counts: NDArray[np.float64]
    background: NDArray[np.float64]
    variance: NDArray[np.float64]  # of counts less background
    model: NDArray[np.float64]
    label: str = "same frame"

    @property
    def delta_ns(self) -> NDArray[np.float64]:
        return self.index * self.bin_ps / PS_PER_NS

    def merged(self, factor: int, low_ps: float, high_ps: float) -> Histogram:
        """Sums of an odd number of bins, zero at a centre. A sum that lacks a bin would be a false dip."""
        index, group, size = np.unique(
            (self.index + factor // 2) // factor, return_inverse=True, return_counts=True
        )
        centre_ps, slack = index * factor * self.bin_ps, 1e-6 * self.bin_ps
        kept = (size == factor) & (centre_ps >= low_ps - slack) & (centre_ps <= high_ps + slack)
        names = ("counts", "background", "variance", "model")
        sums = {name: np.bincount(group, getattr(self, name))[kept] for name in names}
        return replace(self, index=index[kept], bin_ps=factor * self.bin_ps, **sums)


def _histogram(result: xr.Dataset) -> Histogram:
    counts, label = with_dims(variable(result, "counts"), "delta"), "same frame"
    if "lag" in counts.coords:
        counts = with_dims(counts, "lag", "delta")
        lag = int(counts["lag"].min())
        counts, label = counts.sel(lag=lag), f"frame lag {lag}" if lag else label

    def pooled(values: xr.DataArray) -> NDArray[np.float64]:
        values = with_dims(values, "delta")
        if "pair" in values.dims and "pair" in counts.dims and (lit := counts.sum("delta") > 0).any():
            values = values.where(lit, 0)  # a masked pair has no counts, and NaN accidentals
        return np.asarray(values.sum(values.dims[:-1], skipna=False), float)

    fitted = result.attrs["analysis"] == "fit_peak"
    delta, bin_ps = counts["delta"].values, number(result, "bin_s") * 1e12
    index = np.round(delta / bin_ps)
    if not np.allclose(index * bin_ps, delta, rtol=0, atol=1e-3 * bin_ps):
        raise KelpieError(
            f"{result.attrs.get('run', 'The result')}: delta is not in steps of bin_s from zero. "
            "Change the bins with kx.rebin, or use xarray's own .plot()."
        )
    total, background = pooled(counts.fillna(0)), pooled(variable(result, "background"))
    if fitted:
        model = pooled(variable(result, "model"))
        variance = np.fmax(model, background)  # of what is expected, so that an empty bin has one too
    else:
        model, variance = np.full(len(total), np.nan), pooled(variable(result, "residual_error") ** 2)
    return Histogram(
        index.astype(np.int64),
        bin_ps,
        total,
        background,
        variance,
        model,
        label,
    ).merged(1, -np.inf, np.inf)


def _around_peak(histogram: Histogram) -> tuple[float, float]:
    """The surroundings of the most significant excess of any width, or everything."""
    background = None
    if np.isfinite(histogram.background).all() and histogram.background.any():
        background = Background.given(histogram.background, _WEIGHT)
    bump = find_peak(histogram.counts, background)
    if bump.significance < _ZOOM_SIGMAS:
        return -np.inf, np.inf
    centre, half = histogram.index[bump.middle], max(2.5 * bump.width, _FEWEST_BINS)
    return (centre - half) * histogram.bin_ps, (centre + half) * histogram.bin_ps


def _shown(result: xr.Dataset, window_s: float | None, bin_s: float | None, zoom: bool = True) -> Histogram:
    histogram = _histogram(result)
    if window_s is not None:
        high = seconds("window_s", window_s, 0, 1e-3) * 1e12
        low = -high
    else:
        low, high = _around_peak(histogram) if zoom else (-np.inf, np.inf)
    if bin_s is not None:
        wanted = seconds("bin_s", bin_s, 1e-13, 1e-3) * 1e12 / histogram.bin_ps
    elif (np.diff(histogram.index) > 1).any():
        wanted = 1  # the selection skips bins
    else:
        wanted = 1 + len(histogram.merged(1, low, high).index) / _MOST_BINS - 1e-9
    shown = histogram.merged(2 * int(wanted / 2) + 1, low, high)
    if not len(shown.index):
        raise KelpieError(
            "No whole bin of this bin_s lies within this window_s. Narrow the bins or widen the window."
        )
    return shown


def _draw_counts(ax: Axes, shown: Histogram, log: bool | None) -> None:
    x = shown.delta_ns
    ax.plot(x, shown.counts, drawstyle="steps-mid", color=BLUE, linewidth=1.2, label=shown.label)
    ax.fill_between(x, shown.counts, step="mid", color=BLUE, alpha=0.15, linewidth=0)
    if np.isfinite(shown.background).any():
        ax.plot(x, shown.background, color=GREEN, linewidth=1.5, label="accidentals")
    if np.isfinite(shown.model).any() and not np.allclose(shown.model, shown.background):
        ax.plot(x, shown.model, color=RED, linewidth=1.5, label="fit")
    if not shown.counts.any():
        say(ax, "no coincidences")
    if log and shown.counts.any():
        log_y(ax)
        low, high = max(0.5, ax.get_ylim()[0]), shown.counts.max()
        ax.set_ylim(low, 1.2 * high * (high / low) ** 0.15)
    else:
        ax.set_ylim(0, max(1, ax.get_ylim()[1]))
        headroom(ax, 0.12)
    ax.margins(x=0)
    finish_chart(
        ax, _DELTA, f"counts per {_width(shown)}", ncols=3, handlelength=1.2, columnspacing=1, borderaxespad=0
    )


def _draw_residual(ax: Axes, shown: Histogram, ylabel: str, *, of_fit: bool = False) -> None:
    x, residual = shown.delta_ns, shown.counts - (shown.model if of_fit else shown.background)
    ax.axhline(0, color=GREY, linewidth=0.8)
    if not np.isfinite(residual).any():
        say(ax, "no accidentals were measured")
    else:
        style: dict[str, Any] = {"fmt": "o", "markersize": 2.5, "elinewidth": 0.8, "color": BLUE}
        ax.errorbar(x, residual, np.sqrt(shown.variance), **style)
        if not of_fit:
            ax.plot(x, shown.model - shown.background, color=RED, linewidth=1.5)
    ax.margins(x=0)
    finish_chart(ax, _DELTA, ylabel)


def _width(shown: Histogram) -> str:
    return (
        f"{short(shown.bin_ps)} ps" if shown.bin_ps < PS_PER_NS else f"{short(shown.bin_ps / PS_PER_NS)} ns"
    )


def calibrated_or_not(result: xr.Dataset) -> str:
    calibrated = "calibration_id" in result.coords and result["calibration_id"].item()
    return "calibrated" if calibrated else "uncalibrated"


def conditions_of_car(result: xr.Dataset) -> str:
    """The window and the clock periods in the shutter, which every CAR is stated with."""
    window_ps = np.fmax(
        number(result, "window"), number(result, "window_stop") - number(result, "window_start")
    )
    periods = number(result, "shutter_s") / number(result, "clock_period_s")
    window = f"{short(window_ps / PS_PER_NS)} ns window, " if window_ps > 0 else ""
    return window + (f"M = {short(periods)}" if periods > 0 else "M unknown")


def stated_car(result: xr.Dataset) -> str:
    car = with_error(number(result, "car"), number(result, "car_error"))
    return f"CAR (excess/accidentals) {car}, {conditions_of_car(result)}"


def _caption(result: xr.Dataset) -> Caption:
    counts = result["counts"]
    n_pairs = counts.sizes.get("pair", 1 if "pair" in counts.coords else result.sizes.get("pair", 1))
    pairs = f"{n_pairs:,} pixel pair{'s' * (n_pairs != 1)}"
    if result.attrs["analysis"] != "fit_peak":
        return Caption("Coincidences", f"{pairs}, {calibrated_or_not(result)}")
    if counts.sizes.get("pair", 1) > 1:
        return Caption("Coincidence peak", f"sum of the fits of {pairs}")
    title = "Coincidence peak" + _LIGHTS.get(result["light"].values.flat[0] if "light" in result else "", "")
    if number(result, "peak_found") != 1:
        return Caption(title, "no significant peak")
    sigma, n = (
        with_error(number(result, name), number(result, f"{name}_error"))
        for name in ("sigma", "n_coincidences")
    )
    width = f"two-pixel \N{GREEK SMALL LETTER SIGMA} = {sigma} ps, {calibrated_or_not(result)}"
    return Caption(title, f"{width}, {n} counts\n{stated_car(result)}")


def peak(
    ax: Axes,
    result: xr.Dataset,
    *,
    log: bool | None = None,
    window_s: float | None = None,
    bin_s: float | None = None,
) -> Caption:
    """The differences take the lower part of the axes' room, as a colour bar takes the right."""
    shown = _shown(result, window_s, bin_s)
    _draw_counts(ax, shown, log)
    if (room := ax.get_subplotspec()) is not None and np.isfinite(shown.background).any():
        labels = ["counts less\naccidentals", "counts\nless fit"][: 1 + np.isfinite(shown.model).any()]
        parts = room.subgridspec(
            1 + len(labels), 1, height_ratios=(2.2, 1, 1)[: 1 + len(labels)], hspace=0.06
        )
        ax.set_subplotspec(parts[0])
        above = ax
        for row, label in enumerate(labels, 1):
            above.set_xlabel("")
            above.tick_params(labelbottom=False)
            above = ax.figure.add_subplot(parts[row], sharex=ax)
            _draw_residual(above, shown, label, of_fit=row == 2)
    return _caption(result)


def counts(
    ax: Axes,
    result: xr.Dataset,
    *,
    log: bool | None = None,
    window_s: float | None = None,
    bin_s: float | None = None,
) -> Caption:
    _draw_counts(ax, _shown(result, window_s, bin_s), log)
    return _caption(result)


def residual(
    ax: Axes, result: xr.Dataset, *, window_s: float | None = None, bin_s: float | None = None
) -> Caption:
    shown = _shown(result, window_s, bin_s)
    _draw_residual(ax, shown, f"counts less accidentals per {_width(shown)}")
    return _caption(result)


def whole_window(
    ax: Axes, result: xr.Dataset, *, log: bool | None = None, bin_s: float | None = None
) -> Caption:
    _draw_counts(ax, _shown(result, None, bin_s, zoom=False), log)
    return _caption(result)


def centres(ax: Axes, result: xr.Dataset) -> Caption:
    if "pair" not in variable(result, "centre").coords:
        raise KelpieError("This fit is of all pairs together. For their centres, fit with per_pair=True.")
    centre, error = (with_dims(variable(result, name), "pair") for name in ("centre", "centre_error"))
    ax.errorbar(centre["pair"], centre, error, fmt="o", color=BLUE, markersize=4)
    if not (found := int(centre.count())):
        say(ax, "no significant peak")
    whole_ticks(ax.xaxis)
    finish_chart(ax, "pixel pair", label_of(centre))
    spread = f", {short(float(centre.std()))} ps rms" if found > 1 else ""
    return Caption("Peak centres", f"peaks in {found:,} of {centre.size:,} pairs{spread}")


TIME_DIFFERENCE_VIEWS = {
    "peak": View(peak, "Coincidences"),
    "counts": View(counts),
    "residual": View(residual),
    "window": View(whole_window, "Coincidences, whole window"),
}
