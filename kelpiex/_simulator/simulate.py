"""`simulate`: from its keywords to a folder of files, and the truth behind them."""

import math
import os
import shutil
from collections.abc import Sequence

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from pydantic import ValidationError

from kelpiex._camera.frame import FRAME_BYTES, SIDE, TAPS
from kelpiex._camera.replay import BLOCK
from kelpiex._simulator.files import add_record, write_file
from kelpiex._simulator.options import Options
from kelpiex._simulator.photons import Scene
from kelpiex._simulator.sensor import HOT_FRACTION, MEDIAN_DCR
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import in_seconds, readable_size

SPOT_A = ((8, 8), (8, 9), (9, 8), (9, 9))
SPOT_B = tuple((row, col) for row in (21, 22, 23) for col in (21, 22, 23))
_MAP = ("row", "col")


def simulate(
    folder: str | os.PathLike[str],
    *,
    program: str = "ORT",
    prefix: str = "SIM",
    n_files: int = 2,
    nframes: int = 10_000,
    first_index: int = 1,
    shutter_s: float = 8e-6,
    clock_period_s: float = 100e-9,
    bias_voltage_v: float | None = 22.0,
    temperature_c: float | None = None,
    breakdown_voltage_v: float | None = None,
    dead_time_s: float = 0.0,
    afterpulsing: float = 0.0,
    afterpulse_delay_s: float = 30e-9,
    blinking_fraction: float = 0.0,
    blinking_dwell_frames: float = 500,
    gain_spread: float = 0.0,
    median_dcr: float = MEDIAN_DCR,
    hot_fraction: float = HOT_FRACTION,
    light: ArrayLike = 0.0,
    pairs_per_frame: float = 0.0,
    efficiency: float = 0.2,
    polarisers_deg: tuple[float, float] | None = None,
    visibility: float = 1.0,
    spot_a: Sequence[tuple[int, int]] = SPOT_A,
    spot_b: Sequence[tuple[int, int]] = SPOT_B,
    jitter_s: float = 40e-12,
    delay_rms_s: float = 300e-12,
    order: str = "reference",
    crosstalk: float = 0.002,
    neighbour_crosstalk: float = 0.0,
    pulse_period_s: float | None = None,
    locked: bool = True,
    pulse_delay_s: float | None = None,
    pulse_width_s: float = 20e-12,
    decay_s: ArrayLike = 0.0,
    coherence_s: float = 0.0,
    flicker: float = 0.0,
    flicker_frames: int = 1,
    single_photons_per_frame: float = 0.0,
    bursts: int = 0,
    pair_field: str | None = None,
    beam_width: float = 5.0,
    correlation_width: float = 0.8,
    beam_centres: ArrayLike = ((15.5, 15.5), (15.5, 15.5)),
    arm_mask: ArrayLike = 1.0,
    idle_frames: int = 0,
    tail: bool = True,
    metadata: bool = True,
    sensor_seed: int = 0,
    seed: int = 0,
) -> xr.Dataset:
    """Write a simulated run in the camera's format, and return the truth behind it.

    Args:
        folder: Where the files go. No raw file is overwritten.
        program: The program, such as `"S0C"`, `"ORT"` or `"coincS0S1"`.
        prefix: The start of the file names.
        n_files: How many files.
        nframes: Frames in each file.
        first_index: The number of the first file.
        shutter_s: Open shutter time of a frame.
        clock_period_s: Period of the reference clock.
        bias_voltage_v: Recorded in `metadata.json`. It changes no rate without `breakdown_voltage_v`.
        temperature_c: Makes each pixel's dark rate follow Arrhenius's law, with 0.6 +- 0.05 eV.
        breakdown_voltage_v: Makes each pixel's dark rate rise in proportion to the bias above its own
            breakdown voltage, which lies within about 0.1 V of this.
        dead_time_s: The time after each count of a count program in which a pixel counts nothing.
        afterpulsing: The chance that an avalanche is followed by an afterpulse.
        afterpulse_delay_s: Its mean delay. One that is long enough can reach a later frame.
        blinking_fraction: The share of pixels whose dark rate jumps to five times its value and back.
        blinking_dwell_frames: Their mean stay at either rate.
        gain_spread: The relative rms spread of the pixels' sensitivity to `light`.
        median_dcr: The median dark count rate of one SPAD at 20 °C and 22 V, in 1/s.
        hot_fraction: The share of SPADs with 10 to 290 times that rate.
        light: Photons in each pixel and frame, as one number or a (32, 32) image.
        pairs_per_frame: Photon pairs that reach the two spots, or the beam, in a frame.
        efficiency: The chance that a photon of a pair is detected: the heralding efficiency.
        polarisers_deg: The angles a and b of a polariser in each arm. Each photon passes with the chance
            1/2, and both with (1 + V cos 2(a - b)) / 4, as for entangled pairs.
        visibility: That V. The CHSH value of the source is 2 sqrt(2) V.
        spot_a: The (row, col) over which the first photons spread evenly.
        spot_b: Likewise for the second photons.
        jitter_s: Timing jitter of each hit, rms.
        delay_rms_s: Spread of the pixels' fixed delays.
        order: The true order of the codes in time, `"reference"` or `"linear"`.
        crosstalk: The chance that one SPAD fires its partner, in `coinc` programs.
        neighbour_crosstalk: The chance that a hit fires each of the four next macropixels.
        pulse_period_s: The period of a laser that drives `light`, the pairs and the single photons.
            Their numbers a frame are then averages over time.
        locked: Whether the pulses come at the same times in every frame. False is a free-running laser.
        pulse_delay_s: The time of a locked laser's first pulse; by default a fifth of its period.
        pulse_width_s: The length of a pulse, rms.
        decay_s: The lifetime with which `light` and single photons follow a pulse: a number, or for
            `light` a (32, 32) image.
        coherence_s: Makes `light` thermal, in one mode for the whole sensor: g2 falls from 2 to 1 in a
            straight line over this time. With a laser, each pulse is one mode instead.
        flicker: The rms over the mean of the brightness of a frame. Dark counts do not flicker.
        flicker_frames: For how many frames the brightness stays the same.
        single_photons_per_frame: Detected photons of one emitter, split evenly between the two spots. It
            gives at most one a pulse; without a laser it needs `decay_s`, the width of its dip.
        bursts: Garbage frames in each file. In one, 468 pixels have the same code, or a count more.
        pair_field: `"near"` or `"far"` spreads the pairs over a Gaussian beam instead of the spots. In the
            near field the two photons land together, and in the far field opposite each other.
        beam_width: The rms radius of the beam along a row or a column, in pixels.
        correlation_width: The rms of the difference (near field) or sum (far field) of the two positions.
        beam_centres: The (row, col) of the first and of the second photons' beam.
        arm_mask: A (32, 32) image of the share of first photons that reach each pixel, for ghost imaging.
        idle_frames: Idle frames at the start of each file.
        tail: False ends each file after its frames, instead of filling the block.
        metadata: False writes no record to `metadata.json`.
        sensor_seed: Chooses the sensor: dark rates, taps and delays.
        seed: Chooses the photons. Runs that differ in program, prefix or first index differ too.

    Returns:
        The truth: `hits` as recorded; `rate`, the uncorrelated events per second of open shutter;
        `tap_width` and `delay` in ps; `pairs_recorded`, the pairs of which both photons came first
        in their pixels; and `pairs_across_edge`, those of them that straddle a clock edge.
        Where they apply, it also has `pair_rate`, before losses; `width_sum` and `width_minus`, free of
        pixelation; `pulse_time`; `decay`; `g2` of `light` at zero delay; and `burst_file`, counted from 0,
        with `burst_frame`.
        A scan's runs have the maps `activation_energy` and `breakdown_voltage`, or `chsh`. With blinking
        there is the map `blinks`, and `rate` is the low one. With a gain spread there is `gain`.

    Examples:
        >>> truth = kx.simulate("laser", nframes=100, tail=False, light=0.01, pulse_period_s=25e-9)
        >>> float(truth.pulse_time)
        5000.0
        >>> int(kx.hitmap(kx.open_run("laser")).hits.sum()) == int(truth.hits.sum())
        True
    """
    arguments = dict(locals())
    try:
        return _simulate(Options(**in_seconds(arguments)))
    except ValidationError as error:
        problems = "; ".join(
            f"{each['loc'][0]} is {each['input']!r}: {each['msg']}" for each in error.errors()
        )
        raise KelpieError(f"Cannot simulate into {folder}. {problems}.") from None
    except OSError as error:
        raise KelpieError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from error


def _simulate(run: Options) -> xr.Dataset:
    scene, folder = run.scene(), run.folder
    slots = math.ceil(run.nframes / BLOCK) * BLOCK if run.tail else run.nframes
    folder.mkdir(parents=True, exist_ok=True)
    if (size := run.n_files * slots * FRAME_BYTES) > shutil.disk_usage(folder).free:
        raise KelpieError(f"{folder} has no room for {readable_size(size)}. Simulate fewer files or frames.")
    name = f"{run.prefix}_{scene.program}"
    paths = [folder / f"{name}{run.first_index + index}.bin" for index in range(run.n_files)]
    if taken := [path for path in paths if path.exists()]:
        raise KelpieError(
            f"{taken[0]} exists, and raw files are never overwritten. Choose another folder or prefix."
        )
    if run.metadata:
        record = {"filename_prefix": run.prefix, "tag": scene.program, "start_index": run.first_index}
        record |= {"nframes": run.nframes, "n_files_written": run.n_files, "nacq_requested": run.n_files}
        add_record(folder / "metadata.json", record | {"bias_voltage_v": run.bias_voltage_v}, run.shutter_s)

    rng = np.random.default_rng([run.seed, run.first_index, *name.encode()])
    live = np.arange(run.n_idle, run.nframes)
    bursts = np.sort([rng.choice(live, run.bursts, replace=False) if run.bursts else live[:0] for _ in paths])
    parts = [
        part
        for path, frames in zip(paths, bursts, strict=True)
        for part in write_file(path, scene, range(run.n_idle, run.nframes), slots, frames, rng)
    ]
    totals = {name: sum(part[name] for part in parts) for name in parts[0]}
    sensor = scene.sensor
    truth = xr.Dataset(
        {
            "hits": (_MAP, np.reshape(totals.pop("hits"), (SIDE, SIDE))),
            "rate": (_MAP, scene.mean_counts().reshape(SIDE, SIDE) / run.shutter_s, {"units": "1/s"}),
            "tap_width": ((*_MAP, "tap"), sensor.tap_widths_ps.reshape(SIDE, SIDE, TAPS), {"units": "ps"}),
            "delay": (_MAP, sensor.delays_ps.reshape(SIDE, SIDE), {"units": "ps"}),
            **totals,
        },
        {"row": np.arange(SIDE), "col": np.arange(SIDE), "tap": np.arange(TAPS)},
    )
    if run.bursts:
        truth["burst_file"] = "burst", np.arange(run.n_files).repeat(run.bursts)
        truth["burst_frame"] = "burst", bursts.ravel()
    for name, (values, units) in run.sensor()[1].items():
        truth[name] = _MAP, values.reshape(SIDE, SIDE), {"units": units}
    if scene.blinking:
        truth["blinks"] = _MAP, np.isin(np.arange(SIDE**2), scene.blinking.pixels).reshape(SIDE, SIDE)
    if run.gain_spread:
        truth["gain"] = _MAP, run.gain().reshape(SIDE, SIDE)
    if run.polarisers_deg:
        truth["chsh"] = 2 * math.sqrt(2) * run.visibility
    return truth.assign(_truth_of_light(scene))


def _truth_of_light(scene: Scene) -> dict[str, xr.Variable]:
    source, truth = scene.source, {}
    if scene.pairs_per_frame:
        truth["pair_rate"] = xr.Variable((), scene.pairs_per_frame / scene.shutter_s, {"units": "1/s"})
    if scene.beam:
        for name, width in zip(("width_sum", "width_minus"), scene.beam.sum_and_minus_widths, strict=True):
            truth[name] = xr.Variable((), width, {"units": "pixel"})
    if source.pulse_period_s and source.locked:
        truth["pulse_time"] = xr.Variable((), source.pulse_delay_s * 1e12, {"units": "ps"})
    if scene.decay_s.any():
        truth["decay"] = xr.Variable(_MAP, scene.decay_s.reshape(SIDE, SIDE) * 1e12, {"units": "ps"})
    if scene.light.any() and (source.coherence_s or source.flicker):
        truth["g2"] = xr.Variable((), (1 + source.flicker**2) * (2 if source.coherence_s else 1))
    return truth
