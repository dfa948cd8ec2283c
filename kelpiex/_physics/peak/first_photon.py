"""What a pixel that records only the first photon of a frame hides from a pair of pixels.

A pair of photons is recorded when it is the first thing that either pixel sees. Light that flickers hides
more pairs than steady light of the same mean, and leaves more frames empty. Its brightness is taken to be
gamma-distributed, with the variance that explains the frames in which neither pixel fired.

In steady light a pixel that fires in H of N frames sees -ln(1 - H / N) photons a frame. With L events a frame
in the two pixels together, a pair at the share t of the shutter is recorded with the chance exp(-L t), so
the recorded pairs are multiplied by L / (1 - exp(-L)).
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

_LEAST_FLICKER, _MOST_FLICKER = -0.5, 10.0
_NOTHING_HIDDEN = 1e-8  # the product of two occupancies
_NODES = 8
_ROUNDS = 6


class Unhidden(NamedTuple):
    """For each pair of pixels; NaN where one or the other fired in every frame."""

    photons_a: Any  # a frame, on average, without the dark counts
    photons_b: Any
    gain: Any  # the pairs that arrived, over those that were recorded


def unhide(
    n_frames: Any, hits_a: Any, hits_b: Any, both: Any, pairs: Any, dark_a: Any = 0.0, dark_b: Any = 0.0
) -> Unhidden:
    """From arrays along the pairs of pixels.

    `both` counts frames, and `pairs` are the recorded ones. The dark counts of a frame do not flicker.
    """
    neither = n_frames - hits_a - hits_b + both
    n_frames, dark = np.where(neither > 0, n_frames, np.nan), dark_a + dark_b
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    moments = (nodes[:, None] + 1) / 2  # shares of the shutter at which a pair may come

    def solved(flicker: float) -> tuple[Unhidden, Any]:
        a, b = (
            special.boxcox(np.exp(-its_dark) * n_frames / (n_frames - hits), flicker)
            for hits, its_dark in ((hits_a, dark_a), (hits_b, dark_b))
        )
        gain = np.ones(len(a))
        for _ in range(_ROUNDS):
            events = np.maximum(a + b - gain * pairs / n_frames, 0)  # a pair is one event, not two
            unlit = np.nan_to_num(1 / special.inv_boxcox(events * moments, flicker), posinf=0)
            implied = 2 / (weights @ (np.exp(-dark * moments) * unlit ** (1 + flicker)))
            # Close to Newton's step. A whole one overshoots where most photons are in pairs.
            gain += (implied - gain) / (1 + implied * np.maximum(pairs, 0) / n_frames / (2 + events / 2))
        return Unhidden(a, b, gain), events

    def surplus_of_empty_frames(flicker: float) -> float:
        unlit = np.nan_to_num(1 / special.inv_boxcox(solved(flicker)[1], flicker), posinf=0)
        return float(np.nansum(n_frames * np.exp(-dark) * unlit - neither))

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        steady = surplus_of_empty_frames(0.0)
        end = _MOST_FLICKER if steady < 0 else _LEAST_FLICKER
        found = steady * surplus_of_empty_frames(end) < 0
        return solved(optimize.brentq(surplus_of_empty_frames, 0.0, end, xtol=1e-4) if found else 0.0)[0]


def unhide_in_gate(
    n_frames: Any,
    gated: tuple[Any, ...],
    ungated: tuple[Any, ...],
    pairs: Any,
    openings: float,
    overlap: float,
) -> Unhidden:
    """As `unhide`, for the photons in a gate. Those outside it have hidden some of them too.

    Args:
        n_frames: Along the pairs of pixels, like all arrays here.
        gated: The hits of A and of B in the gate, and the photons of each that steady light gives for them.
        ungated: The hits of A and of B before the gate, and the frames in which both fired.
        pairs: Those recorded in the gate.
        openings: How often the gate is open, over the average of all phases. The photons allow for this,
            and the gain does not.
        overlap: The share of the gated photons whose partner the gate keeps.
    """
    hits, photons, (*all_hits, both) = np.array(gated[:2]), np.array(gated[2:]), ungated
    with np.errstate(divide="ignore", invalid="ignore"):
        steady = -np.log1p(-np.array(all_hits) / n_frames)
        events = -np.log((n_frames - sum(all_hits) + both) / n_frames)
        # The pairs before the gate are those of steady light, within what the gate's share allows.
        implied = np.nansum((steady.sum(axis=0) - events) * n_frames * special.exprel(-events))
        more = np.clip(implied / max(pairs.sum(), 1), 1, np.sum(all_hits) / max(overlap * hits.sum(), 1))
        whole = unhide(n_frames, all_hits[0], all_hits[1], both, more * pairs)
        # A late gate finds a pixel fired more often than the average photon does.
        lateness = np.where(hits > 0, openings * photons / hits * np.array(all_hits) / (steady * n_frames), 1)
        shared = np.where(events > 0, events / steady.sum(axis=0), 1)
        a, b = np.where(hits > 0, np.array(whole[:2]) / steady * photons / n_frames, 0)
    return Unhidden(a, b, whole.gain * lateness.prod(axis=0) ** shared)


def undisplaced(n_frames: Any, hits_a: Any, hits_b: Any) -> Any:
    """The share of recorded pairs that adds to the frames in which both pixels fired.

    The others displace an accidental that the frame would have had.
    """
    empty = np.clip((1 - hits_a / n_frames) * (1 - hits_b / n_frames), 1e-12, 1 - 1e-12)
    return np.log(empty) * empty / (empty - 1)  # L / (exp(L) - 1) for L photons a frame


def photons_ahead(ready: Any) -> Any:
    """The photons a frame, L, of a pixel that is ready for this share of them: (1 - exp(-L)) / L."""
    return -2 * np.log(ready) * (1 - np.log(ready) / 3)  # to second order


def unhidden_g2(recorded: float, occupancy_a: float, occupancy_b: float) -> float:
    """The g2 of whole frames, 1 + v, from that of two pixels' first photons.

    A brightness of relative variance v leaves a frame empty with the chance (1 + v L)^(-1 / v), for L
    photons on average. That holds for one pixel and for both together. A v of -1 / n stands for n single
    photons.
    """
    empty, independent = 1 - np.array([occupancy_a, occupancy_b]), occupancy_a * occupancy_b
    if not independent > _NOTHING_HIDDEN or not recorded > 0:
        return float(recorded + 0 * independent)

    def surplus(v: float) -> float:
        neither = 1 / special.inv_boxcox(special.boxcox(1 / empty, v).sum(), v)
        return float((1 - empty.sum() + np.nan_to_num(neither, posinf=0)) / independent - recorded)

    most = 100 / -np.log(empty.min())
    with np.errstate(divide="ignore"):
        if not surplus(-1) < 0:
            return recorded
        return 1 + (optimize.brentq(surplus, -1, most, xtol=1e-9) if surplus(most) > 0 else most)
