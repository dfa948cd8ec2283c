"""From the sums over all pixel pairs to each pair's excess of coincidences. docs/imaging.md has the method.

Arrays are along the pairs of `pixel_pairs`, and NaN for a pair that was not observed.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import ndimage, special

from kelpiex._measurements.common.gates import GATE_IS_LOST
from kelpiex._physics.fitting.significance import log_chance, sigmas
from kelpiex._physics.imaging.common_light import CommonLight, common_light
from kelpiex._physics.imaging.crosstalk import RADIUS
from kelpiex._physics.imaging.pixel_pairs import ONTO, Geometry, by_pair, pair_pixels, products, sums_by_pixel
from kelpiex._physics.imaging.time_shares import Bunching, TimeShares
from kelpiex._physics.peak.accidentals import accidentals
from kelpiex._physics.peak.first_photon import photons_ahead, undisplaced
from kelpiex._schema.reasons import explained
from kelpiex._util.errors import KelpieError, first_few

Floats = NDArray[np.float64]
Numbers = NDArray[np.int64]

WINDOW, LATE, OPPOSITE, EARLY = range(4)  # the arcs of `TimeShares.in_arcs`
_MOST_IN_WINDOW = 0.6  # of a pair's accidentals; with more, its sidebands say too little
_LEAST_WINDOW_BINS = 2
_MOST_UNBINNED = 1e-3
_ENOUGH_SHIFTED = 1000
_LEAST_CONTROL = 0.05  # of the arc that it is to judge
_EXACT = 100  # a template without noise counts as this many shifted frames
_ARC_TOLERANCE = 1.03  # the time bins blur the edges of the arcs
_DELAYED_SIGMAS, _RIDGE_SIGMAS = 3, 4.5
_ROUGH_SIGMAS, _EXACT_SIGMAS = 4, 1  # that an arc needs to be looked at, and to get the slow, exact test
_TESTED_FIRST = 100  # pairs
_LEAST_HERALDED = 1e-3  # pairs a frame


@dataclass(frozen=True, eq=False)
class Excess:
    """Pairs as they were recorded. The accidentals are about `ratio * control + common.counts`."""

    counts: Numbers
    control: NDArray[Any]  # the counts in the sidebands or in shifted frames, or what the singles predict
    ratio: Floats
    gain: Floats | float = 1.0  # for the accidentals that true pairs displace
    common: CommonLight = field(default_factory=CommonLight)

    @cached_property
    def recorded(self) -> Floats:
        return self.gain * (self.counts - self.ratio * self.control - self.common.counts)

    @cached_property
    def variance(self) -> Floats:
        return self.gain**2 * (self.counts + self.ratio**2 * self.control)

    def less_common_light(self, geometry: Geometry, bunching: Bunching) -> "Excess":
        noise = self.counts + self.ratio**2 * self.control
        common = common_light(self.counts - self.ratio * self.control, noise, geometry, bunching=bunching)
        return replace(self, common=common)


class Delayed(NamedTuple):
    """Pairs with a peak outside the window."""

    numbers: Numbers
    log_p: Floats  # the chance of so high a peak in one of three arcs


class Losses(NamedTuple):
    """What pixels would record that are always ready, and are observed in all frames."""

    avalanches: Floats  # by pixel; NaN if it fired in every frame
    correction: Floats  # by pair: the factor for its recorded excess


class PairSums:
    """The stored sums of `find_pairs` or `joint_distribution`, and all that follows from them.

    For `imaging`, pairs are known to lie on a ridge, so common light needs no evidence from the times.
    """

    def __init__(self, r: xr.Dataset, *, imaging: bool) -> None:
        if "close_counts" not in r:
            raise KelpieError("These results do not hold the counts of all pairs. Analyse their runs again.")
        self.r, self.imaging, self.geometry = r, imaging, Geometry(r.row.values, r.col.values)
        (self.close, self.shifted), (frames, shifted_frames) = r.close_counts.values, r.pair_frames.values
        self.frames = np.where(frames > 0, frames, np.nan)
        self.shifted_ratio = self.frames / np.where(shifted_frames > 0, shifted_frames, np.nan)
        self.hits, self.n_frames = (
            r[name].transpose("row", "col").values.ravel() for name in ("hits", "n_frames")
        )
        self.occupancy = self.hits / np.maximum(self.n_frames, 1)
        self.times = None
        if "time_counts" in r:
            singles = r.time_counts.transpose("row", "col", "time_bin").values.reshape(len(self.hits), -1)
            self.times = TimeShares(singles, float(r.window_bins), bool(r.get("wrap", False)))

    @cached_property
    def has_sidebands(self) -> bool:
        """Hits fall outside the time bins where the stated clock is too fast."""
        return (
            self.times is not None
            and _LEAST_WINDOW_BINS <= self.times.window < self.times.n_bins / 2
            and self.times.hits.sum() >= (1 - _MOST_UNBINNED) * (self.hits.sum() - int(self.r.untimed))
        )

    @cached_property
    def share(self) -> Floats:
        """The chance that independent hits of two pixels are within the window."""
        if self.times is None:
            return np.ones(len(self.close))
        close, pairs = self.times.close_pairs, products(self.times.hits)
        # Where all rings are alike, differences fall on a lattice that the bins blur. Shifted frames see it.
        if (n_close := self.shifted.sum()) >= _ENOUGH_SHIFTED:
            close = close * (n_close / int(self.r.shifted_hit_pairs)) / (close.sum() / pairs.sum())
        return close / np.maximum(pairs, 1)

    @cached_property
    def by_sidebands(self) -> NDArray[np.bool_]:
        return (self.share <= _MOST_IN_WINDOW) & (self.share > 0) & (self.frames > 0) & self.has_sidebands

    @cached_property
    def independent(self) -> Floats:
        """The frames in which two independent pixels would both fire."""
        hits = self.hits if self.times is None else self.times.hits
        return products(hits / np.maximum(self.n_frames, 1)) * self.frames

    @cached_property
    def _displacing(self) -> Floats:
        """The recorded pairs, over those that add to the frames in which both pixels fired."""
        return np.asarray(1 / undisplaced(1, 1 - products(1 - self.occupancy), 0))

    @cached_property
    def bare_in_window(self) -> Excess:
        """With any common light still in it, as in `bare_in_frame`."""
        if self.times is None:
            return Excess(self.close, self.shifted, self.shifted_ratio)
        by_sidebands, share = self.by_sidebands, self.share
        return Excess(
            self.close,
            np.where(by_sidebands, self.r.far_counts.values, self.shifted),
            np.divide(share, 1 - share, out=self.shifted_ratio.copy(), where=by_sidebands),
            np.where(by_sidebands, 1, 1 + share * (self._displacing - 1)),
        )

    @cached_property
    def bunching(self) -> Bunching:
        """Of the light in time, as far as the singles do not show it."""
        return (
            self.times.bunching(self.r.spectrum.values) if self.times and self.has_sidebands else Bunching()
        )

    @cached_property
    def in_window(self) -> Excess:
        """Sidebands hold whatever light the pixels share in a frame, unless it is bunched in time."""
        suspect = self.bunching.is_seen or self.close.sum(where=~self.by_sidebands) > self.close.sum() / 2
        if not (suspect or self.imaging):
            return self.bare_in_window
        # The peak of a delayed pair is no tooth.
        bunching = Bunching() if self.bunching.is_seen and self.pixels_have_delays else self.bunching
        found = self.bare_in_window.less_common_light(self.geometry, bunching)
        return found if suspect or np.any(found.common.counts) else self.bare_in_window

    @cached_property
    def bare_in_frame(self) -> Excess:
        both = self.close + self.r.far_counts.values
        ratio = np.broadcast_to(1 / _EXACT, both.shape)
        return Excess(both, _EXACT * self.independent, ratio, self._displacing)

    @cached_property
    def in_frame(self) -> Excess:
        """The covariance of the two pixels' hits, which holds their pairs at any time difference."""
        return self.bare_in_frame.less_common_light(self.geometry, Bunching())

    @property
    def may_look_outside(self) -> bool:
        return self.has_sidebands and not self.r.get("window_given", False)

    def arcs(self, numbers: Numbers) -> tuple[Numbers, Floats]:
        """The counts (arc, pair) of these pairs, and the shares that independent pixels would have."""
        assert self.times
        late, opposite = self.r.arc_counts.values[:, numbers]
        counts = [self.close[numbers], late, opposite, self.r.far_counts.values[numbers] - late - opposite]
        return np.array(counts), self.times.in_arcs(*pair_pixels(numbers))

    @cached_property
    def _uneven(self) -> Numbers:
        """The pairs whose arcs differ. Only they can pass the exact test of a delay, which is slow."""
        if not (self.may_look_outside and "arc_counts" in self.r):
            return np.zeros(0, np.int64)
        far, expected = self.r.far_counts.values, (1 - self.share) * self.independent
        numbers = np.flatnonzero((far >= 8) & (far - expected > 3 * np.sqrt(expected)))
        late, opposite = self.r.arc_counts.values[:, numbers].astype(np.float64)
        flanks = far[numbers] - opposite
        uneven = abs(2 * late - flanks) > _ROUGH_SIGMAS * np.sqrt(flanks)
        uneven |= 2 * opposite - flanks > _ROUGH_SIGMAS * np.sqrt(2 * far[numbers])
        return np.asarray(numbers[uneven])

    @cached_property
    def delayed(self) -> Delayed:
        return Delayed(self._uneven, self._log_chance_of_peak(self._uneven))

    def _log_chance_of_peak(self, numbers: Numbers) -> Floats:
        """A delay fills one arc. Flicker, speckle, bunching and pulses fill the late and the early alike."""
        if not len(numbers):
            return np.zeros(0)
        counts, shares = self.arcs(numbers)
        log_p = np.zeros(len(numbers))
        for arc, others in {LATE: [EARLY], EARLY: [LATE], OPPOSITE: [LATE, EARLY]}.items():
            off, beside = counts[others].sum(axis=0), shares[others].sum(axis=0)
            # Under one pulse a period, the delayed pixel's hits have no partners in the other arcs.
            alone = beside < _LEAST_CONTROL * shares[arc]
            if alone.any():
                without_pairs = (self.independent + self.in_frame.common.counts)[numbers].clip(0)
                off = np.where(alone, _EXACT * shares[arc] * without_pairs, off)
            ratio = np.where(alone, 1 / _EXACT, shares[arc] / np.maximum(beside, 1e-9))
            # The teeth of a free-running laser can be twice as many in the opposite arc as in the others.
            tolerance = 2 if arc == OPPOSITE and self.bunching.has_teeth else _ARC_TOLERANCE
            on, ratio = counts[arc], tolerance * ratio
            high = (shares[arc] > 0) & (on - ratio * off > _EXACT_SIGMAS * np.sqrt(ratio * (on + off)))
            log_p[high] = np.minimum(log_p[high], log_chance(on[high], off[high], ratio[high]) + np.log(3))
        return log_p

    @cached_property
    def pixels_have_delays(self) -> bool:
        """Whether some pair has a peak outside the window, or an arm or cross-talk as a whole has."""
        n_tested = int(np.count_nonzero(self.frames > 0))

        def is_seen(log_p: Floats) -> bool:
            return bool((sigmas(log_p, n_tested) > _DELAYED_SIGMAS).any())

        # One pair is enough, and where many are uneven a sample as a rule holds one.
        step = len(self._uneven) // _TESTED_FIRST
        if step > 1 and is_seen(self._log_chance_of_peak(self._uneven[::step])):
            return True
        return is_seen(self.delayed.log_p) or self._one_side_is_late or self.neighbours_have_delays

    @cached_property
    def _one_side_is_late(self) -> bool:
        """A delayed arm shows in the sum over all pairs, even where no one pair is significant."""
        if not (self.may_look_outside and "arc_counts" in self.r):
            return False
        late, opposite = self.r.arc_counts.values.sum(axis=1, dtype=np.float64)
        flanks = self.r.far_counts.values.sum() - opposite
        return bool(abs(2 * late - flanks) > _RIDGE_SIGMAS * np.sqrt(flanks) + (_ARC_TOLERANCE - 1) * flanks)

    @cached_property
    def neighbours_have_delays(self) -> bool:
        if not (self.may_look_outside and "arc_counts" in self.r):
            return False
        near = self.geometry.by_offset(1)
        numbers = near.number[near.is_adjacent[near.offset] & (self.frames[near.number] > 0)]
        outside = self.bare_in_frame.recorded[numbers] - self.bare_in_window.recorded[numbers]
        if not np.nansum(outside) > 3 * np.sqrt(self.bare_in_frame.variance[numbers].sum()):
            return False
        counts, shares = self.arcs(numbers)
        total = counts[LATE] + counts[EARLY]
        chance = shares[LATE] / np.maximum(shares[LATE] + shares[EARLY], 1e-9)
        judged = (total >= 2) & (abs(chance - 0.5) < 0.4)
        total, chance, late = total[judged], chance[judged], counts[LATE, judged]
        blur = ((_ARC_TOLERANCE - 1) * total / 4) ** 2
        chi2 = ((late - total * chance) ** 2 / (total * chance * (1 - chance) + blur)).sum()
        return bool(judged.any() and special.chdtrc(len(total), chi2) < special.ndtr(-4))

    @cached_property
    def _has_ridge_outside(self) -> bool:
        """Whether the pairs outside the window have a peak in a projection, as faint delayed ones do."""
        if not self.may_look_outside:
            return False
        outside = self.bare_in_frame.recorded - self.bare_in_window.recorded
        judged = ~(np.isnan(outside) | by_pair(self.geometry.neighbours(RADIUS)))
        distant = [np.where(judged, each, 0) for each in (outside, self.independent)]
        for onto in ONTO:
            outside, independent = (self.geometry.projected(each, onto) for each in distant)
            peak, under, beside, under_beside = (
                ndimage.gaussian_filter(each, width, mode="constant")
                for width in (1, 4)
                for each in (outside, independent)
            )
            flicker = (beside / np.maximum(under_beside, 1e-9)).clip(0)
            # The filter's squared weights add up to 1 / (4 pi).
            noise = np.sqrt(((1 + flicker) * under + abs(peak) + 1) / (4 * np.pi))
            height = (peak - 1.1 * flicker * under) / noise
            if onto == "minus":  # speckle has its peak at zero
                down, right = (np.arange(size) - size // 2 for size in height.shape)
                height[np.hypot(down[:, None], right) <= 3 * RADIUS] = 0
            # Light that varies makes the cells scatter by more than their counts.
            scatter = np.diff(np.percentile(np.r_[0, height[under > 1]], [16, 50]))[0]
            if height.max() > _RIDGE_SIGMAS * max(1, scatter):
                return True
        return False

    @cached_property
    def needs_whole_frames(self) -> bool:
        """Whether the window is seen to miss pairs, here or by a caller who has set `whole_frames`."""
        if self.r.get("whole_frames", False):
            return True
        return self.pixels_have_delays or (self._has_ridge_outside and self.in_frame.common.separable)

    def at_any_delay(self, numbers: Numbers) -> tuple[Floats, Floats] | None:
        """The excess of these significant pairs and its variance, if the window is seen to miss some.

        The arc that lies across from a pair's peak gives its accidentals, so flicker still makes none.
        """
        if not (self.may_look_outside and "arc_counts" in self.r and len(numbers)):
            return None
        (counts, shares), control = self.arcs(numbers), np.full(len(numbers), OPPOSITE)
        if self.pixels_have_delays:
            expected = shares * counts.sum(axis=0)
            control = (((counts - expected) / np.sqrt(expected + 1)).argmax(axis=0) + 2) % 4
        else:
            flanks, share = counts[[LATE, EARLY]].sum(), shares[[LATE, EARLY]].sum()
            beside = accidentals(share, shares[OPPOSITE].sum(), counts[OPPOSITE].sum())
            is_wide = flanks - _ARC_TOLERANCE * beside.expected > 3 * np.sqrt(flanks + beside.variance)
            if not (is_wide and shares[OPPOSITE].mean() > _LEAST_CONTROL) or self.bunching.has_teeth:
                return None
        off, share = (np.take_along_axis(each, control[None], 0)[0] for each in (counts, shares))
        on, chance = counts.sum(axis=0) - off, accidentals(1 - share, share, off)
        excess, variance = on - chance.expected, on + chance.variance
        # Without the clock, a delayed peak has a second part in another arc.
        if (lacking := (share < _LEAST_CONTROL) | (not self.r.wrap)).any():
            excess[lacking] = self.in_frame.recorded[numbers[lacking]]
            variance[lacking] = self.in_frame.variance[numbers[lacking]]
        return excess, variance

    def _flicker(self, recorded: Floats) -> Floats:
        """For each pixel: how many more photons than usual it gets in the frames that hold a pair.

        That is its light times the light's relative variance, which the accidentals show.
        """
        both = self.close + self.r.far_counts.values
        surplus = sums_by_pixel(both - recorded / self._displacing - self.independent)
        if not surplus.sum() > 6 * np.sqrt(both.sum()):
            return np.zeros(len(surplus))
        # Dark counts do not flicker, so the pixels with the most surplus say how much each hit brings.
        per_hit = (surplus**2 - sums_by_pixel(both)).sum() / (surplus.clip(0) @ self.hits)
        return np.asarray(surplus.clip(0) * max(per_hit / surplus.sum(), 1 / self.hits.sum()))

    def losses(self, found: Excess, recorded: Floats) -> Losses:
        """Correct for the pixels' dead time after their first photon, and for masks.

        With L the photons that either pixel gets in a frame, a pair of photons is the first of both with
        the chance (1 - exp(-L)) / L. That is the product of the two pixels' own chances, but for a term in
        the product of their photons. A pair that was masked in some runs is scaled to all frames.
        """
        n_frames = self.n_frames.max()
        if self.times is None:
            return Losses(self.occupancy * n_frames, n_frames / self.frames)
        ready = special.exprel(np.log1p(-np.where(self.occupancy < 1, self.occupancy, np.nan)))
        if "gated_photons" in self.r:
            photons = self.r.gated_photons.transpose("row", "col").values.ravel()
            ready = np.where(self.hits > 0, self.hits / photons, 1)
        flicker = self._flicker(recorded)
        ready = ready * np.exp(-flicker / 2)
        ahead = photons_ahead(ready)
        gain = 1 / (products(ready) * (1 + products(ahead) / 12))
        # A pair of photons adds to both pixels' photons, and only once to L.
        heralded = np.flatnonzero(recorded > _LEAST_HERALDED * self.frames)
        photons = ahead[np.stack(pair_pixels(heralded))].sum(axis=0)
        steady, rate = gain[heralded] * special.exprel(-photons), recorded[heralded] / self.frames[heralded]
        for _ in range(3):
            gain[heralded] = steady / special.exprel(-(photons - rate * gain[heralded]).clip(0))
        if flicker.any():  # bright frames also hold more accidentals to be displaced
            gain *= products(np.exp(flicker / 2)) ** np.nan_to_num((found.gain - 1) / (self._displacing - 1))
        return Losses(self.occupancy / ready * n_frames, gain * n_frames / self.frames)


def notes_on_light(n_common: float, uneven_sidebands: bool, whole_frames: bool) -> list[str]:
    """What was found in the light, and how the excess allows for it."""
    notes = []
    if whole_frames:
        notes.append(
            "Some pairs lie outside the time window, as behind a delay, so they are counted at any time "
            "difference. A calibration with delays gives smaller errors."
        )
    elif uneven_sidebands:
        notes.append(
            "The time differences have peaks outside the window, as from a pulsed laser that is not locked "
            "to the clock, or from thermal light."
        )
    if n_common:
        notes.append(
            f"All lit pixels fire together, as under pulsed or flickering light. {n_common:,.0f} such "
            "coincidences count as accidentals, and so would pairs whose two positions are unrelated."
        )
    return notes


def with_dead_time_explained(result: xr.Dataset, sums: xr.Dataset, avalanches: Floats) -> xr.Dataset:
    """Says why some pixels cannot be corrected for the photons that they missed."""
    unknown = np.isnan(avalanches).ravel() & (sums.hits.transpose("row", "col").values.ravel() > 0)
    if not unknown.any():
        return result
    if "gated_photons" in sums and unknown.sum() == np.count_nonzero(sums.hits):
        return explained(result, "gate", GATE_IS_LOST)
    places = np.column_stack(Geometry(sums.row.values, sums.col.values).places)[unknown]
    return explained(
        result,
        "pile_up",
        f"Pixels {first_few(list(map(tuple, places.tolist())))} fired too often to tell how many pairs they "
        "missed, so their excess is NaN. Shorten the shutter, or mask them.",
    )


INSEPARABLE = (
    "common_light",
    "The light pulses or flickers, and too few pixels are lit to tell that from pairs, so their number is "
    "only a bound. Use kx.coincidences and kx.fit_peak.",
)
