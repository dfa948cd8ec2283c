"""Photon pairs in a crystal's near or far field, as recorded. It shares no code with kelpiex."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from tests.support.photons import CODE_S, Steady


@dataclass(frozen=True, eq=False)
class Beam:
    ds: xr.Dataset
    pairs_recorded: int  # those of which each photon was the first of its pixel; in a count run, all
    hot: np.ndarray


def record(
    field,
    light=Steady(),  # noqa: B008
    *,
    side=32,
    n_frames=20_000,
    pairs=4.0,
    efficiency=0.5,
    width=0.8,
    beam=None,
    stray=0.0,
    dark=0.002,
    hot_share=0.03,
    crosstalk=0.0,
    transmission=1.0,
    counts=False,
    shutter_s=800e-9,
    seed=0,
):
    """One photon lands in a Gaussian `beam`, and its partner `width` from the same or the opposite point.

    pairs, stray: mean pairs and unpaired photons that reach the sensor in a frame. Both follow the light.
    crosstalk: the chance that a hit fires a given one of its four neighbours.
    transmission: (row, col), of an object in front of the sensor.
    """
    rng, centre = np.random.default_rng([seed, 7]), (side - 1) / 2
    hot = np.random.default_rng(side).random((side, side)) < hot_share
    beam = beam or side / 6
    frame, time = light.emit(rng, pairs + stray + 1e-9, n_frames, shutter_s)
    paired = rng.random(len(frame)) < pairs / (pairs + stray + 1e-9)
    middle, half = rng.normal(0, beam, (len(frame), 2)), rng.normal(0, width / 2, (len(frame), 2))
    partner = middle - half if field == "near" else half - middle
    hits = []
    for position, exists in ((middle + half, True), (partner, paired)):
        row, col = np.floor(position + centre + 0.5).astype(int).T
        on_sensor = (np.minimum(row, col) >= 0) & (np.maximum(row, col) < side)
        chance = efficiency * np.broadcast_to(transmission, hot.shape)[row % side, col % side]
        seen = np.flatnonzero(exists & on_sensor & (rng.random(len(frame)) < chance))
        hits.append((frame[seen], row[seen], col[seen], time[seen], seen))
    pixel = np.arange(side**2).repeat(rng.poisson(dark * n_frames * np.where(hot, 40, 1).ravel()))
    when = rng.integers(0, n_frames, len(pixel)), shutter_s * rng.random(len(pixel))
    hits.append((when[0], *np.divmod(pixel, side), when[1], np.full(len(pixel), -1)))

    hits = [_recorded(hits, side, counts)]
    frame, row, col, time, _ = hits[0]
    for down, right in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        there = (np.minimum(row + down, col + right) >= 0) & (np.maximum(row + down, col + right) < side)
        fired = there & (rng.random(len(row)) < crosstalk)
        later = time[fired] + 1e-12
        hits.append((frame[fired], row[fired] + down, col[fired] + right, later, np.full(len(later), -1)))
    frame, row, col, time, pair = _recorded(hits, side, counts)

    values = np.zeros((n_frames, side, side), np.int16)
    if counts:
        np.add.at(values, (frame, row, col), 1)
    else:
        values[frame, row, col] = 1 + (time + rng.normal(0, 80e-12, len(time))) % 100e-9 // CODE_S
    in_two_pixels = np.unique((pair * side + row)[pair >= 0] * side + col[pair >= 0]) // side**2
    coords = {
        "row": np.arange(side),
        "col": np.arange(side),
        "shutter_s": shutter_s,
        "clock_period_s": 100e-9,
    }
    coords |= {"file_id": ("frame", np.zeros(n_frames, int)), "frame_in_file": ("frame", np.arange(n_frames))}
    data = {
        "photon_counts" if counts else "time_series": (("row", "col", "frame"), np.moveaxis(values, 0, -1))
    }
    return Beam(xr.Dataset(data, coords), int((np.bincount(in_two_pixels) == 2).sum()), hot)


def _recorded(hits, side, counts):
    columns = frame, row, col, time, _ = [np.concatenate(column) for column in zip(*hits, strict=True)]
    if counts:
        return columns
    cell = (frame * side + row) * side + col
    order = np.lexsort((time, cell))
    first = order[np.diff(cell[order], prepend=-1) > 0]
    return [column[first] for column in columns]
