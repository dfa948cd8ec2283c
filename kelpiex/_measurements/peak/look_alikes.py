"""Light that gives a peak, or lifts the accidentals, without any pairs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kelpiex._measurements.peak.counting import Count
from kelpiex._measurements.peak.pair_sets import PairSet

LIGHTS = ("steady", "flickering", "pulsed", "free_running", "bunched", "bursts")

LOCKED = "The light is pulsed in step with the clock, or gated: the accidentals lie in teeth"
LONE_TOOTH = (
    "No other tooth gives the accidentals' scale, so it is that of the shifted frames. "
    "Pulses whose energy changes from frame to frame would read as pairs"
)
FREE_RUNNING = (
    "The light is pulsed and free-running: the same frame has several teeth, which shifted frames lack. "
    "Only what a tooth holds beyond the side teeth counts as a peak"
)
GATHERED = (
    "No peak was fitted: both pixels fire together too seldom for the excess to be pairs. It is accidentals, "
    "gathered by a pulsed, free-running source whose side teeth the histogram does not show. "
    "Widen window_s, or lock the source to the clock"
)
PARTLY_GATHERED = (
    "Accidentals are missing beside the peak. Unless the source gives at most one pair a frame, it is pulsed "
    "and free-running, and the count includes a tooth of accidentals"
)
FLICKERING = (
    "The light flickers or is thermal: the same frame has more accidentals than shifted frames. "
    "Their scale is taken from the sidebands"
)
BUNCHED = (
    "The peak is no higher than the bunching of thermal light (g2 of 2 at most, before the shutter's "
    "clock periods dilute it), so it is no proof of pairs"
)

_SIGMAS = 4
_LACKING = 0.35  # of the accidentals


def _frames_added(pairs: PairSet, counted: Count) -> tuple[float, float, float]:
    """Frames in which both pixels fired, beyond chance: those seen, their noise, and those that pairs add."""
    assert pairs.measured
    by_chance = pairs.by_chance.sum()
    neither = np.prod([1 - hits / pairs.n_frames for hits in pairs.hits], axis=0)
    expected = pairs.excess(counted.window, counted.accidentals) @ pairs.undisplaced
    variance = (1 + pairs.measured.weight) * pairs.by_chance @ neither
    variance += (counted.excess - expected) ** 2 / max(counted.on, 1)
    return pairs.both.sum() - by_chance, np.sqrt(variance + 1), float(expected)


def lacks_accidentals(pairs: PairSet, counted: Count) -> bool:
    """Whether more are missing beside the peak than its pairs would displace."""
    if not pairs.measured:
        return False
    seen, noise, expected = _frames_added(pairs, counted)
    # Without singles, a bright pixel beside a dim one displaces more than is allowed for.
    if pairs.has_singles and expected - seen > max(_SIGMAS * noise, expected / 2):
        return True
    scale = 1 - (counted.excess - expected) / max(pairs.by_chance.sum(), 1e-9)
    scale_noise = np.sqrt(max(scale, 0) * (1 + pairs.measured.weight) / counted.beside)
    return bool(scale - counted.scale > max(_SIGMAS * scale_noise, _LACKING))


def adds_frames(pairs: PairSet, counted: Count) -> bool:
    """Pairs add frames in which both pixels fire. Pulses only move those frames' differences together."""
    seen, noise, expected = _frames_added(pairs, counted)
    return bool(seen > max(3 * noise, expected / 2))


def flickers(pairs: PairSet, values: Mapping[str, Any]) -> bool:
    """The tails of a peak may leave a tenth of it in the sidebands."""
    if "control" not in values or not pairs.measured:
        return False
    least = _SIGMAS * values["control_error"], 0.02 * pairs.measured.raw.sum(), 0.1 * values.get("area", 0)
    return bool(values["control"] > max(least))


def could_be_bunching(pairs: PairSet, values: Mapping[str, Any]) -> bool:
    """Thermal light doubles the coincidences of photons that arrive together, and of no others."""
    top = int((values["model"] - values["background"]).argmax())
    height = values["model"][top] / values["background"][top] - 1
    n_periods = np.fmax(1, float(pairs.result.shutter_s) * 1e12 / pairs.axis.half_base)
    # The teeth of a free-running source need not lie on each other when folded.
    limit = 1 if values["light"] == "free_running" else 1 / n_periods
    noise = np.hypot(
        values["area_error"] / values["area"], np.nan_to_num(values["sigma_error"] / values["sigma"])
    )
    return bool(height * np.exp(-3 * min(noise, 0.3)) <= 1.1 * limit)
