"""How many pixels fire in a frame, against what independent pixels would do."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from kelpiex._camera.masks import pixel_list
from kelpiex._compat.numba_internals import Array
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Computation, Display, Headline, Kind, View
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.coincidences.coincidences import Pixels
from kelpiex._measurements.common.observed import observed_frames
from kelpiex._schema.reasons import explained
from kelpiex._schema.shared import MAP, PIXELS, PROVENANCE, with_error
from kelpiex._schema.spec import Field, coordinate
from kelpiex._style import style
from kelpiex._tiles import hits
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIXED = 0.01  # of the variance


def multiplicity(ds: xr.Dataset, pixels: Pixels | None = None) -> xr.Dataset:
    """Count the frames in which n pixels fired, for each n.

    Pairs, cross-talk, flicker and thermal light widen this distribution, and single photons narrow it.
    Garbage frames are left out, as in every measurement. In a count program a pixel has fired if its count
    is above 0.

    Args:
        ds: A run.
        pixels: The (row, col) of the pixels to count. By default, all that are not masked.

    Returns:
        A lazy result with `frames` (n) and `expected` (n), the same for independent pixels that fire as
        often as these. `mean_hits` is the mean of n, and `fano` its variance over its mean, each with an
        `_error`. `fano_expected` is that of independent pixels, which is below 1.

    Examples:
        >>> _ = kx.simulate("even", nframes=500, tail=False, light=0.01)
        >>> int(kx.multiplicity(kx.open_run("even")).frames.sum())
        1000
    """
    return measure(MULTIPLICITY, ds, pixels=pixels)


def _plan(frames: Frames, *, pixels: Pixels | None = None) -> Plan:
    named = np.full(frames.masked.size, pixels is None)
    if pixels is not None:
        named[frames.positions(pixel_list("pixels", pixels))] = True
    counted = named & ~frames.masked.values.ravel()
    if not counted.any():
        raise KelpieError(f"{frames.name}: no pixel is named that is not masked. Name at least one.")
    # Masked pixels stay on the axes, so that runs with different masks pool.
    coords = {"n": np.arange(named.sum() + 1), "counted": named.reshape(frames.masked.shape)}
    total = _Multiplicity(np.flatnonzero(counted), int(named.sum()), pixels is not None)
    return Plan(
        [total], frames.pixels | coords, partial(_collect, counted.reshape(frames.masked.shape)), ["masks"]
    )


def _collect(counted: Array, sums: xr.Dataset) -> dict[Any, Any]:
    return {**sums, "n_frames": counted * int(sums.frames.sum()), "all_hits": counted * int(sums.fired.sum())}


class _Counters(NamedTuple):
    grid: Grid
    frames: Array
    fired: Array


@dataclass(frozen=True, eq=False)
class _Multiplicity:
    pixels: hits.Pixels
    most: int
    listed: bool  # else they are all that are not masked, whose list other sums share
    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> _Counters:
        return _Counters(grid, np.zeros(self.most + 1, np.int64), np.zeros(grid.n_pixels, np.int64))

    def add(self, state: _Counters, tile: Tile) -> None:
        found = tile.hits(self.pixels if self.listed else None)
        own = np.flatnonzero(observed_frames(tile, self.pixels)[: tile.n_own])
        np.add(
            state.frames, np.bincount(np.diff(found.starts)[own], minlength=len(state.frames)), state.frames
        )
        fired, _ = found.pixel_sums(own, len(self.pixels) if self.listed else len(state.fired), counts=False)
        state.fired[self.pixels if self.listed else slice(None)] += fired

    def totals(self, state: _Counters) -> Totals:
        return {"frames": Tally.of(state.frames, "n"), "fired": Tally(state.grid.sizes).add(state.fired)}


def _derive(r: xr.Dataset) -> xr.Dataset:
    frames, n, n_frames = r.frames.values, r.n.values, r.frames.values.sum()
    counted = r.counted.transpose(*MAP).values
    fired = r.fired.transpose(*MAP).values[counted]
    chances = np.ones(1)
    for each in fired / n_frames:
        chances = np.convolve(chances, [1 - each, each])

    mean, occupancy, by_masks = frames @ n / n_frames, fired / n_frames, 0.0
    if "all_hits" in r:
        occupancy = fired / np.maximum(r.n_frames.transpose(*MAP).values[counted], 1)
        # Runs with different masks differ in their mean, which is no variance of the light.
        by_masks = occupancy @ r.all_hits.transpose(*MAP).values[counted] / n_frames - mean**2
    variance = frames @ (n - mean) ** 2 / n_frames - by_masks
    fano, is_mixed = variance / mean, by_masks > _MIXED * variance
    r = r.assign(
        expected=("n", chances * (np.nan if is_mixed else n_frames)),
        mean_hits=mean,
        mean_hits_error=(variance / n_frames) ** 0.5,
        fano=fano,
        fano_error=(frames @ ((n - mean) ** 2 - by_masks - fano * n) ** 2) ** 0.5 / n_frames / mean,
        fano_expected=fired @ (1 - occupancy) / n_frames / mean,
    )
    remedy = "The runs mask different pixels, so `expected` has no one shape. Give them the same mask."
    return explained(r, "masks", remedy) if is_mixed else r


def _if_independent(result: xr.Dataset) -> str:
    return f"{style.number(result, 'fano_expected'):.3f} if independent"


def _draw(ax: "Axes", result: xr.Dataset, *, log: bool | None = None) -> style.Caption:
    frames, expected = (
        style.with_dims(style.variable(result, name), "n").sortby("n") for name in ("frames", "expected")
    )
    seen, likely = frames[(frames > 0).values], expected[(expected > 0.1).values]
    ax.plot(likely["n"], likely, color=style.ORANGE, drawstyle="steps-mid", label="independent pixels")
    ax.errorbar(
        seen["n"],
        seen,
        np.sqrt(seen),
        fmt="o",
        color=style.BLUE,
        markersize=3,
        elinewidth=0.8,
        label="measured",
    )
    if log is not False and seen.size:
        style.log_y(ax)
        ax.set_ylim(0.3, 3 * float(seen.max()))
    style.whole_ticks(ax.xaxis)
    style.finish_chart(ax, "pixels that fired in a frame", "frames")
    fano = style.with_error(style.number(result, "fano"), style.number(result, "fano_error"))
    return style.Caption("Multiplicity", f"Fano factor {fano}; {_if_independent(result)}")


MULTIPLICITY = register(
    Kind(
        name="multiplicity",
        rank=40,
        fields={
            "frames": Field("int64", ("n",), "frames", adds=True),
            "fired": Field("int64", MAP, "frames in which a counted pixel fired", adds=True),
            "n_frames": Field("int64", MAP, "frames in which it was not masked", optional="masks", adds=True),
            "all_hits": Field(
                "int64", MAP, "hits of all counted pixels in those", optional="masks", adds=True
            ),
            "expected": Field("float64", ("n",), "frames of independent pixels"),
            **with_error("mean_hits", "mean hits in a frame"),
            **with_error("fano", "variance over mean of the hits in a frame"),
            "fano_expected": Field("float64", (), "variance over mean for independent pixels"),
            "n": coordinate("int64", ("n",), "pixels that fired in a frame"),
            "counted": coordinate("bool", MAP, "pixel that is counted, unless it is masked"),
        }
        | PIXELS
        | PROVENANCE,
        relations={"the frames hold all hits": lambda r: (r.frames * r.n).sum() == r.fired.sum()},
        computation=Computation(version=2, plan=_plan, derive=_derive),
        display=Display(
            title="Photon statistics",
            views={"distribution": View(_draw, "Hits in a frame")},
            headlines={
                "fano": Headline(
                    "fano",
                    "Fano factor",
                    scanned=True,
                    meaning="The Fano factor is that of the hits, not of the photons: cross-talk raises "
                    "it, and a pixel that fires only once a frame lowers it.",
                    qualifier=_if_independent,
                )
            },
        ),
    )
)
