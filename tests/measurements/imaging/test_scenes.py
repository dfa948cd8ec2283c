"""Scenes that combine all that can mislead: each default number is right, or NaN with its cause."""

from typing import NamedTuple

import numpy as np
import pytest

import kelpiex as kx
from tests.support import beams, recordings
from tests.support.marks import slow
from tests.support.photons import Flickering, Pulsed, Steady, Thermal

SIDE, N_FRAMES = 16, 8000
# Each light, and the relative variance of a frame's brightness in a shutter of so many seconds.
LIGHTS = {
    "steady": (Steady(), lambda shutter_s: 0),
    "flickering": (Flickering(0.5), lambda shutter_s: 0.25),
    "slowly flickering": (Flickering(0.5, 10), lambda shutter_s: 0.25),
    "thermal": (Thermal(30e-9), lambda shutter_s: 30e-9 / shutter_s * (1 - 10e-9 / shutter_s)),
    "locked": (Pulsed(12.5e-9), lambda shutter_s: 0),
    "free-running": (Pulsed(12.5e-9, locked=False), lambda shutter_s: 0),
}


class Scene(NamedTuple):
    field: str
    light: str
    options: dict
    masked: np.ndarray
    gate_s: tuple | None

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng([seed, 21])

        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        field, light = ("far", "near", "spots")[seed % 3], one_of(*LIGHTS)
        delay = one_of({}, {}, {"arm_delay_s": 2e-9}, {"arm_delay_s": 30e-9}, {"pixel_delay_s": 6e-9})
        options = delay | {
            "pairs": one_of(0.5, 2) if field == "spots" else one_of(1, 3),
            "stray": one_of(0, 2) if field == "spots" else one_of(0, 4, 15),
            "width": one_of(0.7, 1.0) if field != "near" else one_of(0.8, 1.6),
            "tail_s": one_of(0, 1e-9),
            "crosstalk": one_of(0, 0.01),
            "shutter_s": one_of(200e-9, 800e-9, 8e-6),
        }
        if "pixel_delay_s" in delay and not options["crosstalk"]:
            # Under more stray light, nothing in so short a run would show the delays.
            options["stray"] = min(options["stray"], 2)
        masked = np.zeros((SIDE, SIDE), bool)
        masked[one_of(slice(0), slice(0), slice(9, 11), rng.random(masked.shape) < 0.05)] = True
        return cls(field, light, options, masked, None if delay else one_of(None, (10e-9, 60e-9)))

    def recorded(self, folder, seed, **other):
        options = {"side": SIDE, "n_frames": N_FRAMES, "seed": seed, **self.options, **other}
        beam = beams.record(self.field, LIGHTS[self.light][0], **options)
        codes = np.zeros((N_FRAMES, 32, 32), np.int16)
        codes[:, :SIDE, :SIDE] = beam.ds.time_series.transpose("frame", ...)
        recordings.write(folder, "ORT", codes.reshape(N_FRAMES, -1), shutter_s=options["shutter_s"])
        run = kx.open_run(folder, clock_period_s=100e-9).isel(row=slice(SIDE), col=slice(SIDE))
        run = kx.mask_pixels(run, np.argwhere(self.masked).tolist())
        return beam, kx.gate(run, *self.gate_s) if self.gate_s else run


def pull(result, name, truth):
    value, error = (float(result[each]) for each in (name, f"{name}_error"))
    assert np.isfinite(value) or result.nan_reason.item(), f"{name} is NaN without a cause"
    return (value - truth) / error


def pulls_of_peak(peak, n_pairs, width, label=""):
    truth = {"n_pairs": n_pairs, "width_row": width, "width_col": width}
    return {name + label: pull(peak, name, value) for name, value in truth.items()}


def pulls_of(scene, folder, seed):
    beam, run = scene.recorded(folder / "pairs", seed)
    n_pairs, found = beam.pairs(scene.masked, scene.gate_s or (0, 1)), kx.find_pairs(run)
    # The sum of two independent positions is wider than each.
    width = scene.options["width"] * (1 + (scene.field == "spots")) ** 0.5
    peak = kx.project(kx.joint_distribution(run), "minus" if scene.field == "near" else "sum")
    pulls = pulls_of_peak(peak, n_pairs, width)
    # A near field that drowns the dark counts is just what cross-talk looks like.
    if not (scene.field == "near" and scene.options["stray"] > 10):
        pulls["crosstalk"] = pull(
            found.sel(row_offset=0, col_offset=1), "crosstalk", scene.options["crosstalk"]
        )
    if scene.field == "near":
        dark = kx.joint_distribution(
            scene.recorded(folder / "dark", seed + 1000, pairs=0, stray=0, dark=0.02)[1]
        )
        peak = kx.project(kx.joint_distribution(run, crosstalk=dark), "minus")
        pulls |= pulls_of_peak(peak, n_pairs, width, " with a dark run")
    if scene.field == "spots" and not found.sizes["pair"]:
        assert "No pair" in found.notes
    elif scene.field == "spots":
        a, b = ([row * SIDE + col for row, col in group] for group in kx.pair_groups(found))
        seen = ~scene.masked.ravel()[beam.pair_pixels].any(axis=0)
        held = (np.isin(beam.pair_pixels[0], a) & np.isin(beam.pair_pixels[1], b))[seen].mean()
        assert held > 0.93
    elif scene.field == "far":
        lamp = scene.recorded(folder / "lamp", seed, pairs=0, stray=20, dark=0)[1]
        left, right = ([(row, col + first) for row in range(SIDE) for col in range(8)] for first in (0, 8))
        result = kx.g2(lamp, left, right, max_lag=0).compute().isel(lag=0)
        if not (scene.gate_s and scene.light in ("thermal", "free-running")):  # a gate changes their g2
            pulls["g2"] = pull(result, "g2_by_lag", 1 + LIGHTS[scene.light][1](scene.options["shutter_s"]))
    return pulls


@pytest.mark.parametrize("seeds", [range(3), *slow(range(3, 27))], ids=["few", "many"])
def test_every_default_number_is_right_or_nan_with_a_cause(tmp_path, seeds):
    found = []
    for seed in seeds:
        scene = Scene.drawn(seed)
        pulls = pulls_of(scene, tmp_path / str(seed), seed)
        assert not (np.abs(list(pulls.values())) > 4).any(), (seed, scene, pulls)
        # Only a near field, which cross-talk mimics, may lack an answer under ordinary light.
        if scene.field != "near" and scene.light in ("steady", "locked"):
            assert np.isfinite(list(pulls.values())).all(), (seed, scene, pulls)
        found += pulls.values()
    if len(seeds) > 10:
        assert abs(np.nanmean(found)) < 0.3
        assert 0.75 < np.nanstd(found) < 1.25
