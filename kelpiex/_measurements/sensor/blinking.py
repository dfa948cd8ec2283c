"""Finds the pixels that jump between two rates."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy import uint64

from kelpiex._camera.metadata import frame_overhead_s, readout_share
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Computation, Display, Headline, Kind, View
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._physics.imaging.pixel_pairs import Geometry
from kelpiex._physics.sensor.rates import dead_time_share
from kelpiex._physics.sensor.telegraph import FEWEST_PIXELS, Series, Telegraph, blinking_pixels
from kelpiex._schema.shared import (
    HITS,
    MAP,
    PIXELS,
    PROVENANCE,
    statistical_error_of,
    statistical_errors,
    with_error,
)
from kelpiex._schema.spec import Field, coordinate
from kelpiex._style import style
from kelpiex._style.maps import draw_map, observed
from kelpiex._tiles.tile import Grid, Tile

N_BLOCKS = 1024
SHORTEST_BLOCK = 16  # frames
N_TRACES = 4
_FINER = 32  # each series has blocks this many times shorter than the one before
_MOST_FIRST_PHOTONS = 3  # a frame; beyond, nearly every frame has a hit
_FIGURES = [f"{name}{end}" for name in ("low", "high", "dwell") for end in ("", "_error")]


def blinking(ds: xr.Dataset) -> xr.Dataset:
    """Find the pixels that jump between two rates, within a file or between files.

    Each pixel's counts in blocks of frames are divided by the drift of the whole sensor, and fitted with a
    random telegraph signal. A change that neighbours share is the light's, one that most hot pixels share is
    the temperature's, and a smooth one is drift.
    Fewer than one steady run in a hundred has a false finding. A stay must last some 30 frames and hold about
    ten counts to be seen. In a long run, quick blinking is looked for in its start.

    Args:
        ds: A dark or steadily lit run, with all its pixels.

    Returns:
        A lazy result with the map `blinks`, which `mask_pixels` takes, and `blinking_fraction`. For the
        pixels that blink it has the rates `low` and `high`, per second of open shutter, and `dwell`, their
        mean stay at one rate. That is in the time of the recorded frames, without the pauses between files.
        Each has its `_error`. A pixel that jumped too seldom has only `dwell_lower`.

    Examples:
        >>> options = {"program": "S0C", "shutter_s": 100e-6, "median_dcr": 2000, "tail": False}
        >>> truth = kx.simulate("blinks", nframes=2000, blinking_fraction=0.005, **options)
        >>> result = kx.blinking(kx.open_run("blinks")).compute()
        >>> bool(truth.blinks.any() and (result.blinks == truth.blinks).all())
        True
    """
    return measure(BLINKING, ds)


def _plan(frames: Frames) -> Plan:
    files, settings = frames.files, frames.settings
    file_frames = int(files.last.max()) + 1
    first, stop = int(files.first[0]), (len(files.ids) - 1) * file_frames + int(files.last[-1]) + 1
    # A power of two, so that a growing run seldom needs another sum.
    blocks = [max(1 << ((stop - first - 1) // N_BLOCKS).bit_length(), SHORTEST_BLOCK)]
    while blocks[-1] > 2 * SHORTEST_BLOCK:
        blocks.append(max(blocks[-1] // _FINER, SHORTEST_BLOCK))
    period_s, source = settings["frame_period_s"], frames.attrs.get("frame_period_s_source")
    collect = partial(
        _collect,
        blocks,
        shutter_s=settings["shutter_s"] or np.nan,
        frame_s=(period_s or np.nan) + frame_overhead_s(period_s, settings["shutter_s"], source),
        readout=readout_share(settings["shutter_s"], period_s),
        labels=(frames.rows, frames.cols),
        is_gated=bool(frames.provenance.gates),
    )
    return Plan(
        [hit_sum(frames), *(BlockSum(each, file_frames, first) for each in blocks)],
        frames.pixels | {"trace": np.arange(N_TRACES), "block": np.arange(N_BLOCKS)},
        collect,
        optional=["statistical"],
    )


@dataclass
class _Blocks:
    hits: Tally
    n_frames: Tally
    lost: Tally


@dataclass(frozen=True)
class BlockSum:
    """Each pixel's hits in the first `N_BLOCKS` blocks of the run, as if its files followed without a gap."""

    block_frames: int
    file_frames: int
    first_frame: int  # of the first file
    lookahead = 0
    in_file_order = True

    def start(self, grid: Grid, n_files: int) -> _Blocks:
        sizes = {"block": N_BLOCKS, "pixel": grid.n_pixels}
        return _Blocks(Tally(sizes), Tally({"block": N_BLOCKS}), Tally(sizes))

    def add(self, state: _Blocks, tile: Tile) -> None:
        position = tile.file * self.file_frames + tile.first - self.first_frame
        if position >= N_BLOCKS * self.block_frames:
            return
        frames = tile.own[tile.own < N_BLOCKS * self.block_frames - position]
        if not len(frames):
            return
        blocks, n_pixels = (position + frames) // self.block_frames, tile.grid.n_pixels
        first, blocks = int(blocks[0]), blocks - blocks[0]
        hits = np.zeros((blocks[-1] + 1, n_pixels), np.int64)
        _add_by_block(*tile.hits(), frames, blocks, tile.grid.counts, hits)
        state.hits.add(hits, first * n_pixels)
        state.n_frames.add(np.bincount(blocks), first)
        if tile.unobserved is not None:
            lost = np.zeros_like(hits)
            np.add.at(lost, blocks, tile.unobserved[frames])
            state.lost.add(lost, first * n_pixels)

    def totals(self, state: _Blocks) -> Totals:
        return dict(vars(state))


@kernel
def _add_by_block(
    starts: Array, pixel: Array, value: Array, frames: Array, blocks: Array, counts: bool, hits: Array
) -> None:
    for each in range(len(frames)):
        its = hits[blocks[each]]
        for hit in range(uint64(starts[frames[each]]), uint64(starts[frames[each] + 1])):
            its[uint64(pixel[hit])] += value[hit] if counts else 1


def _series(sums: xr.Dataset, block_frames: int, used: Array, first_photon: bool) -> Series:
    n_blocks = np.flatnonzero(sums.n_frames.values).max(initial=0) + 1
    frames = (sums.n_frames.values[:n_blocks, None] - sums.lost.values[:n_blocks]) * used.astype(float)
    photons = sums.hits.values[:n_blocks] * used.astype(float)
    if first_photon:  # the half frame keeps a full block finite, and takes out the logarithm's bias
        photons = -frames * np.log1p(-photons / (frames + 0.5))
    return Series(photons, frames, block_frames)


def _collect(
    blocks: list[int],
    totals: xr.Dataset,
    *sums: xr.Dataset,
    shutter_s: float,
    frame_s: float,
    readout: float,
    labels: tuple[Array, Array],
    is_gated: bool,
) -> dict[str, Any]:
    shape, first_photon = totals.hits.shape, "saturated_frames" not in totals
    used = totals.n_frames.values.ravel() > 0
    series = [_series(each, n, used, first_photon) for each, n in zip(sums, blocks, strict=True)]
    found = blinking_pixels(series, Geometry(*labels).neighbours(1), first_photon=first_photon)

    maps = {name: np.full(used.size, np.nan) for name in [*_FIGURES, "dwell_lower"]}
    for name in _FIGURES:
        scale = frame_s * 1e12 if name.startswith("dwell") else np.nan if is_gated else 1 / shutter_s
        maps[name][list(found)] = [getattr(fit, name) * scale for fit in found.values()]
    seldom = ~(maps["dwell_error"] < maps["dwell"] / 2)
    # With under four jumps in the run, the stays are no shorter than a tenth of it.
    run_ps = totals.n_frames.values.ravel() * frame_s * 1e12
    maps["dwell_lower"] = np.where(seldom, np.minimum(maps["dwell"] / 3, run_ps / 10), np.nan)
    if first_photon:
        too_bright = maps["high"] * shutter_s > _MOST_FIRST_PHOTONS
    else:
        too_bright = (totals.saturated_frames.values.ravel() > 0) & (maps["high"] > 0)
    for name in _FIGURES[2:]:
        maps[name][seldom if name.startswith("dwell") else too_bright] = np.nan
    for name in ("low", "high"):
        maps[statistical_error_of(name)] = noise = maps[f"{name}_error"]
        shared = readout + (0 if first_photon else dead_time_share(maps[name]))
        maps[f"{name}_error"] = np.hypot(noise, shared * maps[name])

    blinks, n_used = np.isin(np.arange(used.size), list(found)), max(int(used.sum()), 1)
    is_tested = np.count_nonzero(totals.hits.values) >= FEWEST_PIXELS
    share = blinks.sum() / n_used if is_tested else np.nan
    reasons = {
        f"few_pixels: Under {FEWEST_PIXELS} pixels have hits, so blinking_fraction is unknown. "
        "Analyse the whole sensor.": not is_tested,
        "few_jumps: Some pixels jumped too seldom for more than a bound on dwell. Record a longer run.": (
            (maps["dwell_lower"] > 0).any()
        ),
        "pile_up: Some pixels are too bright for their high rate to be known. Shorten the shutter.": (
            too_bright.any()
        ),
        "shutter: low and high need shutter_s. Open the run with it.": found and np.isnan(shutter_s),
        "frame_period: dwell needs frame_period_s. Open the run with it.": found and np.isnan(frame_s),
        "gate: A gate hides photons, so low and high are unknown. Analyse the whole run.": found and is_gated,
    }
    return {
        **{name: values.reshape(shape) for name, values in (maps | {"blinks": blinks}).items()},
        **_traces(found, *labels),
        "hits": totals.hits,
        "n_frames": totals.n_frames,
        "blinking_fraction": share,
        "blinking_fraction_error": np.sqrt(np.maximum(share * (1 - share), 1 / n_used) / n_used),
        "nan_reason": "\n".join(reason for reason, holds in reasons.items() if holds),
    }


def _traces(found: dict[int, Telegraph], rows: Array, cols: Array) -> dict[str, Array]:
    """Of the clearest pixels."""
    rates = np.full((N_TRACES, N_BLOCKS), np.nan)
    places, block_frames = np.full((2, N_TRACES), -1), np.full(N_TRACES, -1)
    for number, pixel in enumerate(sorted(found, key=lambda each: -found[each].gain)[:N_TRACES]):
        fit = found[pixel]
        rates[number, : len(fit.trace)], block_frames[number] = fit.trace, fit.block_frames
        places[:, number] = rows[pixel // len(cols)], cols[pixel % len(cols)]
    return {"trace_rate": rates, "trace_row": places[0], "trace_col": places[1], "block_frames": block_frames}


def _caption(result: xr.Dataset) -> style.Caption:
    n_blinking = int(style.flags(result, "blinks").sum())
    return style.Caption("Blinking", f"{n_blinking} {'pixel blinks' if n_blinking == 1 else 'pixels blink'}")


def _draw_traces(ax: Any, result: xr.Dataset) -> style.Caption:
    for number in np.flatnonzero(result["block_frames"].values > 0):
        one = result.isel(trace=number)
        rates = one["trace_rate"].values
        frames = (np.arange(len(rates)) + 0.5) * int(one["block_frames"])
        label = f"({int(one['trace_row'])}, {int(one['trace_col'])})"
        ax.plot(frames, rates, color=style.COLOURS[number], linewidth=0.8, label=label)
    if ax.lines:
        ax.set_ylim(bottom=0)
        style.headroom(ax, 0.15)
        ax.legend(frameon=False, fontsize="small", loc="upper right", ncols=N_TRACES)
    else:
        style.say(ax, "no pixel blinks")
    style.finish_chart(ax, "frame of the run", "photons per frame, without drift", legend=False)
    return _caption(result)


def _draw_map(ax: Any, result: xr.Dataset, *, log: bool | None = None) -> style.Caption:
    draw_map(ax, observed(result, "high"), log=log)
    return _caption(result)


def blinking_table(result: xr.Dataset) -> pd.DataFrame:
    pixels = result[["blinks", *_FIGURES]].reset_coords(drop=True).to_dataframe(list(MAP))
    pixels = pixels[pixels["blinks"]].sort_values("high", ascending=False).head(20).reset_index()
    table = {"Row": pixels["row"], "Column": pixels["col"]}
    for name, heading, scale in (
        ("low", "Low [1/s]", 1),
        ("high", "High [1/s]", 1),
        ("dwell", "Dwell [ms]", 1e-9),
    ):
        pairs = zip(pixels[name] * scale, pixels[f"{name}_error"] * scale, strict=True)
        table[heading] = ["" if np.isnan(value) else style.with_error(value, error) for value, error in pairs]
    return pd.DataFrame(table)


_TRACE = ("trace",)
_RATES = {
    **with_error("low", "low rate of a blinking pixel", "1/s", dims=MAP),
    **with_error("high", "high rate of a blinking pixel", "1/s", dims=MAP),
}
BLINKING = register(
    Kind(
        name="blinking",
        rank=24,
        fields={
            "blinks": Field("bool", MAP, "blinking pixel"),
            **_RATES,
            **statistical_errors(_RATES, "low", "high"),
            **with_error("dwell", "mean stay at one rate, in camera time", "ps", dims=MAP),
            "dwell_lower": Field("float64", MAP, "lower bound on a dwell that is NaN", "ps"),
            **with_error("blinking_fraction", "share of blinking pixels"),
            "trace_rate": Field("float64", ("trace", "block"), "photons per frame, without drift"),
            "trace_row": Field("int64", _TRACE, "row of the trace's pixel", "pixel"),
            "trace_col": Field("int64", _TRACE, "column of the trace's pixel", "pixel"),
            "block_frames": Field("int64", _TRACE, "frames in a block of the trace"),
            **{name: HITS[name] for name in ("hits", "n_frames")},
            "trace": coordinate("int64", _TRACE, "trace of one of the clearest pixels"),
            "block": coordinate("int64", ("block",), "block of frames"),
        }
        | PIXELS
        | PROVENANCE,
        computation=Computation(version=2, plan=_plan),
        display=Display(
            views={"traces": View(_draw_traces, "Blinking"), "map": View(_draw_map)},
            title="Blinking",
            headlines={
                "blinking_fraction": Headline(
                    "blinking_fraction",
                    "Blinking pixels",
                    percent=True,
                    scanned=True,
                    meaning="A longer run finds slower and fainter blinking.",
                )
            },
            listings={"Blinking pixels": blinking_table},
        ),
    )
)
