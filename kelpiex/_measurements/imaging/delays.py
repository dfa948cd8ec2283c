"""Looks for pairs outside the time window, on the ridges of a joint distribution.

Delays between pixels can be too faint to show in any two of them, and still take most pairs out of the
window. Such a loss is within the error of each cell, and far beyond that of a sum of cells.
"""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine.registry import KINDS
from kelpiex._measurements.imaging.joint import JOINT_DIMS, square
from kelpiex._measurements.pairs.excess import EARLY, LATE, OPPOSITE, PairSums
from kelpiex._physics.imaging.common_light import common_light
from kelpiex._physics.imaging.crosstalk import RADIUS
from kelpiex._physics.imaging.pixel_pairs import ONTO, by_pair, sums_by_pixel
from kelpiex._physics.imaging.ridges import WIDTHS, Contrast, unproven
from kelpiex._physics.imaging.time_shares import Bunching
from kelpiex._schema.reasons import faults_of

Floats = NDArray[np.float64]

_KNOWN_SIGMAS, _BLIND_SIGMAS = 3, 4.5  # at a place that is known, and at any place
_BUNCHED_SIGMAS, _BRIGHT_SIGMAS = 2, 10
_NOTABLE = 0.05  # of the pairs in the window
_UNEVEN = 0.05  # of the common light, which is never quite a product
_MOST_UNKNOWN = 0.3  # of the excess outside the window
_LEAST_OPPOSITE = 0.05  # of the accidentals
_SPOT_PIXELS = 40
_REACH = 3  # widths


class Missed(NamedTuple):
    """Errors for the pairs that the window may have missed."""

    shares: dict[str, float]  # of the pairs, for each projection that has a ridge in the window
    hinted: float = 0.0  # pairs in the whole map
    allowed: float = 0.0  # the same, if no peak says that pairs lie in the window


class _Counted(NamedTuple):
    """By pair, and 0 where not observed."""

    excess: Floats
    variance: Floats

    @classmethod
    def of(cls, excess: Floats, variance: Floats) -> "_Counted":
        observed = np.isfinite(excess + variance)
        return cls(np.where(observed, excess, 0), np.where(observed, variance, 0))

    def sigmas(self, numbers: Any = slice(None)) -> float:
        return float(self.excess[numbers].sum() / np.sqrt(self.variance[numbers].sum() + 1))


class _Finding(NamedTuple):
    """What lies outside the window in one projection. Sigmas are 0 unless they are significant."""

    share: float | None  # the error of `Missed`
    delayed_sigmas: float
    at_zero_sigmas: float  # of what may as well be speckle
    radius: int  # of that


def with_delayed_pairs(joint: xr.Dataset) -> tuple[xr.Dataset, Missed]:
    """The joint distribution at any time difference if a ridge shows outside the window, or else as it is."""
    if joint.whole_frames or "far_counts" not in joint or faults_of(joint):
        return joint, Missed({})
    with np.errstate(divide="ignore", invalid="ignore"):
        sums = PairSums(joint, imaging=True)
        if not (sums.may_look_outside and np.nansum(sums.independent) > 0):
            return joint, Missed({})
        return _examined(joint, sums)


def _examined(joint: xr.Dataset, sums: PairSums) -> tuple[xr.Dataset, Missed]:
    pairs = by_pair(square(joint.excess_uncorrected))
    inside = _Counted.of(pairs, sums.bare_in_window.variance)
    outside, (flanks, is_level) = _outside(sums, pairs), _flanks(sums)
    common, are_spots = common_light(*outside, sums.geometry, bunching=Bunching()), _are_spots(sums)
    rest = _Counted(np.where(sums.frames > 0, outside.excess - common.counts, 0), outside.variance)
    is_known = np.any(common.counts) or (
        not are_spots and common.separable and common.error <= _MOST_UNKNOWN * abs(rest.excess.sum())
    )
    # Where flicker cannot be told by its place, it can by its times.
    judged = rest if is_known else flanks._replace(excess=flanks.excess * is_level)
    faint = outside if outside.sigmas() < _BLIND_SIGMAS and not are_spots else None
    found = {onto: _finding(sums, onto, inside, judged, common.counts, faint) for onto in ONTO}
    delayed, at_zero = max(each.delayed_sigmas for each in found.values()), found["minus"].at_zero_sigmas
    if delayed > at_zero and (is_known or sums.in_frame.common.separable):
        derive = KINDS["joint_distribution"].computation.derive
        assert derive
        return derive(joint.drop_vars("nan_reason", errors="ignore").assign(whole_frames=True)), Missed({})

    joint = _with_bunching(joint, sums, flanks.sigmas())
    if at_zero and is_known:
        if _is_level_speckle(sums, rest, flanks):  # which the sidebands have taken off
            return joint, Missed({})
        joint = _without_neighbours(joint, sums, found["minus"].radius)
    shares = {onto: each.share for onto, each in found.items() if each.share is not None}
    error = np.sqrt(outside.variance.sum())
    # Faint pairs pass for common light, but more than these would have shown their ridge or their delay.
    smooth = outside.excess.sum() if are_spots else np.sum(common.counts)
    hinted = float(unproven(outside.excess.sum() - max(smooth - _BLIND_SIGMAS * error, 0), error))
    return joint, Missed(shares, hinted, float(np.hypot(hinted, error)))


def _with_bunching(joint: xr.Dataset, sums: PairSums, sigmas: float) -> xr.Dataset:
    """Sidebands leave common light in the window only if it is bunched, and then the flanks show it too."""
    error, unknown = float(joint.common_light_error), bool(joint.common_light_unknown)
    if not joint.common_light and sigmas > _BUNCHED_SIGMAS:  # a wide ridge need not be all pairs
        within = sums.bare_in_window.less_common_light(sums.geometry, Bunching()).common
        error, unknown = max(error, within.error), unknown or not within.separable
    elif abs(sigmas) < _BUNCHED_SIGMAS and not joint.uneven_sidebands:  # any share of it may be pairs
        by_sidebands = sums.close.sum(where=sums.by_sidebands) / max(sums.close.sum(), 1)
        error = max(error, by_sidebands * float(joint.common_light) / np.sqrt(3))
    return joint.assign(common_light_error=error, common_light_unknown=unknown)


def _outside(sums: PairSums, in_window: Floats) -> _Counted:
    """All that two pixels share in a frame, less their pairs in the window."""
    frame, window = sums.bare_in_frame, sums.bare_in_window
    far, control = frame.counts - window.counts, window.gain * window.ratio
    variance = (frame.gain - window.gain) ** 2 * window.counts + np.where(
        sums.by_sidebands,
        (frame.gain + control) ** 2 * far,
        frame.gain**2 * far + control**2 * window.control,
    )
    return _Counted.of(frame.recorded - in_window, variance)


def _are_spots(sums: PairSums) -> bool:
    """Whether the excess lies on so few pixels that any cause gives it the same shape."""
    excess, variance = map(sums_by_pixel, (sums.bare_in_frame.recorded, sums.bare_in_frame.variance))
    least_squares = (excess**2 - variance).sum() - _KNOWN_SIGMAS * np.sqrt(2 * variance @ variance)
    return bool(least_squares > excess.sum() ** 2 / _SPOT_PIXELS)


def _flanks(sums: PairSums) -> tuple[_Counted, bool]:
    """The excess on either side of the window over the arc opposite it, of which flicker has none.

    It is exact only if the light is level over the clock period, which the second value says.
    """
    if sums.times and sums.r.wrap and "arc_counts" in sums.r:
        arcs = sums.times.pooled_in_arcs()
        if arcs[OPPOSITE] > _LEAST_OPPOSITE:
            opposite, ratio = sums.r.arc_counts.values[1], (arcs[LATE] + arcs[EARLY]) / arcs[OPPOSITE]
            flanks = sums.r.far_counts.values - opposite
            excess = _Counted.of(flanks - ratio * opposite, flanks + ratio**2 * opposite)
            return excess, bool(abs(ratio / 2 - 1) < _UNEVEN)
    return _Counted(*np.zeros((2, len(sums.close)))), False


def _finding(
    sums: PairSums, onto: str, inside: _Counted, outside: _Counted, common: Any, faint: _Counted | None
) -> _Finding:
    """`faint` is all the excess outside the window, if it is so little that it need hold no flicker."""

    def projected(values: Any) -> Floats:
        return sums.geometry.projected(np.where(np.isfinite(values), values, 0), onto)

    # Flicker that is too faint to be fitted follows the accidentals.
    background = projected(sums.independent)
    beyond, within = (
        Contrast(projected(excess), projected(variance), background, mirrored=onto == "minus")
        for excess, variance in (outside, inside)
    )
    (lost, error), (kept, kept_error) = beyond.weighted(), within.weighted()
    lost = np.minimum(lost, beyond.under(beyond.excess))  # a deficit elsewhere makes no pairs
    if np.any(common):
        error = np.hypot(error, _UNEVEN * beyond.under(projected(common)))
    sigmas, kept_sigmas = lost / error, kept / kept_error

    ridge, zero = within.best(kept_sigmas), beyond.at_zero(sigmas)
    tests, share = [(beyond.best(sigmas), _BLIND_SIGMAS)], None
    if kept_sigmas[ridge] > _KNOWN_SIGMAS:
        tests.append((ridge, _KNOWN_SIGMAS))
        share = float(unproven(lost[ridge], error[ridge]) / kept[ridge])
        if faint and ridge.width:  # a wide ridge stands out little from flicker, and more from nothing
            weights = beyond.gaussian(ridge)
            noise = np.sqrt((1 + beyond.mirrored) * np.vdot(weights**2, projected(faint.variance)))
            hint = unproven(np.vdot(weights, projected(faint.excess)), noise)
            share = max(share, float(hint / max(np.vdot(weights, within.excess), kept[ridge])))
    delayed = [sigmas[at] for at, least in tests if sigmas[at] > least and not beyond.is_at_zero(at)]
    at_zero = 0.0
    if beyond.mirrored and lost[zero] > max(_KNOWN_SIGMAS * error[zero], _NOTABLE * kept[zero]):
        # Speckle is never weaker in the window than beside it.
        if within.under(within.excess)[zero] < -_KNOWN_SIGMAS * kept_error[zero]:
            delayed.append(sigmas[zero])
        else:
            at_zero = sigmas[zero]
    return _Finding(share, max(delayed, default=0), at_zero, round(_REACH * WIDTHS[zero.width]))


def _is_level_speckle(sums: PairSums, outside: _Counted, flanks: _Counted) -> bool:
    """Whether neighbours share so much outside the window that delays would show, and none do."""
    near = sums.geometry.by_offset(1)
    numbers = near.number[near.is_adjacent[near.offset] & (outside.variance[near.number] > 0)]
    chi2 = (outside.excess[numbers].clip(0) ** 2 / (outside.variance[numbers] + 1)).sum() - len(numbers) / 2
    is_uneven = abs(flanks.sigmas(numbers)) > _KNOWN_SIGMAS and (
        abs(flanks.excess[numbers].sum()) > _MOST_UNKNOWN * outside.excess[numbers].sum()
    )
    return bool(chi2 > _BRIGHT_SIGMAS * np.sqrt(2 * len(numbers))) and not is_uneven


def _without_neighbours(joint: xr.Dataset, sums: PairSums, radius: int) -> xr.Dataset:
    """Between nearby pixels, faint delayed pairs cannot be told from speckle."""
    radius = max(radius, RADIUS, int(joint.hidden_radius))
    apart = ~sums.geometry.neighbours(radius).reshape([joint.sizes[dim] for dim in JOINT_DIMS])
    hidden = {
        name: joint[name].variable.where(xr.Variable(JOINT_DIMS, apart))
        for name in ("excess", "excess_error")
    }
    return joint.assign(hidden | {"hidden_radius": radius, "speckle": True})
