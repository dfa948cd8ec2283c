"""Draws the counts of pixels with afterpulses, dead time and blinking. It shares no code with kelpiex."""

import numpy as np
import xarray as xr

SHUTTER_S, FRAME_S = 8e-6, 10e-6


def counts(rng, mean, n_frames, *, factor=None, in_frame=0.0, later=()):
    """(frame, pixel). `factor(frames, pixels)` scales the mean, and is at most 1."""
    pixel = np.repeat(np.arange(len(mean)), rng.poisson(np.multiply(mean, n_frames)))
    frame = rng.integers(0, n_frames, len(pixel))
    if factor is not None:
        kept = rng.random(len(pixel)) < factor(frame, pixel)
        frame, pixel = frame[kept], pixel[kept]
    cells = []
    while len(pixel):  # one generation of afterpulses after the other
        cells.append(frame * len(mean) + pixel)
        draw = rng.random(len(pixel)) - np.broadcast_to(in_frame, len(mean))[pixel]
        frame = frame + (lag := np.searchsorted(np.cumsum([0, *later]), draw))
        kept = (lag <= len(later)) & (frame < n_frames)
        frame, pixel = frame[kept], pixel[kept]
    return np.bincount(np.concatenate(cells), minlength=n_frames * len(mean)).reshape(n_frames, -1)


def counts_with_dead_time(rng, mean, n_frames, dead_share):
    """Of a free-running counter that is blind for this share of the shutter after each count."""
    columns = []
    for each in mean:
        times = np.cumsum(dead_share + rng.exponential(1 / each, int(each * n_frames * 1.2) + 50))
        columns.append(np.bincount(times[times < n_frames].astype(int), minlength=n_frames))
    return np.transpose(columns)


def telegraph(rng, n_frames, dwell):
    """0 or 1 for each frame."""
    return (rng.integers(2) + np.cumsum(rng.random(n_frames) < 1 / dwell)) % 2


def as_run(values, *, timestamps=False, n_files=1, **settings):
    n_frames, side = len(values), round(values.shape[1] ** 0.5)
    values = values.astype(np.int16)
    if timestamps:
        values[values > 0] = np.random.default_rng(0).integers(1, 1335, np.count_nonzero(values))
    file, in_file = np.divmod(np.arange(n_frames), n_frames // n_files)
    coords = {
        "row": np.arange(side),
        "col": np.arange(side),
        "shutter_s": SHUTTER_S,
        "frame_period_s": FRAME_S,
    }
    coords |= {"file_id": ("frame", file), "frame_in_file": ("frame", in_file)}
    coords |= {"program": "S0T" if timestamps else "S0C"} | settings
    frames = ("row", "col", "frame"), values.T.reshape(side, side, -1)
    return xr.Dataset({"time_series" if timestamps else "photon_counts": frames}, coords)


def pulls(result, name, truth):
    values = ((result[name] - truth) / result[f"{name}_error"]).values.ravel()
    return values[np.isfinite(values)]


def assert_unit_pulls(values):
    """Within 3.5 times the noise of so many, and a tenth more."""
    assert abs(np.mean(values)) < 0.1 + 3.5 / len(values) ** 0.5, np.mean(values)
    assert abs(np.std(values) - 1) < 0.1 + 3.5 / (2 * len(values)) ** 0.5, np.std(values)
