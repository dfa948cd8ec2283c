"""The sums over every pair of pixels, which `find_pairs` and `joint_distribution` share."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import PIXELS
from kelpiex._engine.frames import Frames
from kelpiex._engine.measurement import Plan
from kelpiex._engine.tally import ByteCounters, Tally, Totals
from kelpiex._measurements.calibration.code_histogram import CodeSum, reached_codes
from kelpiex._measurements.common.bins import DEFAULT_WINDOW_S
from kelpiex._measurements.common.code_times import CodeTimes, code_times
from kelpiex._measurements.common.gates import GateCorrection, gate_correction
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.pairs import kernels
from kelpiex._physics.imaging.pixel_pairs import by_pair, n_pairs
from kelpiex._physics.peak.accidentals import half_window_ps
from kelpiex._schema.shared import HITS, MAP
from kelpiex._schema.spec import Field, parameter
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds, whole_number

TIME_BINS = 1024
MAX_LAG = 100
# Two rings drift apart by 1.7 % rms of the period; this is three times that.
UNCALIBRATED_SHARE = 0.05
_CODES_PAST_PERIOD = 1.15
_TURN = 2**32
_HITS_AT_ONCE = 2**18

_BY_SHIFT = ("shifted", "any_pair")
_TIMES: dict[str, Any] = {"optional": "times"}
SUM_FIELDS = {
    "hits": HITS["hits"],
    "n_frames": HITS["n_frames"],
    "close_counts": Field("int64", _BY_SHIFT, "hits within the window", optional="sums", adds=True),
    "pair_frames": Field("int64", _BY_SHIFT, "pairs of frames observed", optional="sums", adds=True),
    "far_counts": Field("int64", ("any_pair",), "hits in one frame, outside the window", adds=True, **_TIMES),
    "arc_counts": Field(
        "int64",
        ("arc", "any_pair"),
        "those in the first and the middle third of the differences outside the window",
        optional="arcs",
        adds=True,
    ),
    "shifted_hit_pairs": Field("int64", (), "pairs of hits in shifted frames", adds=True, **_TIMES),
    "time_counts": Field("int64", (*MAP, "time_bin"), "hits by time", adds=True, **_TIMES),
    "spectrum": Field("int64", ("time_bin",), "a sample of time differences, by size", adds=True, **_TIMES),
    "untimed": Field("int64", (), "hits without a calibrated time", adds=True, **_TIMES),
    "gated_photons": Field("float64", MAP, "photons that came in the gate", optional="gated", adds=True),
    "window_bins": parameter("float64", "the window's half-width in time bins", **_TIMES),
    "window_s": parameter("float64", "largest time difference", "s"),
    "window_given": parameter("bool", "the window was stated, so no pairs are sought outside it"),
    "wrap": parameter("bool", "differences are modulo the clock period"),
    "max_lag": parameter("int64", "last frame lag"),
}


class _FramePairs:
    """For `shifted` 0 the frames, and for 1 the pairs of frames at any lag, with either pixel first."""

    def __init__(self, n_pixels: int, max_lag: int) -> None:
        self._pixels, self._max_lag = np.arange(n_pixels), max_lag
        self._frames = np.zeros(2, np.int64)
        self._lost = Tally({"shifted": 2, "any_pair": n_pairs(n_pixels)})

    def add(self, tile: Tile) -> None:
        frames = tile.frame_pairs(self._max_lag)
        self._frames += frames[0], 2 * frames[1:].sum()
        for lag in range(self._max_lag + 1) if tile.unobserved is not None else ():
            lost = tile.frame_pairs_lost(lag, self._pixels, self._pixels)
            lost = by_pair(lost + lost.T if lag else lost)
            self._lost.add(lost, len(lost) if lag else 0)

    def totals(self) -> Totals:
        return {"frame_pairs": Tally.of(self._frames, "shifted"), "unobserved": self._lost}


@dataclass
class _Counters:
    n_pixels: int
    frames: _FramePairs
    close: ByteCounters
    same_frame: ByteCounters
    spectrum: NDArray[np.int64]
    n_shifted: int = 0
    waiting: list[tuple[Any, ...]] = field(
        default_factory=list
    )  # the hits of tiles that are yet to be paired
    n_waiting: int = 0


@dataclass(frozen=True, eq=False)
class ClosePairs:
    """For every pair of pixels, the hits that lie within `window` of each other, and those that do not.

    Times are phases on a circle of 2**32, so that one unsigned comparison also wraps them.
    """

    phases: NDArray[np.uint32]  # (pixel, code), or one row for all; even, or NO_PHASE
    window: int
    arc_edges: tuple[int, int, int]  # see `kernels.add_same_frame`
    bins_a_turn: int
    lookahead: int

    def start(self, grid: Grid, n_files: int) -> _Counters:
        n = grid.n_pixels
        close, same_frame = (ByteCounters.zeros(k * n_pairs(n) + kernels.SPARE_CELLS) for k in (2, 3))
        return _Counters(n, _FramePairs(n, self.lookahead), close, same_frame, np.zeros(TIME_BINS, np.int64))

    def add(self, state: _Counters, tile: Tile) -> None:
        starts, pixel, phase = kernels.with_phases(*tile.hits(), self.phases)
        state.n_shifted += kernels.count_shifted(starts, pixel, tile.n_own, state.n_pixels, self.lookahead)
        kernels.add_spectrum(starts, phase, tile.n_own, tile.first, self.bins_a_turn, state.spectrum)
        state.frames.add(tile)
        state.waiting.append((starts, pixel, phase, tile.n_own, state.n_pixels))
        state.n_waiting += len(starts) + len(pixel)
        if state.n_waiting >= _HITS_AT_ONCE:
            self._count_waiting(state)

    def _count_waiting(self, state: _Counters) -> None:
        """One table after the other, since the processor's cache holds only one."""
        for hits in state.waiting:
            kernels.add_same_frame(*hits, np.array(self.arc_edges), *state.same_frame)
        for hits in state.waiting:
            kernels.add_close(*hits, self.window, self.lookahead, *state.close)
        state.waiting, state.n_waiting = [], 0

    def totals(self, state: _Counters) -> Totals:
        self._count_waiting(state)
        n = n_pairs(state.n_pixels)
        close, by_arc = state.close.counts(2 * n), state.same_frame.counts(3 * n).reshape(3, n)
        same_frame = by_arc.sum(axis=0, dtype=np.min_scalar_type(3 * int(by_arc.max(initial=0))))
        return state.frames.totals() | {
            "close_counts": Tally.of(close.reshape(2, n), "shifted", "any_pair"),
            "far_counts": Tally.of(same_frame - close[:n], "any_pair"),
            "arc_counts": Tally.of(by_arc[1:], "arc", "any_pair"),
            "shifted_hit_pairs": Tally({}).add(np.array([state.n_shifted])),
            "spectrum": Tally.of(state.spectrum, "time_bin"),
        }


@dataclass(frozen=True)
class CountProducts:
    """The same for photon counts, which have no times: every two photons count as close."""

    lookahead: int

    def start(self, grid: Grid, n_files: int) -> tuple[Any, ...]:
        return np.zeros((2, n_pairs(grid.n_pixels)), np.int64), _FramePairs(grid.n_pixels, self.lookahead)

    def add(self, state: tuple[Any, ...], tile: Tile) -> None:
        kernels.add_products(*tile.hits(), tile.n_own, self.lookahead, state[0])
        state[1].add(tile)

    def totals(self, state: tuple[Any, ...]) -> Totals:
        return {"close_counts": Tally.of(state[0], "shifted", "any_pair"), **state[1].totals()}


def plan_pairs(
    frames: Frames, *, calibration: xr.Dataset | None, window_s: float | None, max_lag: int
) -> Plan:
    """Time differences are taken modulo the clock period, where that is known."""
    max_lag = whole_number("max_lag", max_lag, 1, MAX_LAG)
    times = code_times(calibration, frames)
    used = ~frames.masked.values.ravel()
    notes = times.notes_on(np.flatnonzero(used))
    if times.table is not None:
        used &= ~np.isnan(times.table).all(axis=1)
    if used.sum() < 2 or len(used) > PIXELS:
        raise KelpieError(
            f"{frames.name}: this needs at least two pixels that are selected, unmasked and calibrated, and "
            f"at most {PIXELS:,}. Change the selection."
        )
    wrap = frames.is_timestamps and bool(times.clock_period_s)
    coords = frames.pixels | times.parameters
    coords |= {"max_lag": max_lag, "wrap": wrap, "window_given": window_s is not None}
    if frames.is_timestamps and not wrap:
        notes.append("The clock is unknown, so pairs that straddle its edge are lost. State clock_period_s.")
    sizes = {"shifted": 2, "arc": 2, "any_pair": len(used) * (len(used) - 1) // 2, "time_bin": TIME_BINS}
    collect = partial(_collect, frames.name, used, max_lag)
    if not frames.is_timestamps:
        sums: list[Any] = [hit_sum(frames), CountProducts(max_lag)]
        return Plan(sums, coords, collect, ["sums"], notes=notes, sizes=sizes, counted=slice(None))

    window_s = seconds("window_s", _default_window_s(times) if window_s is None else window_s, 0, 1e-6)
    circle = _Circle.of(times, len(used), window_s, wrap)
    pairs = ClosePairs(circle.phases, circle.window, circle.arc_edges, circle.bins_a_turn, max_lag)
    gates = gate_correction(frames)
    return Plan(
        [pairs, CodeSum(), *([gates.sum] if gates else [])],
        coords | {"window_s": window_s, "window_bins": circle.window_bins},
        partial(_collect_times, collect, circle, gates),
        ["sums", "times", "arcs", *(["gated"] if gates else [])],
        notes=notes,
        sizes=sizes,
        timed=slice(None),
    )


def _default_window_s(times: CodeTimes) -> float:
    period_s = times.clock_period_s or DEFAULT_WINDOW_S
    drift_s = 0 if times.calibrated else min(UNCALIBRATED_SHARE * period_s, DEFAULT_WINDOW_S)
    return half_window_ps(period_s * 1e12, drift_s * 1e12) / 1e12


@dataclass(frozen=True, eq=False)
class _Circle:
    """Whole codes or whole ps, as phases. Without wrapping, the circle is too long for any to meet."""

    phases: NDArray[np.uint32]
    window: int
    arc_edges: tuple[int, int, int]
    bins_a_turn: int
    window_bins: float

    @classmethod
    def of(cls, times: CodeTimes, n_pixels: int, window_s: float, wrap: bool) -> "_Circle":
        table = times.of(np.arange(n_pixels))
        np.rint(table, out=table)
        table -= np.nanmin(table)
        window = window_s * 1e12 / times.unit_ps
        period = (times.clock_period_s or math.inf) * 1e12 / times.unit_ps
        turn = binned = period
        if not wrap:
            turn = 2 * (np.nanmax(table) + window + 1)
            binned = min(turn / 2, _CODES_PAST_PERIOD * period + 2 * window)
        bins_a_turn = round(TIME_BINS * turn / binned)
        untimed = np.isnan(table)
        table[untimed] = 0
        table *= _TURN / 2 / turn
        phases = (table.astype(np.int64) * 2).astype(np.uint32)
        phases[untimed] = kernels.NO_PHASE
        # The slack keeps a difference of exactly the window inside it, despite the rounding of phases.
        on_circle = min(math.floor(window * _TURN / turn) + 4, _TURN // 2 - 1)
        # Rounded phases are up to a step apart from the true ones, and no arc may reach into the window.
        first = min(math.ceil(on_circle * kernels.STEPS / _TURN) + 1, kernels.STEPS // 2)
        third = round((kernels.STEPS - 2 * first + 1) / 3) if wrap else kernels.STEPS // 2 - first
        edges = first, first + third, (kernels.STEPS + 1 - first - third if wrap and third else first + third)
        window_bins = (math.floor(window + 1e-9) + 0.5) * bins_a_turn / turn
        return cls(phases, on_circle, edges, bins_a_turn, window_bins)


def _collect(
    name: str, used: NDArray[np.bool_], max_lag: int, singles: Any, pairs: xr.Dataset
) -> dict[str, Any]:
    if not pairs.frame_pairs.values[1]:
        raise KelpieError(
            f"{name}: no two frames of one file are within {max_lag} of each other, so accidentals "
            "cannot be measured. Select consecutive frames, or raise max_lag."
        )
    frames = pairs.frame_pairs.values[:, None] - pairs.unobserved.values
    frames[:, ~by_pair(np.outer(used, used))] = 0
    own = {"hits": singles["hits"], "n_frames": singles["n_frames"], "pair_frames": frames}
    return own | {str(key): pairs[key] for key in pairs if key in SUM_FIELDS}


def _collect_times(
    collect: Any,
    circle: _Circle,
    gates: GateCorrection | None,
    pairs: xr.Dataset,
    singles: xr.Dataset,
    *ungated: xr.Dataset,
) -> dict[str, Any]:
    reached = reached_codes(singles)
    shape, time_counts = singles.n_frames.shape, np.zeros((reached.shape[1], TIME_BINS), np.int64)
    untimed = kernels.bin_by_time(reached, circle.phases, circle.bins_a_turn, time_counts)
    values: dict[str, Any] = collect(
        {"hits": reached.sum(axis=0).reshape(shape), "n_frames": singles.n_frames}, pairs
    )
    if gates:  # pairs are counted, not taken as a rate, so it does not matter how often the gate was open
        values["gated_photons"] = values["hits"] / replace(gates, openings=1.0).live_share(*ungated)
    return values | {"time_counts": time_counts.reshape(*shape, TIME_BINS), "untimed": untimed}
