"""Photons of every kind of light, recorded as the camera would. It shares no code with kelpiex.

    run = record(Pulsed(12.5e-9), pairs=0.5, efficiency=(0.2, 0.3), dark=0.01)
    kx.coincidences(run.ds, run.a, run.b), run.pair_rate

A light says when its events happen: `emit` gives their frames, and their times since the shutter opened.
"""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from tests import naive

CODE_S = 74.9e-12


def _cut_into_frames(times, n_frames, shutter_s):
    frame, time = np.divmod(times[(times >= 0) & (times < n_frames * shutter_s)], shutter_s)
    return frame.astype(np.int64), time


def _plenty(mean):
    return int(mean + 8 * np.sqrt(mean) + 20)


@dataclass(frozen=True)
class Steady:
    def emit(self, rng, mean, n_frames, shutter_s):
        n = rng.poisson(mean * n_frames)
        return rng.integers(0, n_frames, n), rng.random(n) * shutter_s


@dataclass(frozen=True)
class Flickering:
    """The brightness changes every `frames` frames, by `depth` rms. g2 is 1 + depth**2."""

    depth: float = 0.5
    frames: int = 1

    def emit(self, rng, mean, n_frames, shutter_s):
        gain = rng.gamma(self.depth**-2, self.depth**2, n_frames // self.frames + 1).repeat(self.frames)
        frame = np.arange(n_frames).repeat(rng.poisson(mean * gain[:n_frames]))
        return frame, rng.random(len(frame)) * shutter_s


@dataclass(frozen=True)
class Thermal:
    """One mode that lasts `coherence_s` of open shutter. g2 is 1 + max(0, 1 - |t| / coherence_s)."""

    coherence_s: float = 1e-6

    def emit(self, rng, mean, n_frames, shutter_s):
        per_mode = mean * self.coherence_s / shutter_s
        lit = per_mode / (1 + per_mode)
        modes = np.cumsum(rng.geometric(lit, _plenty(lit * (n_frames * shutter_s / self.coherence_s + 1))))
        modes = modes.repeat(rng.geometric(1 - lit, len(modes)))
        times = (modes - 1 - rng.random() + rng.random(len(modes))) * self.coherence_s
        return _cut_into_frames(times, n_frames, shutter_s)


@dataclass(frozen=True)
class Pulsed:
    """A locked laser's first pulse is `phase_s` into each frame. A free one has a new phase each frame."""

    period_s: float = 100e-9
    locked: bool = True
    decay_s: float = 0.0
    width_s: float = 20e-12  # rms
    phase_s: float = 5e-9

    def lit_pulses(self, rng, per_pulse, n_pulses):
        return rng.integers(0, n_pulses, rng.poisson(per_pulse * n_pulses))

    def emit(self, rng, mean, n_frames, shutter_s):
        before = 1 + int(10 * self.decay_s / self.period_s)  # pulses whose afterglow reaches the frame
        per_frame = before + 1 + int(shutter_s / self.period_s)
        lit = self.lit_pulses(rng, mean * self.period_s / shutter_s, per_frame * n_frames)
        frame, pulse = np.divmod(lit, per_frame)
        phase = self.phase_s % self.period_s if self.locked else self.period_s * rng.random(n_frames)[frame]
        time = phase + (pulse - before) * self.period_s
        time += rng.normal(0, self.width_s, len(lit)) + rng.exponential(self.decay_s, len(lit))
        inside = (time >= 0) & (time < shutter_s)
        return frame[inside], time[inside]


@dataclass(frozen=True)
class SinglePhotons(Pulsed):
    """At most one event a pulse, so the tooth at zero is missing."""

    def lit_pulses(self, rng, per_pulse, n_pulses):
        assert per_pulse <= 1
        lit = np.cumsum(rng.geometric(per_pulse, _plenty(per_pulse * n_pulses))) - 1
        return lit[lit < n_pulses]


@dataclass(frozen=True)
class Antibunched:
    """A steadily pumped emitter. g2 is 1 - exp(-|t| / recovery_s)."""

    recovery_s: float = 3e-9

    def emit(self, rng, mean, n_frames, shutter_s):
        gap = shutter_s / mean
        assert gap >= 4 * self.recovery_s
        # Two waits in a row, whose means add up to the gap and whose rates to 1 / recovery_s.
        waits = gap / 2 + np.array([-1, 1]) * np.sqrt(gap**2 / 4 - gap * self.recovery_s)
        gaps = rng.exponential(waits, (_plenty(mean * n_frames) + 10, 2)).sum(axis=1)
        return _cut_into_frames(np.cumsum(gaps) - 5 * gap, n_frames, shutter_s)


@dataclass(frozen=True, eq=False)
class Recording:
    ds: xr.Dataset
    a: list
    b: list
    pair_rate: float  # pairs a second of open shutter of which both photons would be detected
    efficiency: tuple
    pairs_recorded: int  # those of which both photons were the first of their pixel
    delay_ps: np.ndarray  # (row, col)
    tap_widths_ps: np.ndarray  # (32, 32, code mod 8)
    burst_frames: np.ndarray  # positions along `frame`

    def write(self, folder, prefix="run", **metadata):
        """Raw files with their metadata.json, in a folder of their own. The clock is not recorded."""
        folder.mkdir(parents=True, exist_ok=True)
        files = [self.ds.time_series.values[..., self.ds.file_id == n] for n in np.unique(self.ds.file_id)]
        for number, codes in enumerate(files, 1):
            fine = -codes % 8
            coarse = (codes + fine) // 8 + (fine < 4)
            pixels = np.zeros((32, 32, codes.shape[-1]), np.int16)
            pixels[: codes.shape[0], : codes.shape[1]] = np.where(codes > 0, 16 * coarse + fine, 0)
            data = naive.bytes_of(pixels)
            tail = len(data) > 2048 * naive.BLOCK
            (folder / f"{prefix}_ORT{number}.bin").write_bytes(naive.with_tail(data) if tail else data)
        shutter_s, n_frames = float(self.ds.shutter_s), files[0].shape[-1]
        naive.write_metadata(
            folder, naive.record(prefix, "ORT", len(files), n_frames, shutter_s=shutter_s, **metadata)
        )
        return folder

    def write_taps(self, path):
        """The true tap widths, without the delays, as a file for `kx.load_calibration`."""
        np.save(path, self.tap_widths_ps)
        return path


def record(
    light=Steady(),
    *,
    n_frames=20_000,
    n_files=1,
    shape=(1, 2),
    photons=0.0,
    pairs=0.0,
    a=((0, 0),),
    b=((0, 1),),
    efficiency=(0.2, 0.2),
    dark=0.0,
    crosstalk=0.0,
    bursts=0,
    jitter_s=60e-12,
    tail_s=0.0,
    delay_s=0.0,
    uneven_taps=False,
    shutter_s=800e-9,
    clock_period_s=100e-9,
    time_reversed=False,
    seed=0,
    sensor_seed=0,
):
    """`n_frames` in all, of the corner of the sensor that has this `shape`.

    photons, dark: mean detections a frame in each pixel (a number, or an array of `shape`), before the
        camera keeps the first. Photons follow the light; dark counts are steady.
    pairs: mean pairs born a frame, following the light. One photon is detected in a random pixel of `a`
        with `efficiency[0]`, the other in one of `b` with `efficiency[1]`.
    crosstalk: the chance that a hit fires a given one of its four neighbours at once.
    bursts: the number of garbage frames, in which half the pixels and all of `a` and `b` have one code.
    jitter_s, tail_s: each hit is late by a Gaussian of this rms plus an exponential of this mean.
    delay_s: the rms of the pixels' fixed delays. `uneven_taps` gives each pixel a ring like a real one.
        Both follow `sensor_seed`, so runs of different `seed` share a sensor.
    time_reversed: a code counts the time to the clock's next edge. The Dataset does not say so.
    """
    rng, sensor = np.random.default_rng([seed, 1]), np.random.default_rng([sensor_seed, 2])
    delays = delay_s * sensor.standard_normal((32, 32))[: shape[0], : shape[1]]
    taps = np.full((32, 32, 8), CODE_S)
    if uneven_taps:
        taps = sensor.normal([75.7, 82.6, 68.8, 76.4, 74.9, 74.8, 76.5, 69.5], 3.2, taps.shape) * 1e-12
    n_pixels = delays.size

    hits = _lit(rng, light, n_frames, shutter_s, shape, photons, pairs, (a, b), efficiency)
    pixel = np.arange(n_pixels).repeat(rng.poisson(np.broadcast_to(dark, shape).ravel() * n_frames))
    hits.append((rng.integers(0, n_frames, len(pixel)), pixel, rng.random(len(pixel)) * shutter_s, -1))
    frame, pixel, time, pair = first = _first_photons(hits, n_pixels, shutter_s)
    if crosstalk:
        hits = [first]
        for step in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            row, col = pixel // shape[1] + step[0], pixel % shape[1] + step[1]
            fired = (row >= 0) & (row < shape[0]) & (col >= 0) & (col < shape[1])
            fired &= rng.random(len(pixel)) < crosstalk
            hits.append((frame[fired], (row * shape[1] + col)[fired], time[fired], -1))
        frame, pixel, time, pair = _first_photons(hits, n_pixels, shutter_s)

    late = delays.ravel()[pixel] + rng.normal(0, jitter_s, len(time)) + rng.exponential(tail_s, len(time))
    codes = np.zeros((n_pixels, n_frames), np.int16)
    rings = taps[: shape[0], : shape[1]].reshape(-1, 8)
    codes[pixel, frame] = _codes((time + late) * (-1 if time_reversed else 1) % clock_period_s, pixel, rings)
    codes = codes.reshape(*shape, n_frames)
    burst_frames = np.sort(rng.choice(n_frames, bursts, replace=False))
    for burst in burst_frames:
        struck = rng.random(shape) < 0.5
        struck[tuple(np.transpose([*a, *b]))] = True
        codes[struck, burst] = rng.integers(1, clock_period_s / CODE_S)

    file_id, frame_in_file = np.divmod(np.arange(n_frames), -(-n_frames // n_files))
    coords = {"row": np.arange(shape[0]), "col": np.arange(shape[1])}
    coords |= {"file_id": ("frame", file_id), "frame_in_file": ("frame", frame_in_file)}
    coords |= {"program": "ORT", "clock_period_s": clock_period_s, "shutter_s": shutter_s}
    return Recording(
        xr.Dataset({"time_series": (("row", "col", "frame"), codes)}, coords),
        list(a),
        list(b),
        pairs * efficiency[0] * efficiency[1] / shutter_s,
        tuple(efficiency),
        int((np.bincount(pair[pair >= 0]) == 2).sum()),
        delays * 1e12,
        taps * 1e12,
        burst_frames,
    )


def _lit(rng, light, n_frames, shutter_s, shape, photons, pairs, groups, efficiency):
    """Lists of (frame, pixel, time, number of the pair or -1). One stream of events feeds them all."""
    shares = np.append(np.broadcast_to(photons, shape), pairs)
    if not shares.sum():
        return []
    frame, time = light.emit(rng, shares.sum(), n_frames, shutter_s)
    target = rng.choice(len(shares), len(frame), p=shares / shares.sum())
    is_pair = target == len(shares) - 1
    hits = [(frame[~is_pair], target[~is_pair], time[~is_pair], -1)]
    for group, chance in zip(groups, efficiency, strict=True) if pairs else ():
        seen = np.flatnonzero(is_pair & (rng.random(len(frame)) < chance))
        pixel = rng.choice([row * shape[1] + col for row, col in group], len(seen))
        hits.append((frame[seen], pixel, time[seen], seen))
    return hits


def _first_photons(hits, n_pixels, shutter_s):
    columns = zip(*(np.broadcast_arrays(*each) for each in hits), strict=True)
    frame, pixel, time, pair = (np.concatenate(column) for column in columns)
    cell = frame * n_pixels + pixel
    order = np.argsort(cell + time / (2 * shutter_s))
    first = order[np.diff(cell[order], prepend=-1) > 0]
    return frame[first], pixel[first], time[first], pair[first]


def _codes(phase, pixel, rings):
    """Code 1 starts at phase 0. A ring's widths are by code mod 8."""
    ends = np.roll(rings, -1, axis=1).cumsum(axis=1)
    laps, rest = np.divmod(phase, ends[pixel, -1])
    return 1 + 8 * laps.astype(np.int64) + sum(rest >= ends[pixel, tap] for tap in range(7))
