"""Photon pairs whose peak is widened by known causes. It shares no code with kelpiex."""

from typing import NamedTuple

import numpy as np
import xarray as xr

CODE_PS = 74.9
QUANTISATION_PS = CODE_PS / 6**0.5


class Planted(NamedTuple):
    ds: xr.Dataset
    a: list
    b: list
    widening: dict  # the rms that each cause gives the differences of many such pairs
    floor: float
    laps: np.ndarray  # each pixel's code, in ps
    delays: np.ndarray


def plant(
    seed=0,
    *,
    n_pairs=3000,
    jitter=40.0,
    laps=0.0,
    reordered=False,
    delays=0.0,
    drift=0.0,
    drift_shape="ramp",
    tails=(0.0, 0.0),
    occupancy=0.02,
    side=4,
    n_frames=20_000,
    n_files=8,
    arm=0.0,
    period=100e3,
    pulses=None,
    neighbours=False,
    stated_clock=True,
):
    """Times are in ps. Row 0 is group A and row 1 group B, each of `side` pixels.

    jitter: the rms of each hit. tails: the share of hits that come late, and by how much on average.
    laps, delays, drift: the rms of the pixels' relative speeds, of their delays, and of B's delay in time.
    occupancy: of the single photons in each pixel. pulses: the spacing and the rms width of a locked laser.
    neighbours: the sensor has `side` rows too, and each pair lies in two pixels that share a side.
    """
    rng = np.random.default_rng([seed, 77])
    n_rows = side if neighbours else 2
    n_pixels = n_rows * side
    code_ps, late = CODE_PS * (1 + laps * rng.normal(size=n_pixels)), delays * rng.normal(size=n_pixels)
    place = np.arange(n_frames) / n_frames
    wander = {
        "ramp": place,
        "wave": np.sin(9 * place),
        "steps": rng.normal(size=n_files)[(place * n_files).astype(int)],
    }[drift_shape]
    wander = drift * (wander - wander.mean()) / wander.std()

    def births(n):
        if pulses:
            return 3000 + pulses[0] * rng.integers(0, period / pulses[0], n) + rng.normal(0, pulses[1], n)
        return period * rng.random(n)

    def hits(n, n_singles):
        """The first photons of n pairs, then their partners, then single ones."""
        first, second = rng.integers(0, side, n), side + rng.integers(0, side, n)
        if neighbours:
            along, across, turned = (rng.integers(0, each, n) for each in (side - 1, side, 2))
            first = np.where(turned, along * side + across, across * side + along)
            second = first + np.where(turned, side, 1)
        pixel = np.concatenate([first, second, rng.integers(0, n_pixels, n_singles)])
        frame = np.append(np.tile(rng.integers(0, n_frames, n), 2), rng.integers(0, n_frames, n_singles))
        time = np.append(np.tile(births(n), 2), births(n_singles)) + rng.normal(0, jitter, len(pixel))
        time += (rng.random(len(time)) < tails[0]) * rng.exponential(tails[1], len(time))
        phase = (time + late[pixel] + (pixel >= side) * (arm + wander[frame])) % period
        step = (phase / code_ps[pixel]).astype(int)
        return pixel, frame, phase, step, 1 + (step ^ 3 if reordered else step)

    n_singles = int(occupancy * n_frames * n_pixels)
    pixel, frame, _, _, code = hits(n_pairs, n_singles)
    codes, arrival = np.zeros((n_pixels, n_frames), np.int16), np.tile(rng.random(n_pairs), 2)
    order = np.argsort(-np.append(arrival, rng.random(n_singles)))  # the first photon is written last
    codes[pixel[order], frame[order]] = code[order]

    def rms(of_hits):
        return float(np.diff(of_hits.reshape(2, -1), axis=0).std())

    pixel, frame, phase, step, code = hits(50_000, 0)
    widening = {
        "laps": rms(phase * (CODE_PS / code_ps[pixel] - 1)),
        "code_order": rms(CODE_PS * (code - 1 - step)),
        "delays": rms(late[pixel]),
        "drift": rms((pixel >= side) * wander[frame]),
        "quantisation": QUANTISATION_PS,
    }
    file_id, frame_in_file = np.divmod(np.arange(n_frames), n_frames // n_files)
    coords = {"row": np.arange(n_rows), "col": np.arange(side), "program": "ORT", "shutter_s": 8e-6}
    coords |= {"file_id": ("frame", file_id), "frame_in_file": ("frame", frame_in_file)}
    coords |= {"clock_period_s": period / 1e12} if stated_clock else {}
    ds = xr.Dataset({"time_series": (("row", "col", "frame"), codes.reshape(n_rows, side, -1))}, coords)
    a, b = ([(row, col) for col in range(side)] for row in range(2))
    return Planted(ds, a, b, widening, jitter * 2**0.5, code_ps, late)
