"""Writes runs from plain arrays (frame, pixel) of codes or counts. It shares no code with kelpiex."""

import numpy as np

from tests import naive

CODE_S = 74.9e-12


def write(folder, program, *files, shutter_s=8e-6, idle=(), **recorded):
    """Each of `files` is (frame, 1024). In each, the `idle` frames get the camera's other idle word."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, values in enumerate(files, 1):
        values = np.asarray(values, np.int32)
        if program.endswith("T"):
            fine = -values % 8
            pixels = np.where(values > 0, 16 * ((values + fine) // 8 + (fine < 4)) + fine, 0)
        else:
            pixels = 32 * np.minimum(values, 511)
        pairs = pixels.reshape(-1, 32, 8, 2, 2)
        words = (pairs[..., 0] * 2**14 + pairs[..., 1]).swapaxes(2, 3).astype(">u4", order="C")
        words[list(idle)] = 0x00038007
        (folder / f"a_{program}{number}.bin").write_bytes(words.tobytes())
    record = naive.record("a", program, len(files), len(files[0]), shutter_s=shutter_s, **recorded)
    naive.write_metadata(folder, record)
    return folder


def photons(rng, n_frames, mean):
    """The frame and pixel of Poisson photons, with this mean a frame in all pixels or in each."""
    pixel = np.repeat(np.arange(1024), rng.poisson(mean * n_frames * np.ones(1024)))
    return rng.integers(0, n_frames, len(pixel)), pixel


def counts(rng, n_frames, mean):
    frame, pixel = photons(rng, n_frames, mean)
    return np.bincount(1024 * frame + pixel, minlength=1024 * n_frames).reshape(-1, 1024)


def first_codes(n_frames, frame, pixel, time_s, period_s=1e-7):
    """The code of each pixel's first photon of a frame."""
    codes, last_first = np.zeros((n_frames, 1024), np.int16), np.argsort(-time_s)
    codes[frame[last_first], pixel[last_first]] = time_s[last_first] % period_s // CODE_S + 1
    return codes


def codes(rng, n_frames, mean, shutter_s=8e-6):
    """Of steady light."""
    frame, pixel = photons(rng, n_frames, mean)
    return first_codes(n_frames, frame, pixel, rng.uniform(0, shutter_s, len(frame)))


def spoil(rng, values, frames, value, n_pixels=468):
    """Makes these frames garbage, in which many pixels have one value."""
    for frame in frames:
        values[frame, rng.choice(1024, n_pixels, replace=False)] = value
    return values
