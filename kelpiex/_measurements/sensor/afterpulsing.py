"""Measures the chance that a count is followed by an afterpulse."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy import uint64

from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Computation, Display, Headline, Kind, View
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.rates.hitmap import with_saturation_explained
from kelpiex._physics.sensor.afterpulses import (
    REFERENCE_SPAN,
    Excess,
    Products,
    excess_products,
    in_later_frames,
    recorded_fano,
    within_frame,
)
from kelpiex._physics.sensor.rates import DEAD_TIME_RANGE_S
from kelpiex._schema.reasons import explained
from kelpiex._schema.shared import HITS, MAP, PIXELS, PROVENANCE, with_error
from kelpiex._schema.spec import Field, coordinate
from kelpiex._style import style
from kelpiex._style.maps import draw_map, in_percent, observed
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.limits import whole_number

MAX_LAG = 100
_SHORTEST_SHUTTER_S = 100e-9


def afterpulsing(ds: xr.Dataset, *, max_lag: int = 3) -> xr.Dataset:
    """Measure the chance that a count is followed by an afterpulse, in its own frame and in later ones.

    With a chance p, the variance of a pixel's counts over their mean is (1 + p) / (1 - p). Drift and
    blinking raise that variance too, so it is measured against frames a few lags apart, in which they cancel.
    Flicker that several pixels share is taken off. A dead time lowers p by the rate times the dead time. It
    is fitted where the pixels' rates differ enough, and otherwise the error covers one of 50 ns. So a dark
    run gives the best value.

    Args:
        ds: A run of a count program. A timestamp program sees one photon a frame, and gives only `by_lag`.
        max_lag: The last frame after a count in which afterpulses are looked for. The frames from there to
            three times as far are taken to hold none.

    Returns:
        A lazy result with `probability` for each pixel, `pooled_probability` for the sensor, and `by_lag`,
        the sensor's chance of an afterpulse `lag` frames later. Each has its `_error`.

    Examples:
        >>> options = {"program": "S0C", "shutter_s": 100e-6, "nframes": 2000, "tail": False}
        >>> truth = kx.simulate("afterpulses", afterpulsing=0.02, **options)
        >>> result = kx.afterpulsing(kx.open_run("afterpulses")).compute()
        >>> print(f"{result.pooled_probability:.0%}")
        2%
    """
    return measure(AFTERPULSING, ds, max_lag=max_lag)


def _plan(frames: Frames, *, max_lag: int = 3) -> Plan:
    max_lag = whole_number("max_lag", max_lag, 1, MAX_LAG)
    products = ProductSum(REFERENCE_SPAN * max_lag)
    return Plan(
        [hit_sum(frames), products],
        frames.pixels | {"lag": np.arange(1, max_lag + 1), "separation": np.arange(products.lookahead + 1)},
        _collect,
        optional=[] if frames.is_timestamps else ["counts"],
    )


def _collect(hits: xr.Dataset, products: xr.Dataset) -> dict[Any, Any]:
    return {**hits.drop_vars("idle_frames"), **products}


@dataclass(frozen=True)
class ProductSum:
    """The sums of `Products`, for the lags from 0 to `lookahead`."""

    lookahead: int

    def start(self, grid: Grid, n_files: int) -> tuple[Grid, Array]:
        return grid, np.zeros((3, grid.n_pixels, self.lookahead + 1), np.int64)

    def add(self, state: tuple[Grid, Array], tile: Tile) -> None:
        grid, (frame_pairs, own, with_all) = state
        _add_products(*tile.hits(), tile.n_own, grid.counts, own, with_all)
        if tile.unobserved is None:
            frame_pairs += tile.frame_pairs(self.lookahead)
            return
        seen = ~tile.unobserved & (True if tile.kept is None else tile.kept[:, None])
        for lag in range(self.lookahead + 1):
            later = seen[lag : lag + tile.n_own]
            frame_pairs[:, lag] += (seen[: len(later)] & later).sum(axis=0)

    def totals(self, state: tuple[Grid, Array]) -> Totals:
        grid, (frame_pairs, own, with_all) = state
        sums = {
            "frame_pairs": frame_pairs * grid.unmasked[:, None],
            "own_products": own,
            "products_with_others": with_all - own,
        }
        return {
            name: Tally.of(each.T.reshape(-1, *grid.shape), "separation", *MAP) for name, each in sums.items()
        }


@kernel
def _add_products(
    starts: Array, pixel: Array, value: Array, n_own: int, counts: bool, own: Array, with_all: Array
) -> None:
    """Both sums are (pixel, lag). At lag 0 neither pairs a count with itself."""
    n_frames, (n_pixels, n_lags) = len(starts) - 1, own.shape
    sizes = np.zeros(n_frames + n_lags, np.int64)
    for frame in range(n_frames):
        sizes[frame] = (
            value[starts[frame] : starts[frame + 1]].sum() if counts else starts[frame + 1] - starts[frame]
        )
    # Going backwards, each hit links to its pixel's next one.
    next_hit, next_frame = np.zeros(n_pixels, np.int32), np.full(n_pixels, 2**30, np.int32)
    links = np.empty((starts[n_frames], 2), np.int32)
    for frame in range(n_frames - 1, -1, -1):
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            its = uint64(pixel[hit])
            later, later_frame = next_hit[its], next_frame[its]
            links[hit, 0], links[hit, 1] = later, later_frame
            next_hit[its], next_frame[its] = hit, frame
            if frame >= n_own:
                continue
            n = np.int64(value[hit]) if counts else 1
            for lag in range(n_lags):
                with_all[its, lag] += n * sizes[uint64(frame + lag)]
            with_all[its, 0] -= n
            own[its, 0] += n * (n - 1)
            while later_frame - frame < n_lags:
                own[its, uint64(later_frame - frame)] += n * value[uint64(later)] if counts else 1
                later, later_frame = links[uint64(later), 0], links[uint64(later), 1]


def excess_of(sums: xr.Dataset) -> tuple[Excess, Array, Array]:
    """The excess products, hits and frames of the flat pixels. A saturated pixel has NaN hits."""

    def flat(name: str) -> Array:
        values = sums[name].variable.transpose(..., *MAP).values
        return np.asarray(values.reshape(*values.shape[:-2], -1))

    hits = np.where("saturated_frames" in sums and flat("saturated_frames") > 0, np.nan, flat("hits"))
    products = Products(hits, *map(flat, ("frame_pairs", "own_products", "products_with_others")))
    return excess_products(products), hits, flat("n_frames")


def _derive(r: xr.Dataset) -> xr.Dataset:
    (excess, hits, n_frames), shape = excess_of(r), (r.sizes["row"], r.sizes["col"])
    is_counts = "saturated_frames" in r
    dead_share = DEAD_TIME_RANGE_S / np.fmax(float(r.shutter_s), _SHORTEST_SHUTTER_S)
    each, errors, pooled = within_frame(excess, hits if is_counts else hits * np.nan, n_frames, dead_share)
    fano = recorded_fano(excess, hits, n_frames) if is_counts else None
    by_lag, by_lag_error = in_later_frames(excess, hits, n_frames, fano)
    if is_counts:
        r = with_saturation_explained(r, "their counts, and no probability")
    else:
        cause = "A timestamp program sees one photon a frame, so has no probability or pooled_probability."
        r = explained(r, "timestamps", f"{cause} Use a count program, such as S0C.")
    if not np.nansum(hits):
        r = explained(r, "few_hits", "Without a count there is no pooled_probability. Record more frames.")
    elif np.isnan(by_lag).all():
        cause = "by_lag and pooled_probability need frames that follow each other."
        r = explained(r, "few_frames", f"{cause} Select a stretch of frames, or lower max_lag.")
    return r.assign(
        probability=(MAP, each.reshape(shape)),
        probability_error=(MAP, errors.reshape(shape)),
        pooled_probability=pooled.value,
        pooled_probability_error=pooled.error,
        by_lag=("lag", by_lag),
        by_lag_error=("lag", by_lag_error),
    )


def _caption(result: xr.Dataset) -> style.Caption:
    pooled, error = (100 * style.number(result, f"pooled_probability{end}") for end in ("", "_error"))
    return style.Caption(
        "Afterpulsing", "" if np.isnan(pooled) else f"{style.with_error(pooled, error)} % within the frame"
    )


def _draw_lags(ax: Any, result: xr.Dataset) -> style.Caption:
    later, error = (100 * style.variable(result, name) for name in ("by_lag", "by_lag_error"))
    own = [100 * style.number(result, f"pooled_probability{end}") for end in ("", "_error")]
    ax.axhline(0, color=style.GREY, linewidth=0.8)
    if not np.isnan(own[0]):
        ax.errorbar([0], *np.reshape(own, (2, 1)), fmt="s", color=style.ORANGE, label="same frame")
    ax.errorbar(later["lag"], later, error, fmt="o", color=style.BLUE, label="later frames")
    style.whole_ticks(ax.xaxis)
    style.finish_chart(ax, "frames after the count", "afterpulsing probability [%]")
    return _caption(result)


def _draw_map(ax: Any, result: xr.Dataset, *, log: bool | None = None) -> style.Caption:
    values, errors = (observed(result, name) for name in ("probability", "probability_error"))
    draw_map(ax, in_percent(values), log=bool(log), clip=True)
    if int(values.count()) > 1 and (errors**2).mean() > values.var() / 2:
        style.say(ax, "This pattern is mostly counting noise")
    return _caption(result)


_BY_SEPARATION = ("separation", *MAP)
AFTERPULSING = register(
    Kind(
        name="afterpulsing",
        rank=22,
        fields={
            "probability": Field("float64", MAP, "afterpulsing probability"),
            "probability_error": Field("float64", MAP, "error of the afterpulsing probability"),
            **with_error("pooled_probability", "afterpulsing probability of the sensor"),
            "by_lag": Field("float64", ("lag",), "probability of an afterpulse in a later frame"),
            "by_lag_error": Field("float64", ("lag",), "error of by_lag"),
            "frame_pairs": Field("int64", _BY_SEPARATION, "pairs of frames observed", adds=True),
            "own_products": Field("int64", _BY_SEPARATION, "pairs of the pixel's own counts", adds=True),
            "products_with_others": Field("int64", _BY_SEPARATION, "pairs with other pixels", adds=True),
            **{name: HITS[name] for name in ("hits", "n_frames", "saturated_frames")},
            "lag": coordinate("int64", ("lag",), "frames after the count"),
            "separation": coordinate("int64", ("separation",), "frames between two counts"),
        }
        | PIXELS
        | PROVENANCE,
        computation=Computation(plan=_plan, derive=_derive),
        display=Display(
            views={
                "lags": View(_draw_lags, "Afterpulsing"),
                "map": View(_draw_map, suits=lambda result: "saturated_frames" in result),
            },
            title="Afterpulsing",
            headlines={
                "afterpulsing": Headline(
                    "pooled_probability",
                    "Afterpulsing",
                    percent=True,
                    scanned=True,
                    meaning="Afterpulsing is the chance that a count is followed by one in its own frame.",
                )
            },
        ),
    )
)
