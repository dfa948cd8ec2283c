"""Measures each pixel's fixed delay from pairs, a laser or cross-talk, and adds it to a calibration."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._dataset.dataset import run_in
from kelpiex._engine.finished import listed, variables_of
from kelpiex._engine.frames import frames_of
from kelpiex._measurements.arrivals.fit_arrivals import fitted, is_described, relative_to_their_mean
from kelpiex._measurements.calibration.tdc_tables import CALIBRATE_TDC, true_rms
from kelpiex._measurements.coincidences.coincidences import coincidences as histogram_pairs
from kelpiex._measurements.common.code_times import calibration_id
from kelpiex._measurements.peak.fit_peak import fit_peak
from kelpiex._physics.timing.arrival_fit import fit_histograms
from kelpiex._physics.timing.delays import Delays, consistent, solve_delays
from kelpiex._schema.labelled import as_result, labelled
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of
from kelpiex._util.errors import KelpieError

_NEIGHBOUR_WINDOW_S = 10e-9
_NEIGHBOUR_BIN_S = 20e-12
_NEIGHBOUR_SIGMA_PS = 45  # a narrower peak would be the comb of the codes' differences
_FEWEST_BINS = 32
_RESULTS = ("coincidences", "fit_peak", "arrival_histogram")
_FALSE_PEAKS = 5e-3  # a share of the histograms that chance does not reach
_SURE_SHARE = 0.4  # of the pulses' spacing; a larger delay may belong to the next pulse


def calibrate_delays(coincidences: xr.Dataset, calibration: xr.Dataset) -> xr.Dataset:
    """Find each pixel's delay, and fold it into a calibration.

    Photon pairs give the delays of the pixels that they reach. A real delay between the groups cannot
    be told from theirs, and is absorbed. A laser pulse or a decay after it gives those of the whole
    sensor, by the fit of `fit_arrivals`. So does the cross-talk between neighbours, in any light.

    A pixel gets no delay if it has no peak, or lies over 0.4 of the pulses' spacing from the rest.

    Args:
        coincidences: For pairs, a result of `coincidences`, or of `fit_peak` with `per_pair=True`.
            For a laser that is locked to the clock, its `arrival_histogram`. For cross-talk, a run.
        calibration: The calibration with which that result was made.

    Returns:
        The calibration with each pixel's delay taken off its `code_time`, and with `delay`,
        `delay_error` and `delay_group`. Pixels whose delays are known relative to each other share a
        group, in which the delays average zero. The others have group -1, a NaN delay and unchanged times.

    Raises:
        KelpieError: The result was made with another calibration, or holds no peak.

    Examples:
        >>> truth = kx.simulate("flash", n_files=1, nframes=600, tail=False, light=0.2, pulse_period_s=1e-7)
        >>> np.save("flash_taps.npy", truth.tap_width)
        >>> taps = kx.load_calibration("flash_taps.npy")
        >>> run = kx.open_run("flash", clock_period_s=100e-9)
        >>> calibration = kx.calibrate_delays(kx.arrival_histogram(run, calibration=taps), taps)
        >>> bool((calibration.delay - truth.delay).std() < 15)
        True
    """
    calibration = as_result(calibration, "calibrate_tdc").transpose("row", "col", ...)
    data = run_in(coincidences)
    if data is not None:
        found, method = _from_crosstalk(data, calibration)
    else:
        data = _made_with(calibration, coincidences)
        found, method = (_from_laser if data.attrs["analysis"] == "arrival_histogram" else _from_pairs)(data)
    time_reversed = bool(np.any(data.get("time_reversed", False)))

    def as_map(values: NDArray[Any], elsewhere: float) -> NDArray[Any]:
        sensor = np.full(SIDE * SIDE, elsewhere)
        sensor[found.pixels] = values
        return np.asarray(sensor.reshape(SIDE, SIDE)[np.ix_(calibration.row.values, calibration.col.values)])

    step = as_map(found.delay, 0.0)
    new = {
        "delay": as_map(found.delay, np.nan),
        "delay_error": as_map(found.error, np.nan),
        "delay_group": as_map(found.group, -1),
    }
    if "delay" in calibration:
        # This round corrects an earlier one. Pixels that it does not reach keep what they had.
        earlier = {key: calibration[key].values for key in new}
        earlier["delay_group"] = np.where(
            earlier["delay_group"] < 0, -1, earlier["delay_group"] + found.group.max() + 1
        )
        if time_reversed != bool(calibration.get("time_reversed", False)):
            earlier["delay"] = -earlier["delay"]
        reached = new["delay_group"] >= 0
        new["delay"] += np.nan_to_num(earlier["delay"])
        new = {key: np.where(reached, new[key], earlier[key]) for key in new}
    values: dict[str, Any] = variables_of(calibration, CALIBRATE_TDC.fields) | new
    known = new["delay_group"] >= 0
    # A delay also takes up the error of the pixel's codes, which is half its largest in mid-period.
    of_codes = np.nan_to_num(calibration.get("code_time_error", 0.0)) / 2
    noise = (new["delay_error"] ** 2 + of_codes**2)[known]
    values |= true_rms("rms_delay", np.var(new["delay"][known]) - noise.mean(), noise)
    values["time_reversed"] = time_reversed  # the direction in which `delay` has its sign
    # The table rises with the code, whichever way time runs.
    values["code_time"] = calibration.code_time.values + (step if time_reversed else -step)[..., None]
    record = Provenance.of(calibration).using(delays=coincidences).noting(*method, kind="method")
    if n_groups := int(found.group.max()):
        record = record.noting(
            f"The pairs connect {n_groups + 1} separate sets of pixels; delays between sets are unknown."
        )
    return labelled(CALIBRATE_TDC, values, record.attrs(calibration.attrs))


def _made_with(calibration: xr.Dataset, data: xr.Dataset) -> xr.Dataset:
    result = as_result(data, *_RESULTS)
    if result.calibration_id.item() != calibration_id(calibration):
        raise KelpieError(
            f"{Provenance.of(result).name}: the result was not made with this calibration. "
            "Make it again with calibration=."
        )
    return _without_faults(result)


def _without_faults(result: xr.Dataset) -> xr.Dataset:
    result = result.compute()
    if faults := faults_of(result):
        raise KelpieError(f"{Provenance.of(result).name} gives no delays. {faults[0].partition(': ')[2]}")
    return result


def _ends(pairs: xr.Dataset) -> NDArray[np.int64]:
    return np.stack([pairs[f"row_{end}"].values * SIDE + pairs[f"col_{end}"].values for end in "ab"])


def _from_pairs(peaks: xr.Dataset) -> tuple[Delays, list[str]]:
    name = Provenance.of(peaks).name
    if peaks.attrs["analysis"] == "coincidences":
        peaks = fit_peak(peaks, per_pair=True)
    if "pair" not in peaks.centre.dims:
        raise KelpieError(f"{name}: delays need the peak of each pair. Fit with per_pair=True.")
    found = peaks.peak_found.values & (peaks.centre_error.values > 0)
    if not found.any():
        remedy = "Take more frames"
        if (np.asarray(peaks.get("light", "")) == "pulsed").any():
            remedy += ", or for a laser without pairs, pass its kx.arrival_histogram (--laser)"
        raise KelpieError(f"{name}: no pair has a significant peak of its own. {remedy}.")
    # A delay takes up the error of the time scale, so only the counting noise weights the pairs.
    noise = np.sqrt(peaks.centre_error**2 - peaks.get("centre_systematic", 0) ** 2).values
    delays = solve_delays(_ends(peaks)[:, found], peaks.centre.values[found], noise[found])
    return delays, [
        f"Delays of {len(delays.pixels)} pixels are from {found.sum()} of {len(found)} pairs of {name}.",
        "A real delay between groups A and B is absorbed in the pixel delays, so the peak lies at zero.",
    ]


def _from_laser(arrivals: xr.Dataset) -> tuple[Delays, list[str]]:
    (arrivals,) = listed([arrivals], "calibrate_delays", "arrival_histogram")
    name = Provenance.of(arrivals).name
    if arrivals.sizes["time"] < _FEWEST_BINS:
        raise KelpieError(
            f"{name}: delays need the whole period, in {_FEWEST_BINS} bins or more. Use a smaller bin_s."
        )
    fit, spacing_ps = fitted(arrivals, "any")
    found = np.isfinite(fit.centre)
    if found.sum() < max(2, _FALSE_PEAKS * len(found)):
        raise KelpieError(
            f"{name}: the pixels show no pulse. Lock a pulsed laser to the clock, keep its rise within any "
            "gate, or take more frames."
        )
    if not is_described(fit):
        raise KelpieError(
            f"{name}: the pixels show no single pulse or decay. Give arrival_histogram the laser's period_s."
        )
    found[found] = abs(relative_to_their_mean(fit.centre[found], spacing_ps)) < _SURE_SHARE * spacing_ps
    delays = relative_to_their_mean(fit.centre[found], spacing_ps)
    pixels = (SIDE * arrivals.row.values[:, None] + arrivals.col.values).ravel()[found]
    return Delays(pixels, delays, fit.centre_error[found], 0 * pixels), [
        f"Delays of {found.sum()} of {len(found)} pixels are from the laser pulse of {name}.",
        "The pulse is taken to reach all pixels at once.",
    ]


def _from_crosstalk(run: xr.Dataset, calibration: xr.Dataset) -> tuple[Delays, list[str]]:
    """Cross-talk is prompt and goes both ways, so neighbours' peak lies at their delays' difference."""
    frames = frames_of(run)
    frames.require_timestamps("a delay")
    present = {(row, col) for row in run["row"].values.flat for col in run["col"].values.flat}
    neighbours = [((r, c), b) for r, c in sorted(present) for b in ((r, c + 1), (r + 1, c)) if b in present]
    if not neighbours:
        raise KelpieError(f"{frames.name}: the selection holds no neighbouring pixels. Keep more of them.")
    window_s = min(_NEIGHBOUR_WINDOW_S, (frames.settings["clock_period_s"] or np.inf) / 4)
    options: dict[str, Any] = {"window_s": window_s, "bin_s": _NEIGHBOUR_BIN_S, "calibration": calibration}
    a, b = zip(*neighbours, strict=True)
    result = _without_faults(histogram_pairs(run, a, b, pairing="one_to_one", max_lag=0, **options))
    counts, bin_ps = result.counts.values[0].astype(float), _NEIGHBOUR_BIN_S * 1e12
    fit = fit_histograms(counts, np.ones(counts.shape), bin_ps, "gaussian", narrowest_ps=_NEIGHBOUR_SIGMA_PS)
    found = fit.found
    if found.sum() < max(1, _FALSE_PEAKS * len(neighbours) / 2):
        raise KelpieError(
            f"{frames.name}: neighbours show no peak of cross-talk. Take more frames, or use a laser."
        )
    ends, centres = _ends(result), result.delta.values[0] - bin_ps / 2 + fit.centre
    found[found] = consistent(ends[:, found], centres[found], fit.centre_error[found])
    delays = solve_delays(ends[:, found], centres[found], fit.centre_error[found])
    return delays, [
        f"Delays of {len(delays.pixels)} pixels are from {found.sum()} of {len(found)} pairs of neighbours' "
        f"cross-talk in {frames.name}."
    ]
