"""Small named checks on the sums of one read. Each gives a verdict and says what it found.

A check fails only where the numbers of a run cannot be made right. What the measurements correct passes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import SATURATED, TAPS
from kelpiex._engine.checks import wrong_program
from kelpiex._measurements.quality.steadiness import Steadiness
from kelpiex._physics.sensor.faults import StuckTdc, look_like_counts, look_like_timestamps, stuck_tdc
from kelpiex._physics.sensor.rates import explained_idle_frames
from kelpiex._physics.timing.clock import LONGEST_PERIOD_S, clock_contradiction, code_span_s
from kelpiex._physics.timing.pulses import (
    MIN_HITS,
    PIXEL_HITS,
    Pulses,
    in_a_handful,
    locked_pulses,
)
from kelpiex._util.errors import first_few

_SIGMAS = 5
_INFLATION = 0.01
_FLICKER = 0.05  # rms; it raises accidentals by a quarter of a per cent
_FEWEST_FRAMES = 100

Finding = tuple[str, str]
_GATED = "The codes outside the gate were lost when the frames were loaded. Check the lazy run."


@dataclass(frozen=True)
class Sums:
    """Of the pixels that were observed, along the first axis."""

    pixels: list[tuple[int, int]]
    program: str | None
    shutter_s: float | None
    clock_period_s: float | None
    hits: NDArray[np.int64]
    n_frames: NDArray[np.int64]
    idle_frames: int  # among the frames that are data
    doubtful_frames: int  # of those, the ones in stretches that chance does not explain
    left_out: tuple[int, int]  # idle and garbage frames
    drop_idle: bool
    gated: bool  # and the codes outside the gate are lost
    saturated: NDArray[np.int64] | None  # counts only
    squares: NDArray[np.int64] | None
    codes: NDArray[np.int64] | None  # timestamps only: (pixel, code), up to the largest code seen
    steadiness: Steadiness

    def names(self, flagged: NDArray[np.bool_]) -> str:
        pixels = [self.pixels[i] for i in np.flatnonzero(flagged)]
        return f"{len(pixels)} of {len(flagged)} pixels: {first_few(pixels)}"

    def no_times(self, *, with_stuck: bool = False) -> str | None:
        """Why the codes cannot be judged, if they cannot."""
        if self.codes is None:
            return "Counts hold no times."
        if self.gated:
            return _GATED
        return (
            "Too few hits to tell." if (self.codes if with_stuck else self.pooled).sum() < MIN_HITS else None
        )

    @cached_property
    def stuck(self) -> StuckTdc:
        assert self.codes is not None
        return stuck_tdc(0 * self.codes if self.gated else self.codes)

    @property
    def pooled(self) -> NDArray[np.int64]:
        return self.stuck.others

    @cached_property
    def pulses(self) -> Pulses | None:
        pulses = locked_pulses(self.pooled)
        # The hits of a burst pile up in one code too.
        return pulses if pulses and pulses.share * self.pooled.sum() > self.steadiness.burst_hits else None

    @cached_property
    def dispersion(self) -> NDArray[np.float64]:
        """Variance over mean of the counts in a frame: 1 for Poisson counts."""
        assert self.squares is not None
        return np.asarray(
            (self.squares - self.hits * (self.hits / self.n_frames))
            / self.hits
            * self.n_frames
            / (self.n_frames - 1)
        )


def _by_share(without_rate: NDArray[np.bool_]) -> str:
    """A few pixels without a rate leave the others, and the median, right."""
    return "fail" if without_rate.mean() >= 0.5 else "warn"


def hits(sums: Sums) -> Finding:
    if not sums.hits.any():
        return "fail", "No pixel has a hit. Check the bias, the shutter and the mask."
    return "pass", f"{sums.hits.sum():,} hits."


def idle_frames(sums: Sums) -> Finding:
    recorded = sums.n_frames + sums.idle_frames * sums.drop_idle
    # An empty frame may look idle, so as many as the hit rate explains are no problem.
    expected, allowed = explained_idle_frames(sums.hits, recorded)
    found = (
        f"{sums.idle_frames:,} of {recorded.max():,} frames look idle; the hit rate explains {expected:,.0f}."
    )
    if n_left_out := sums.left_out[0]:
        found = f"{n_left_out:,} idle frames are no data, and are left out. Then {found}"
    if sums.drop_idle:
        if (truly_dark := min(expected, sums.idle_frames)) > _INFLATION * sums.n_frames.max():
            inflation = 1 + truly_dark / sums.n_frames.max()
            return "warn", f"{found} Dropping those as well inflates every rate {inflation:.3g} times."
        return "pass", f"{found} They are left out."
    # Photon pairs leave more frames empty than single hits do, but scattered ones.
    by_pairs = explained_idle_frames(sums.hits / 2, recorded)[1]
    if sums.doubtful_frames:
        found = f"{found} About {sums.doubtful_frames:,} are in stretches that chance does not explain."
    if sums.doubtful_frames or sums.idle_frames > (
        allowed if sums.steadiness.next_frame_correlation else by_pairs
    ):
        return "warn", (
            f"{found} They lie between frames with hits, as under light that comes in flashes, and count as "
            "live time. If the light was steady, drop_idle=True leaves them out."
        )
    return "pass", found


def saturation(sums: Sums) -> Finding:
    if sums.saturated is None:
        return "skip", "Timestamps do not saturate."
    if (full := sums.saturated > 0).any():
        return _by_share(full), (
            f"The counter reached {SATURATED} in {sums.names(full)}. They have no rate. Shorten the shutter, "
            "or mask them."
        )
    return "pass", "No counter saturated."


def pile_up(sums: Sums) -> Finding:
    if sums.codes is None:
        return "skip", "Counts do not pile up."
    always = (sums.hits == sums.n_frames) & (sums.n_frames >= PIXEL_HITS)
    if always.any():
        return _by_share(always), (
            f"Every frame has a hit in {sums.names(always)}. Their rates cannot be corrected for the photons "
            "that they missed. Shorten the shutter, or mask them."
        )
    return "pass", f"Occupancy is at most {(sums.hits / sums.n_frames).max():.1%}, which can be corrected."


def poisson(sums: Sums) -> Finding:
    if sums.squares is None:
        return "skip", "Timestamps hold no counts."
    judged = (sums.hits >= PIXEL_HITS) & (sums.n_frames >= PIXEL_HITS)
    if not judged.any():
        return "skip", "Too few counts to tell."
    # Afterpulsing and cross-talk add a little, and so does one double count among few.
    slack = 0.5 + _SIGMAS * np.sqrt(2 / sums.n_frames) + 10 / sums.hits
    odd = judged & (abs(sums.dispersion - 1) > slack)
    found = f"The median variance over mean is {np.median(sums.dispersion[judged]):.2f}, and 1 is Poisson."
    if odd.any():
        return (
            "warn",
            f"{found} It is far off in {sums.names(odd)}. Look for blinking, unsteady light or idle frames.",
        )
    return "pass", found


def tdc_stuck(sums: Sums) -> Finding:
    if reason := sums.no_times(with_stuck=True):
        return "skip", reason
    cause = "The TDC never stopped: a handful of codes hold nearly all hits"
    rest = sums.pooled
    if sums.stuck.everywhere:
        return "fail", f"{cause} of the run. Its times mean nothing; check the reference clock."
    if sums.stuck.pixels.any():
        return "fail", f"{cause} in {sums.names(sums.stuck.pixels)}. Mask them."
    if rest.sum() >= MIN_HITS and in_a_handful(rest) and np.count_nonzero(rest) < 2 * TAPS:
        return "warn", (
            "A handful of codes hold all hits. They have the shape of pulsed light, but no dark count lies "
            "elsewhere to show that the TDC runs. Check it with a dark run."
        )
    if sums.pulses:
        return "pass", "The codes have the shape of pulsed light, or are spread."
    return "pass", "The codes are spread in every pixel with enough hits."


def clock(sums: Sums) -> Finding:
    if reason := sums.no_times():
        return "skip", reason
    span_s = code_span_s(sums.pooled)
    found = (
        f"The codes reach about {span_s * 1e9:.3g} ns" if span_s else "Too few hits lie between the pulses"
    )
    if not sums.clock_period_s:
        return "skip", f"No clock is stated. {found}."
    if cause := clock_contradiction(sums.pooled, sums.clock_period_s, sums.shutter_s):
        return "fail", f"The stated clock is contradicted: {cause}. Correct clock_period_s."
    if sums.clock_period_s > LONGEST_PERIOD_S:
        return (
            "warn",
            "The clock is so slow that the counter wraps, so times are ambiguous. Use 2 MHz or more.",
        )
    return ("pass", f"{found}, as the stated clock allows.") if span_s else ("skip", f"{found} to tell.")


def pulsed(sums: Sums) -> Finding:
    """Pulsed light is no fault. The check names it, since it changes what the times mean."""
    if reason := sums.no_times():
        return "skip", reason
    if not sums.pulses:
        return "pass", "The codes show no light that is locked to the clock."
    share, time_s, period_s = sums.pulses
    when = f"about every {period_s * 1e9:.3g} ns" if period_s else f"at about {time_s * 1e9:.3g} ns"
    return (
        "pass",
        f"The light is pulsed and locked to the clock: {share:.0%} of the hits come in pulses, {when}.",
    )


def program(sums: Sums) -> Finding:
    if sums.gated:
        return "skip", _GATED
    if sums.hits.sum() < MIN_HITS:
        return "skip", "Too few hits to tell."
    if sums.codes is not None:
        wrong, other = look_like_counts(sums.codes), "counts"
    else:
        frame_variance = sums.steadiness.mean_and_variance[1]
        wrong, other = (
            look_like_timestamps(sums.hits, sums.squares, sums.n_frames, frame_variance),
            "timestamps",
        )
    if wrong:
        return "fail", "T" + wrong_program(other, sums.program)[1:]
    return "pass", f"The data looks like that of {sums.program}."


def bursts(sums: Sums) -> Finding:
    run = sums.steadiness
    if not run.n_bursts:
        if n_garbage := sums.left_out[1]:
            return "pass", f"{n_garbage:,} frames are garbage, and are left out. No other frame stands out."
        return "pass", "No frame stands out by its number of hits or by their equal codes."
    named = [run.name_of(each) for each in run.bursts[:5]]
    named += [f"{run.n_bursts - len(named):,} more"] if len(named) < run.n_bursts else []
    by_size = f", max_hits={run.max_hits}" if run.n_too_large else ""
    key = run.max_hits if run.n_too_large else "true"
    return "warn", (
        f"{run.n_bursts:,} of {run.n_frames:,} frames are bursts: {', '.join(named)}. They may be light, so "
        f"they count. If they are not, leave them out with kx.drop_bursts(ds{by_size}), or "
        f"drop_bursts = {key} in a recipe."
    )


def flicker(sums: Sums) -> Finding:
    run = sums.steadiness
    if sums.hits.sum() < MIN_HITS or run.n_frames < _FEWEST_FRAMES:
        return "skip", "Too few hits or frames to tell."
    if run.n_bursts or (sums.idle_frames and (sums.drop_idle or idle_frames(sums)[0] == "warn")):
        return "skip", "Bursts or idle frames would pass for flicker."
    mean = sums.hits / sums.n_frames
    if sums.squares is None:
        depth = run.flicker(float(mean @ (1 - mean)), float(mean @ mean / mean.sum() ** 2))
    else:
        depth = run.flicker((sums.squares / sums.n_frames - mean**2).sum(), 0)
    if depth < _FLICKER:
        return "pass", "The frames show no common change of brightness."
    return "warn", (
        f"The brightness of a frame varies by {depth:.0%} rms, as with flickering or thermal light, or a "
        "drift. All lit pixels then correlate, and rates scatter more than their errors. kx.g2 measures it."
    )


DATA_CHECKS: dict[str, Callable[[Sums], Finding]] = {
    check.__name__: check
    for check in (
        hits,
        idle_frames,
        saturation,
        pile_up,
        poisson,
        tdc_stuck,
        clock,
        pulsed,
        program,
        bursts,
        flicker,
    )
}
