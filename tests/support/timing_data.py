"""Simulated data for the timing tests that is made in memory."""

import numpy as np
import xarray as xr

import kelpiex as kx
from kelpiex._simulator.photons import Scene
from kelpiex._simulator.sensor import Sensor

PERIOD_S = 100e-9
IN_TIME = {"reference": [1, 2, 3, 4, 5, 6, 7, 8], "linear": [4, 3, 2, 1, 8, 7, 6, 5]}


def run_of(codes, **settings):
    """A Dataset of codes (row, col, frame) in one file."""
    labels = {"file_id": np.zeros(codes.shape[-1], np.int64), "frame_in_file": np.arange(codes.shape[-1])}
    coords = {"row": np.arange(codes.shape[0]), "col": np.arange(codes.shape[1])}
    coords |= {name: ("frame", values) for name, values in labels.items()}
    settings = {"program": "ORT", "clock_period_s": PERIOD_S, "shutter_s": 8e-6} | settings
    return xr.Dataset({"time_series": (("row", "col", "frame"), codes)}, coords | settings)


def pair_run(seed, n_frames, pairs_per_frame, efficiency, *, jitter_s=40e-12):
    """Photon pairs on the pixels (0, 0) and (0, 1) of a sensor without dark counts."""
    sensor = Sensor.draw(seed, 0, 0, 300e-12)
    spots = np.array([0]), np.array([1])
    scene = Scene(
        sensor,
        "ORT",
        8e-6,
        PERIOD_S,
        np.zeros(1024),
        pairs_per_frame,
        spots,
        efficiency,
        jitter_s,
        0,
        0,
        "reference",
    )
    rng = np.random.default_rng([seed, 1])
    values = np.concatenate(
        [scene.record(10_000, rng)[0][:, :1, :2].astype(int) for _ in range(n_frames // 10_000)]
    )
    coarse, fine = np.divmod(values.transpose(1, 2, 0), 16)
    return run_of(8 * coarse - fine - 8 * (fine < 4)), sensor


def true_calibration(sensor, folder):
    np.save(folder / "taps.npy", sensor.tap_widths_ps.reshape(32, 32, 8))
    return kx.load_calibration(folder / "taps.npy")


def true_times(widths, n_codes, order="reference"):
    """The middle of each code of one ring, by walking along it."""
    times, now = np.zeros(n_codes + 8), 0.0
    for lap in range(0, n_codes - 1, 8):
        for code in IN_TIME[order]:
            times[lap + code] = now + widths[code % 8] / 2
            now += widths[code % 8]
    return times[:n_codes]


def code_density(hits, *, side=6, order="reference", phases=None, period_s=PERIOD_S, seed=0):
    """A bare histogram, and its true tap widths. `phases` draws shares of the period."""
    sensor, rng = Sensor.draw(seed, 0, 0, 0), np.random.default_rng(seed)
    counts = np.zeros((side * side, int(period_s * 1.1e12 / 74.9) + 16), np.int64)
    for pixel in range(side * side):
        phase = phases(rng, hits) if phases else rng.random(hits)
        codes = sensor.codes(np.full(hits, pixel), phase * period_s * 1e12, order)
        counts[pixel] = np.bincount(codes, minlength=counts.shape[1])
    histogram = xr.Dataset({"code_counts": (("row", "col", "code"), counts.reshape(side, side, -1))})
    return histogram, sensor.tap_widths_ps[: side * side].reshape(side, side, 8)


def reloaded(result, folder):
    path = folder / f"saved{len(list(folder.glob('saved*')))}.h5"
    kx.save(path, result)
    return kx.load(path)[result.attrs["analysis"]]
