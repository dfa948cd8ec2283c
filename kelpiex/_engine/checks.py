"""Tests what a measurement relies on, in its own read, and records the frames that were left out.

The tests of codes and counts look at a sample: the start of the first file, and less of the files numbered
1, 2, 4, 8 and so on. Of every other file, they see the first codes without their pixels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, SATURATED, TAPS
from kelpiex._camera.settings import SYNTHETIC
from kelpiex._engine.frames import Frames
from kelpiex._engine.tally import Sum, Tally, Totals
from kelpiex._physics.sensor.bursts import frame_sizes
from kelpiex._physics.sensor.faults import (
    look_like_counts,
    look_like_timestamps,
    stuck_for_a_while,
    stuck_tdc,
)
from kelpiex._physics.timing.clock import clock_contradiction
from kelpiex._physics.timing.pulses import MIN_HITS, locked_pulses, pool_with_its_like
from kelpiex._tiles.hits import Pixels
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.errors import first_few

Used = Pixels | slice | None  # flat positions; slice(None) for the whole sensor; None for none
FIRST_SAMPLE_FRAMES, LATER_SAMPLE_FRAMES = 2**14, 2**10
_SAMPLED_FILES = 21  # enough for a million files
_TELLING_HITS, _GLANCED_HITS, _GLANCED_FRAMES = 1000, 2048, 128
_REACHES = 100 * 1.5 ** np.arange(11)  # in codes; two clocks differ by more than one step
_NO_DATA = "no_data: All the frames are idle or garbage. To count them, use run.assign_coords(valid=True)."


@dataclass(frozen=True)
class LeftOut:
    """Counts the frames that were left out, idle and garbage, and those that were used."""

    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> list[int]:
        return [0, 0, 0]

    def add(self, state: list[int], tile: Tile) -> None:
        state[0] += tile.n_left_out[0]
        state[1] += tile.n_left_out[1]
        state[2] += tile.n_own if tile.kept is None else len(tile.own)

    def totals(self, state: list[int]) -> Totals:
        return {"frames": Tally.of(np.array(state), "fate")}


@dataclass
class _Sampled:
    values: Tally
    pooled: Tally
    moments: NDArray[np.int64]
    largest: int = TAPS
    glanced: NDArray[np.uint32] | None = None


@dataclass(frozen=True)
class _Sample:
    """The histograms of the sample's codes or counts, before any gate."""

    first_frame: int  # of the first file
    n_groups: int  # of files; see `_glance`
    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> _Sampled:
        n_values = (SATURATED if grid.counts else MAX_CODE) + 1
        by_pixel = {"seen": n_values, "pixel": grid.n_pixels}
        by_file = {"sampled_file": _SAMPLED_FILES + self.n_groups, "value": n_values}
        return _Sampled(Tally(by_pixel), Tally(by_file), np.zeros(3, np.int64))

    def add(self, state: _Sampled, tile: Tile) -> None:
        stop = LATER_SAMPLE_FRAMES if tile.file else FIRST_SAMPLE_FRAMES
        # Counts are only told from timestamps, which takes few frames.
        stop = stop // (8 if tile.grid.counts else 1) + (0 if tile.file else self.first_frame)
        if tile.file & (tile.file - 1):
            if self.n_groups and not tile.first:
                _glance(state, tile)
            return
        if tile.first >= stop:
            return
        n_frames, (starts, pixel, value) = min(tile.n_own, stop - tile.first), tile.hits(ungated=True)
        pixel, value = pixel[: starts[n_frames]], value[: starts[n_frames]]
        state.largest = max(state.largest, int(value.max(initial=0)))
        state.values.count(value * np.int32(tile.grid.n_pixels) + pixel)
        sampled_file = min(int(tile.file).bit_length(), _SAMPLED_FILES - 1)
        state.pooled.add(np.bincount(value), sampled_file * state.pooled.sizes["value"])
        if tile.grid.counts:
            sizes = frame_sizes(starts[: n_frames + 1], value, counts=True)
            state.moments += np.count_nonzero(tile.own < n_frames), sizes.sum(), sizes @ sizes

    def totals(self, state: _Sampled) -> Totals:
        n_values = state.pooled.sizes["value"]
        for group, codes in enumerate(() if state.glanced is None else state.glanced.reshape(-1, n_values)):
            if codes.any():
                state.pooled.add(codes.copy(), (_SAMPLED_FILES + group) * n_values)
        # Up to the largest value only. The whole range would take 67 MB to look at.
        sizes, (is_dense, values) = state.values.sizes | {"seen": state.largest + 1}, state.values.flat()
        sample = Tally.of_flat(
            sizes, is_dense, values[: sizes["seen"] * sizes["pixel"]] if is_dense else values
        )
        return {"sample": sample, "by_file": state.pooled, "moments": Tally.of(state.moments, "power")}


def _glance(state: _Sampled, tile: Tile) -> None:
    """Pools the first codes of a file. A few frames hold enough of them, unless it is dim."""
    if len(codes := tile.first_values(_GLANCED_FRAMES)) < _TELLING_HITS:
        codes = tile.first_values(tile.n_own)
    if len(codes) >= MIN_HITS:
        if state.glanced is None:
            state.glanced = np.zeros((len(_REACHES) + 1, 2, MAX_CODE + 1), np.uint32)
        pool_with_its_like(codes[:_GLANCED_HITS], _REACHES, state.glanced)


@dataclass(frozen=True)
class _Saturated:
    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> NDArray[np.int64]:
        return np.zeros(grid.n_pixels, np.int64)

    def add(self, saturated: NDArray[np.int64], tile: Tile) -> None:
        saturated += tile.pixel_sums()[0].saturated

    def totals(self, saturated: NDArray[np.int64]) -> Totals:
        return {"saturated": Tally.of(saturated, "pixel")}


@dataclass(frozen=True, eq=False)
class Checks:
    """The tests of one measurement. `found` takes the totals of `sums`."""

    sums: Sequence[Sum]
    name: str
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    settings: dict[str, Any]
    synthetic: bool
    timed: Used
    counted: Used

    @classmethod
    def of(cls, frames: Frames, settings: dict[str, Any], timed: Used, counted: Used) -> "Checks":
        """Chooses the tests for a measurement.

        `settings` are the run's, with those that a calibration supplies.
        """
        record = frames.provenance
        if record.gates and not frames.is_compiled:
            timed = None  # the codes outside the gate are lost, and the rest would pass for a stuck TDC
        elif record.gates and timed is None:
            timed = slice(None)
        timed, counted = (timed, None) if frames.is_timestamps else (None, counted)
        sums: list[Sum] = [LeftOut()]
        if timed is not None or not frames.is_timestamps:
            n_groups = 2 * (len(_REACHES) + 1) * frames.is_timestamps
            sums.append(_Sample(int(frames.files.first[0]), n_groups))
        if counted is not None:
            sums.append(_Saturated())
        of_runs = (note.text for run in frames.files.runs for note in run.notes)
        synthetic = any(SYNTHETIC in text for text in [*(note.text for note in record.notes), *of_runs])
        settings = {name: settings[name] for name in ("program", "shutter_s", "clock_period_s")}
        return cls(sums, frames.name, frames.rows, frames.cols, settings, synthetic, timed, counted)

    def found(self, left_out: xr.Dataset, *others: xr.Dataset) -> dict[str, Any]:
        """Returns the values of the fields `CHECKED`."""
        n_idle, n_garbage, n_used = left_out["frames"].values.tolist()
        lines = [f"{topic}: {self.name}: {text}" for topic, text in self._faults(*others)]
        return {
            "idle_frames_left_out": n_idle,
            "garbage_frames": n_garbage,
            "nan_reason": "\n".join(lines + [_NO_DATA] * (not n_used)),
        }

    def _faults(self, sample: Any = None, counters: Any = None) -> Iterator[tuple[str, str]]:
        if self.synthetic:
            yield "readout", f"{SYNTHETIC}, so it holds no photons. Record it again with that bit off."
        elif sample is not None:
            last = np.flatnonzero(sample["by_file"].values.any(axis=0)).max(initial=TAPS)
            histograms = sample["sample"].values[: last + 1].T
            if self.timed is None:
                yield from self._faults_of_counts(histograms, *sample["moments"].values.tolist())
            else:
                yield from self._faults_of_codes(histograms, sample["by_file"].values[:, : last + 1])
        if counters is not None and (names := self._named(counters["saturated"].values > 0, self.counted)):
            yield (
                "saturation",
                f"the counter reached {SATURATED} in {names}. Shorten the shutter, or mask them.",
            )

    def _faults_of_counts(
        self, histograms: Any, n: int, total: int, square: int
    ) -> Iterator[tuple[str, str]]:
        count = np.arange(histograms.shape[1])
        if n and look_like_timestamps(
            histograms @ count, histograms @ count**2, n, square / n - (total / n) ** 2
        ):
            yield "program", wrong_program("timestamps", self.settings["program"])

    def _faults_of_codes(
        self, codes: NDArray[np.int64], by_file: NDArray[np.int64]
    ) -> Iterator[tuple[str, str]]:
        if look_like_counts(codes):
            yield "program", wrong_program("counts", self.settings["program"])
            return
        stuck, clock_period_s = stuck_tdc(codes), self.settings["clock_period_s"]
        # In a measurement of the whole sensor, a few stuck pixels spoil only their own values.
        chosen = self.timed if isinstance(self.timed, np.ndarray) else np.empty(0, np.int64)
        cause = "the TDC never stopped: a handful of codes hold nearly all hits"
        if stuck.everywhere:
            yield "tdc_stuck", f"{cause}, so the times mean nothing. Check the reference clock."
        elif names := self._named(stuck.pixels, chosen):
            yield "tdc_stuck", f"{cause} in {names}. Leave those pixels out, or mask them."
        elif not stuck.pixels.any() and stuck_for_a_while(by_file):
            yield "tdc_stuck", f"{cause} of some files. Find them with kx.code_histogram, and leave them out."
        elif clock_period_s:
            histograms = [stuck.others]
            # The clock may have changed between files. Under pulses, one file has too few hits to tell.
            if not stuck.pixels.any():
                histograms += [
                    each for each in by_file if each.sum() >= _TELLING_HITS and not locked_pulses(each)
                ]
            causes = (
                clock_contradiction(each, clock_period_s, self.settings["shutter_s"]) for each in histograms
            )
            if why := next(filter(None, causes), None):
                yield "clock", f"the stated clock is contradicted: {why}. Correct clock_period_s."

    def _named(self, flagged: NDArray[np.bool_], used: Used) -> str:
        positions = np.unique(np.arange(len(flagged))[used])
        rows, cols = np.divmod(positions[flagged[positions]], len(self.cols))
        return first_few(list(zip(self.rows[rows].tolist(), self.cols[cols].tolist(), strict=True)))


def wrong_program(looks_like: str, program: str | None) -> str:
    return (
        f"the data looks like {looks_like}, which {program or 'its program'} does not record. "
        "Check, and open it with read_as=."
    )
