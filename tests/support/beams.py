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
    pair_pixels: np.ndarray  # (photon, pair), of the pairs of which both photons were detected
    pair_phases_s: np.ndarray

    def pairs(self, masked=None, gate_s=(0, np.inf)):
        """Those that pixels would see which are always ready, and can tell two photons from one."""
        works = np.ones(self.hot.size, bool) if masked is None else ~masked.ravel()
        in_gate = (self.pair_phases_s >= gate_s[0]) & (self.pair_phases_s < gate_s[1])
        return int((works[self.pair_pixels] & in_gate).all(axis=0).sum())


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
    jitter_s=80e-12,
    tail_s=0.0,
    arm_delay_s=0.0,
    pixel_delay_s=0.0,
    speckle=None,
    seed=0,
):
    """One photon lands in a Gaussian `beam`, and its partner `width` from the same or the opposite point.

    In the field "spots", the two land independently in spots of this `width`, in opposite corners.

    pairs, stray: mean pairs and unpaired photons that reach the sensor in a frame. Both follow the light.
    crosstalk: the chance that a hit fires a given one of its four neighbours.
    transmission: (row, col), of an object in front of the sensor.
    jitter_s, tail_s: each hit is late by a Gaussian of this rms, and one in five by an exponential too.
    arm_delay_s: by how much the partner is late. pixel_delay_s: the rms of the pixels' fixed delays.
    speckle: (photons a frame, frames that a pattern lasts). Its grains are 1.2 pixels rms.
    """
    rng, centre = np.random.default_rng([seed, 7]), (side - 1) / 2
    hot = np.random.default_rng(side).random((side, side)) < hot_share
    beam = beam or side / 6
    frame, time = light.emit(rng, pairs + stray + 1e-9, n_frames, shutter_s)
    paired = rng.random(len(frame)) < pairs / (pairs + stray + 1e-9)
    middle, half = rng.normal(0, beam, (len(frame), 2)), rng.normal(0, width / 2, (len(frame), 2))
    partner = middle - half if field == "near" else half - middle
    first = middle + half
    if field == "spots":
        first, partner = (sign * side / 4.4 + rng.normal(0, width, half.shape) for sign in (-1, 1))
    hits = []
    for position, exists, late in ((first, True, 0), (partner, paired, arm_delay_s)):
        row, col = np.floor(position + centre + 0.5).astype(int).T
        on_sensor = (np.minimum(row, col) >= 0) & (np.maximum(row, col) < side)
        chance = efficiency * np.broadcast_to(transmission, hot.shape)[row % side, col % side]
        seen = np.flatnonzero(exists & on_sensor & (rng.random(len(frame)) < chance))
        hits.append((frame[seen], row[seen], col[seen], time[seen] + late, seen))
    both, *places = np.intersect1d(hits[0][4], hits[1][4], return_indices=True)
    pair_pixels = np.array([(arm[1] * side + arm[2])[at] for arm, at in zip(hits, places, strict=True)])
    pair_phases = (time[both] + np.array([[0], [arm_delay_s]])) % 100e-9
    if speckle:
        hits.append(_speckle(rng, *speckle, n_frames, side, shutter_s))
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
        time = time + rng.normal(0, jitter_s, len(time))
        time += (rng.random(len(time)) < 0.2) * rng.exponential(tail_s, len(time))
        time += np.random.default_rng(side).normal(0, pixel_delay_s, hot.shape)[row, col]
        values[frame, row, col] = 1 + time % 100e-9 // CODE_S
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
    recorded = int((np.bincount(in_two_pixels) == 2).sum())
    return Beam(xr.Dataset(data, coords), recorded, hot, pair_pixels, pair_phases)


def _speckle(rng, photons, lasts, n_frames, side, shutter_s):
    """Each pattern has 12 grains."""
    grains = rng.uniform(0, side, (n_frames // lasts + 1, 12, 2))
    frame = rng.integers(0, n_frames, rng.poisson(photons * n_frames))
    place = grains[frame // lasts, rng.integers(0, 12, len(frame))] + rng.normal(0, 1.2, (len(frame), 2))
    on_sensor = ((place >= 0) & (place < side)).all(axis=1)
    frame, place = frame[on_sensor], place[on_sensor].astype(int)
    return frame, *place.T, shutter_s * rng.random(len(frame)), np.full(len(frame), -1)


def _recorded(hits, side, counts):
    columns = frame, row, col, time, _ = [np.concatenate(column) for column in zip(*hits, strict=True)]
    if counts:
        return columns
    cell = (frame * side + row) * side + col
    order = np.lexsort((time, cell))
    first = order[np.diff(cell[order], prepend=-1) > 0]
    return [column[first] for column in columns]
