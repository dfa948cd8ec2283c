"""Pixel delays from photon pairs, from a laser pulse, and from neighbours' cross-talk."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse, special
from scipy.sparse import csgraph, linalg

from kelpiex._camera.frame import SIDE
from kelpiex._engine.finished import listed
from kelpiex._engine.frames import frames_of
from kelpiex._measurements.calibration.pulse_times import NARROWEST_PS, on_one_pulse, pulses_in
from kelpiex._measurements.coincidences.coincidences import coincidences
from kelpiex._measurements.common.crowds import remark_on_bursts
from kelpiex._measurements.peak.fit_peak import fit_peak
from kelpiex._physics.accidentals import Flags, Floats
from kelpiex._util.errors import KelpieError

_POOR_FIT = 1e-4
_NEIGHBOUR_WINDOW_S = 10e-9
_NEIGHBOUR_BIN_S = 20e-12
_OUTLIER_SIGMAS = 6
_FEWEST_BINS = 32
_ACCIDENTS = 5  # more peaks than chance gives among 2,000 histograms


class Delays(NamedTuple):
    pixels: NDArray[np.int64]  # 32 * row + col
    delay: Floats
    error: Floats
    group: NDArray[np.int64]
    method: list[str]
    notes: list[str]


def from_pairs(peaks: xr.Dataset, name: str) -> Delays:
    if peaks.attrs["analysis"] == "coincidences":
        peaks = fit_peak(peaks, per_pair=True)
    if "pair" not in peaks.centre.dims:
        raise KelpieError(f"{name}: delays need the peak of each pair. Fit with per_pair=True.")
    found, light = peaks.peak_found.values, np.asarray(peaks.get("light", ""))
    if (light == "bursts").any():
        raise KelpieError(f"{name}: a few frames supply the peaks. Leave them out with kx.drop_bursts.")
    if not found.any():
        remedy = "Take more frames"
        if (light == "pulsed").any():
            remedy += ", or for a laser without pairs, pass its kx.arrival_histogram (--laser)"
        raise KelpieError(f"{name}: no pair has a significant peak of its own. {remedy}.")
    delays = _from_differences(_ends(peaks), peaks.centre.values, peaks.centre_error.values, found, name)
    delays.method.append(
        "A real delay between groups A and B is absorbed in the pixel delays, so the peak lies at zero."
    )
    return delays


def from_laser(arrivals: xr.Dataset, name: str) -> Delays:
    (arrivals,) = listed([arrivals], "calibrate_delays", "arrival_histogram")
    period_ps, n_bins = float(arrivals.period_s) * 1e12, arrivals.sizes["time"]
    if not period_ps > 0:
        raise KelpieError(
            f"{name}: a laser's delays need the clock. Open the run with clock_period_s= (--clock)."
        )
    if n_bins < _FEWEST_BINS or not np.isclose(n_bins * float(arrivals.bin_s) * 1e12, period_ps):
        raise KelpieError(
            f"{name}: delays need the whole period, in {_FEWEST_BINS} bins or more. Pass it uncut, "
            "with a smaller bin_s."
        )
    counts = arrivals.counts.transpose("row", "col", "time").values.reshape(-1, n_bins)
    counts, n_pulses = on_one_pulse(np.nan_to_num(counts))
    period_ps /= n_pulses
    bin_ps = period_ps / counts.shape[1]
    pulses = pulses_in(counts, NARROWEST_PS / bin_ps)
    found = pulses.found
    if found.sum() < max(2, _ACCIDENTS * len(found) / SIDE**2):
        raise KelpieError(
            f"{name}: the pixels show no pulse. Lock a pulsed laser to the clock, or take more frames."
        )
    phases = np.exp(2j * np.pi * pulses.place[found] / counts.shape[1])
    delay = np.angle(phases / phases.mean()) * period_ps / (2 * np.pi)
    method = [
        f"Delays of {found.sum()} of {len(found)} pixels are from the laser pulse of {name}.",
        "The pulse is taken to reach all pixels at once.",
    ]
    notes = []
    if abs(delay).max() > 0.4 * period_ps:
        notes.append(
            f"Some delays near half the pulses' spacing, {period_ps:,.0f} ps, and may be off by all of it."
        )
    pixels = (SIDE * arrivals.row.values[:, None] + arrivals.col.values).ravel()
    return Delays(
        pixels[found], delay - delay.mean(), bin_ps * pulses.error[found], 0 * pixels[found], method, notes
    )


def from_crosstalk(run: xr.Dataset, calibration: xr.Dataset) -> Delays:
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
    result = coincidences(run, a, b, pairing="one_to_one", max_lag=0, **options).compute()
    if remark := remark_on_bursts(result):
        raise KelpieError(f"{frames.name}: {remark}.")
    bin_ps = _NEIGHBOUR_BIN_S * 1e12
    pulses = pulses_in(result.counts.values[0], NARROWEST_PS / bin_ps)
    if pulses.found.sum() < max(1, _ACCIDENTS * len(neighbours) / (2 * SIDE**2)):
        raise KelpieError(
            f"{frames.name}: neighbours show no peak of cross-talk. Take more frames, or use a laser."
        )
    ends, centres = _ends(result), result.delta.values[0] + bin_ps * pulses.place
    errors, found = np.maximum(bin_ps * pulses.error, 0.01), pulses.found
    found[found] = _agree(ends[:, found], centres[found], errors[found])
    return _from_differences(ends, centres, errors, found, f"neighbours' cross-talk in {frames.name}")


def _ends(pairs: xr.Dataset) -> NDArray[np.int64]:
    return np.stack([pairs[f"row_{end}"].values * SIDE + pairs[f"col_{end}"].values for end in "ab"])


def _design(ends: NDArray[np.int64], errors: Floats) -> Any:
    """A row for each pair, which takes the delay of B less that of A, in units of its error."""
    rows = np.tile(np.arange(len(errors)), 2)
    return sparse.csr_array((np.concatenate([-1 / errors, 1 / errors]), (rows, ends.ravel())))


def _agree(ends: NDArray[np.int64], centres: Floats, errors: Floats) -> Flags:
    """Among thousands of pairs, chance gives some a peak. The paths around them contradict it."""
    widened = errors
    for _ in range(8):
        design = _design(ends, widened)
        normal = (design.T @ design + 1e-12 * sparse.identity(design.shape[1])).tocsc()
        delays = linalg.spsolve(normal, design.T @ (centres / widened))
        pulls = (delays[ends[1]] - delays[ends[0]] - centres) / errors
        widened = errors * np.hypot(1, pulls / 3)
    return np.asarray(abs(pulls) < _OUTLIER_SIGMAS * max(1, 2 * np.median(abs(pulls))))


def _from_differences(
    ends: NDArray[np.int64], centres: Floats, errors: Floats, found: Flags, name: str
) -> Delays:
    """By weighted least squares."""
    pixels, index = np.unique(ends[:, found], return_inverse=True)
    design, pulls = _design(index.reshape(2, -1), errors[found]), centres[found] / errors[found]
    normal = design.T @ design
    n_groups, groups = csgraph.connected_components(normal, directed=False)
    # Only differences are measured. The pseudo-inverse gives the solution whose mean is zero in each set.
    covariance = np.linalg.pinv(normal.toarray(), 1e-11, hermitian=True)
    delays = covariance @ (design.T @ pulls)
    method = [f"Delays of {len(pixels)} pixels are from {found.sum()} of {len(found)} pairs of {name}."]
    notes = []
    if n_groups > 1:
        notes.append(
            f"The pairs connect {n_groups} separate sets of pixels; delays between sets are unknown."
        )
    chi2, freedom = ((design @ delays - pulls) ** 2).sum(), found.sum() - len(pixels) + n_groups
    if freedom and special.chdtrc(freedom, chi2) < _POOR_FIT and chi2 > 1.5 * freedom:
        notes.append(
            f"The centres disagree: chi-square is {chi2:.0f} for {freedom} degrees of freedom, "
            "so delay_error is too small."
        )
    return Delays(pixels, delays, np.sqrt(np.diag(covariance)), groups, method, notes)
