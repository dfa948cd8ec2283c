"""Turns the excess in a window into the pairs that arrived, by what the camera adds to them and hides."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from kelpiex._measurements.coincidences.coincidences import GATE_SUMS, PROMPT_PS
from kelpiex._measurements.peak.delay import Delay, shown_share
from kelpiex._measurements.peak.gated import GatedPairs
from kelpiex._measurements.peak.histogram import PairSet
from kelpiex._physics.peak.accidentals import Background, Count, Flags, Floats, accidentals, missing_share
from kelpiex._physics.peak.arm_delay import kept_by_shutter
from kelpiex._physics.peak.first_photon import Unhidden, unhide, unhide_in_gate
from kelpiex._physics.peak.side_teeth import Comb
from kelpiex._schema.provenance import Provenance

_CONTACTS = np.array([1, 2])  # the squared distances of neighbours
_USUAL_CROSSTALK = np.array([0.01, 0.004])
_CROSSTALK_SCATTER = 0.3  # between directions and pixels
_FLICKER_SIGMAS = 3
WITHIN_A_PULSE_PS = 2000
_DARK_SHARE = 0.25  # of the hits; the range of an unknown one


@dataclass(frozen=True, eq=False)
class GroupCrosstalk:
    """The chance that a hit fires a neighbour across a side and across a corner. NaN where not measured."""

    pairs: PairSet
    chance: Floats
    error: Floats
    flicker: tuple[float, float] = (0.0, 0.0)  # the share that it adds to a lone tooth, and its error
    gathered: float = np.nan  # of the accidentals that the sidebands lack, the share that may be prompt

    @classmethod
    def within_groups(cls, pairs: PairSet, comb: Comb | None = None) -> "GroupCrosstalk":
        """Neighbours of one group get no pairs, so their prompt excess is cross-talk."""
        if "neighbour_hits" not in pairs.result or len(pairs.pairs) < 2:
            return cls(pairs, np.full(2, np.nan), np.full(2, np.nan))
        hits, prompt, other, template, beside = (
            pairs.result.variables[f"neighbour_{name}"].values
            for name in ("hits", "prompt", "other", "prompt_shifted", "other_shifted")
        )
        flicker, gathered = (0.0, 0.0), np.nan
        if comb:
            share = comb.share_within(PROMPT_PS / pairs.axis.bin_ps)
            chance = accidentals(share, 1 - share, other)
        else:
            n_frames = pairs.along_pairs("n_frames").sum(axis=1)
            scale = n_frames[0] / max(n_frames[1], 1)
            beside = beside * (beside > 0.4 * template)
            if not beside.any() and template.all():
                flicker = _flicker(prompt, template, scale)
            chance = accidentals(template, beside, other, weight=1, scale=scale * (1 + flicker[0]))
            missing = missing_share(scale, chance.scale, beside, 1) * (template + beside)
            half = np.minimum(missing, prompt - chance.expected).clip(0) / 2
            gathered = 2 * half.sum() / missing.sum() if missing.any() else np.nan
            chance = chance._replace(expected=chance.expected + half, variance=chance.variance + half**2)
        hits = np.where(hits > 0, hits, np.nan)
        found, error = (prompt - chance.expected) / hits, np.sqrt(prompt + chance.variance) / hits
        found = np.where(found < -3 * error, 0, found)  # a dip is antibunching
        return cls(pairs, found, error, flicker, gathered)

    def _places(self, arm: str) -> Any:
        return self.pairs.along_pairs(f"row_{arm}") + 1j * self.pairs.along_pairs(f"col_{arm}")

    @property
    def _touching(self) -> Flags:
        """As (pair, contact)."""
        return np.asarray(np.rint(abs(self._places("a") - self._places("b")) ** 2)[:, None] == _CONTACTS)

    @property
    def free_pairs(self) -> Flags:
        """Those whose peak is to be fitted: without neighbours that talk, if there are any others."""
        apart = np.asarray(~self._touching.any(axis=1))
        return apart if apart.any() and (self.chance > 3 * self.error).any() else np.ones_like(apart)

    def between_groups(self) -> tuple[Floats, float, float]:
        """The cross-talk of each pair, the error of its sum, and the usual amount where none was measured.

        Where all pairs are neighbours, their cross-talk may be what is being measured, and it stays.
        """
        exposed = self._touching * np.add(*self.pairs.hits)[:, None]
        known = np.isfinite(self.chance) & ~self._touching.any(axis=1).all()
        chance, error = np.where(known, [self.chance, self.error], 0)
        noise = np.hypot(error, _CROSSTALK_SCATTER * chance) * exposed.sum(axis=0)
        unknown = ~known * np.fmax(self.chance, _USUAL_CROSSTALK) @ exposed.sum(axis=0)
        return exposed @ chance, float(np.hypot(*noise)), float(unknown)

    def copies(self) -> tuple[Floats, float]:
        """The share of A's and of B's hits that repeat a neighbour's, and the error of their sum."""
        exposure = np.zeros((2, 2))
        for number, (arm, hits) in enumerate(zip("ab", self.pairs.hits, strict=True)):
            places, first = np.unique(self._places(arm), return_index=True)
            rate = (hits / self.pairs.n_frames)[first]
            apart = np.rint(abs(places[:, None] - places) ** 2)
            exposure[number] = rate @ (apart[..., None] == _CONTACTS).sum(axis=1) / max(rate.sum(), 1e-12)
        error = np.hypot(*exposure.sum(axis=0) * np.nan_to_num(self.error))
        return exposure @ np.nan_to_num(self.chance), float(error)


def _flicker(prompt: Floats, shifted: Floats, scale: float) -> tuple[float, float]:
    """Pulses whose energy varies lift neighbours across a side and a corner alike, and cross-talk does not.

    That across a corner is taken to lie between none and half of that across a side.
    """
    side, corner = ratios = prompt / (scale * shifted)
    noise = ratios * np.sqrt(1 / np.maximum(prompt, 1) + 1 / shifted)
    if 2 * corner - side - 1 < _FLICKER_SIGMAS * np.hypot(noise[0], 2 * noise[1]):
        return 0.0, 0.0
    by_crosstalk = max(side - corner, 0) / 2
    return corner - 1 - by_crosstalk, float(np.linalg.norm([by_crosstalk, noise[0] / 2, 1.5 * noise[1]]))


@dataclass(frozen=True, eq=False)
class Counted:
    """The pairs in a window. Arrays lie along the pairs of pixels."""

    pairs: PairSet
    count: Count  # of all of them, with the peak's image
    excess: Floats
    crosstalk: Floats  # the part of `excess` that is cross-talk between the groups
    crosstalk_error: float
    unmeasured_crosstalk: float
    copies: Floats  # of A and of B
    copies_error: float
    in_shutter: Floats  # the share of the pairs whose two photons both come while the shutter is open
    systematic: float  # the relative error that pooling runs does not shrink
    gated: GatedPairs | None = None

    @classmethod
    def of(
        cls,
        pairs: PairSet,
        count: Count,
        delay: Delay,
        fit: dict[str, Any],
        teeth: Background | None,
        comb: Comb | None,
    ) -> "Counted":
        """`count` and `fit` are of the summed pairs. `teeth` is the background under locked pulses."""
        more = (pairs.by_chance + 1e-9).sum() / (pairs.by_chance + 1e-9)[pairs.summed].sum()
        on, chance = pairs.inside(count.window).sum(), more * count.accidentals
        # Jitter takes pairs across the clock's edge too.
        apart = np.hypot(delay.differences, 0.8 * np.nan_to_num(fit.get("sigma", 0.0)))
        shown = 1 if teeth else shown_share(pairs, np.copysign(apart, delay.differences), delay.periods_ps)
        excess, kept = pairs.excess(count.window, chance) / shown, float(np.mean(shown))
        variance = ((max(on, 1) + more**2 * count.variance) / kept - max(on, 1)) / kept
        count = count._replace(on=excess.sum() + chance / kept, accidentals=chance / kept, variance=variance)

        talk = GroupCrosstalk.within_groups(pairs, comb)
        between = (np.zeros(len(excess)), 0.0, 0.0)
        if pairs.axis.distance(0.0)[count.window].min() <= pairs.axis.bin_ps:
            between = talk.between_groups()
        gated = GatedPairs(pairs, delay, dict(fit)) if GatedPairs.can_tell(pairs) else None
        in_shutter, error = _in_shutter(pairs, delay, teeth, gated)
        systematic = float(np.hypot(error, delay.rate_error))
        return cls(pairs, count, excess, *between, *talk.copies(), in_shutter, systematic, gated)

    @classmethod
    def nothing(cls, pairs: PairSet) -> "Counted":
        """For the singles of a histogram whose pairs could not be counted."""
        none, count = np.zeros(len(pairs.pairs)), Count(np.zeros(0, bool), 0, 0, 0, 1, 0)
        excess = (pairs.both - pairs.by_chance) / pairs.undisplaced
        return cls(
            pairs, count, excess, none, 0, 0, *GroupCrosstalk.within_groups(pairs).copies(), none + 1, 0
        )

    @property
    def recorded(self) -> tuple[float, float]:
        """The pairs of photons that were recorded, and their error."""
        once = (1 - self.copies).prod()
        n = (self.excess - self.crosstalk).sum()
        variance = self.count.excess_variance + self.crosstalk_error**2
        return float(once * n), float(np.sqrt(once**2 * variance + (n * self.copies_error) ** 2))

    @property
    def without_crosstalk(self) -> Count:
        count, talk = self.count, self.crosstalk.sum()
        extra = (talk + self.crosstalk_error**2) * (count.accidentals / max(count.on - talk, 1)) ** 2
        return count._replace(on=count.on - talk, variance=count.variance + max(extra, 0))

    def unhidden(self, dark_a: Any = 0.0, dark_b: Any = 0.0) -> Unhidden:
        """Each pixel's photons a frame, and the pairs that arrived for each one of `excess`.

        The dark counts are those of a frame.
        """
        pairs = self.pairs
        if not Provenance.of(pairs.result).gates:
            found = unhide(pairs.n_frames, *pairs.hits, pairs.both, self.excess, dark_a, dark_b)
        elif GATE_SUMS.keys() <= pairs.result.keys():
            sums = [pairs.along_pairs(name) for name in GATE_SUMS]
            in_gate, openings = (*pairs.hits, *sums[:2]), float(pairs.result.get("gate_openings", 1))
            overlap = self.gated.rough_overlap if self.gated else 1.0
            found = unhide_in_gate(pairs.n_frames, in_gate, tuple(sums[2:]), self.excess, openings, overlap)
            found = found._replace(photons_a=found.photons_a - dark_a, photons_b=found.photons_b - dark_b)
        else:
            return Unhidden(*np.full((3, len(self.excess)), np.nan))
        return Unhidden(
            self._without_copies(found.photons_a, 0),
            self._without_copies(found.photons_b, 1),
            found.gain * (1 - self.copies).prod() / self.in_shutter,
        )

    def _without_copies(self, photons: Floats, arm: int) -> Floats:
        """A hit that the other group has fired is no photon either."""
        rows, cols = (self.pairs.along_pairs(f"{axis}_{'ab'[arm]}") for axis in ("row", "col"))
        pixel = np.unique(rows << 16 | cols, return_inverse=True)[1]
        by_other = self.crosstalk * self.pairs.hits[1 - arm] / np.maximum(sum(self.pairs.hits), 1)
        fired = np.bincount(pixel, by_other / self.pairs.n_frames)[pixel]
        return np.asarray((photons - fired) * (1 - self.copies[arm]))

    def gain_error(self, *, flicker_hides_dark: bool) -> float:
        """Relative. Dark counts do not flicker, so where they are unknown, so is the flicker's depth."""
        error = np.hypot(self.copies_error, self.systematic)
        if flicker_hides_dark:
            dark = [-np.log1p(-_DARK_SHARE * hits / self.pairs.n_frames) for hits in self.pairs.hits]
            error = np.hypot(error, np.mean(self.unhidden(*dark).gain / self.unhidden().gain) - 1)
        return float(error)


def _in_shutter(
    pairs: PairSet, delay: Delay, teeth: Background | None, gated: GatedPairs | None
) -> tuple[Floats, float]:
    """A delay d loses the share d / shutter of the pairs. Under locked pulses it loses whole pulses."""
    shutter, delays_ps = pairs.timebase.shutter_ps, abs(delay.of_pairs)
    if not shutter > 0:
        return np.ones(len(delays_ps)), 0.0
    if gated:  # it takes the pixels of a group together
        return gated.in_shutter, float(np.std(delay.differences) / shutter)
    lost = 1 - kept_by_shutter(delays_ps, shutter)
    if Provenance.of(pairs.result).gates:  # the gate may hold none of the lost pairs, or all
        return 1 - lost, float(lost.mean())
    if not teeth:
        return 1 - lost, 0.0
    lost = np.where(delays_ps > WITHIN_A_PULSE_PS, lost, 0)
    lit = ndimage.maximum_filter1d(teeth.sidebands, 2 * pairs.axis.lap + 1)
    pulse = len(lit) * pairs.axis.bin_ps / max(int(np.count_nonzero(lit & ~np.roll(lit, 1))), 1) / shutter
    part = lost.mean() / pulse % 1
    return 1 - lost, float(pulse * np.sqrt(part * (1 - part)) / (1 - lost.mean()))


def without_talking_neighbours(pairs: PairSet) -> PairSet:
    summed = GroupCrosstalk.within_groups(pairs).free_pairs
    return pairs if summed.all() else replace(pairs, summed=summed)
