"""Writes a simulated run as the camera would: whole blocks, the replayed tail and `metadata.json`."""

import json
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from pydantic import ConfigDict, Field, SkipValidation, ValidationError, validate_call

from kelpiex._errors import KelpieError
from kelpiex._limits import readable_size
from kelpiex._raw.frame import FRAME_BYTES, IDLE_WORDS, SIDE, TAPS, WIRE_WORD, WORDS, encode
from kelpiex._raw.masks import pixel_list
from kelpiex._raw.metadata import READOUT_S
from kelpiex._raw.programs import field_of, require_program
from kelpiex._raw.replay import BLOCK
from kelpiex._simulator.photons import Scene
from kelpiex._simulator.sensor import HOT_FRACTION, MEDIAN_DCR, Sensor

SPOT_A = ((8, 8), (8, 9), (9, 8), (9, 9))
SPOT_B = tuple((row, col) for row in (21, 22, 23) for col in (21, 22, 23))
_PHOTONS_AT_ONCE = 1_000_000

_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Time = Annotated[float, Field(gt=0, le=1e-3)]
_Spread = Annotated[float, Field(ge=0, le=1e-6)]
_Pixels = SkipValidation[Sequence[tuple[int, int]]]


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
    median_dcr: float = MEDIAN_DCR,
    hot_fraction: float = HOT_FRACTION,
    light: float = 0.0,
    pairs_per_frame: float = 0.0,
    efficiency: float = 0.2,
    spot_a: Sequence[tuple[int, int]] = SPOT_A,
    spot_b: Sequence[tuple[int, int]] = SPOT_B,
    jitter_s: float = 40e-12,
    delay_rms_s: float = 300e-12,
    order: str = "reference",
    crosstalk: float = 0.002,
    neighbour_crosstalk: float = 0.0,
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
        bias_voltage_v: Recorded in `metadata.json`; it changes no rate.
        median_dcr: The median dark count rate of one SPAD, in 1/s.
        hot_fraction: The share of SPADs with 10 to 290 times that rate.
        light: Uncorrelated photons in each pixel and frame.
        pairs_per_frame: Photon pairs that reach the two spots in a frame.
        efficiency: The chance that a photon of a pair is detected: the heralding efficiency.
        spot_a: The (row, col) over which the first photons spread evenly.
        spot_b: Likewise for the second photons.
        jitter_s: Timing jitter of each hit, rms.
        delay_rms_s: Spread of the pixels' fixed delays.
        order: The true order of the codes in time, `"reference"` or `"linear"`.
        crosstalk: The chance that one SPAD fires its partner, in `coinc` programs.
        neighbour_crosstalk: The chance that a hit fires each of the four next macropixels.
        idle_frames: Idle frames at the start of each file.
        tail: False ends each file after its frames, instead of filling the block.
        metadata: False writes no record to `metadata.json`.
        sensor_seed: Chooses the sensor: dark rates, taps and delays.
        seed: Chooses the photons. Runs that differ in program, prefix or first index differ too.

    Returns:
        The truth: `hits` as recorded; `rate`, the uncorrelated events per second of open shutter;
        `tap_width` and `delay` in ps; `pairs_recorded`, the pairs of which both photons came first
        in their pixels; and `pairs_across_edge`, those of them that straddle a clock edge.
    """
    arguments = dict(locals())
    try:
        return _simulate(**arguments)
    except ValidationError as error:
        problems = "; ".join(
            f"{each['loc'][0]} is {each['input']!r}: {each['msg']}" for each in error.errors()
        )
        raise KelpieError(f"Cannot simulate into {folder}. {problems}.") from None
    except OSError as error:
        raise KelpieError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from error


@validate_call(config=ConfigDict(allow_inf_nan=False))
def _simulate(
    folder: Path,
    program: str,
    prefix: Annotated[str, Field(pattern=r"^[^/\\]*$")],
    n_files: Annotated[int, Field(ge=1)],
    nframes: Annotated[int, Field(ge=1)],
    first_index: _Count,
    shutter_s: _Time,
    clock_period_s: _Time,
    bias_voltage_v: float | None,
    median_dcr: Annotated[float, Field(ge=0, le=1e6)],
    hot_fraction: _Share,
    light: Annotated[float, Field(ge=0, le=1000)],
    pairs_per_frame: Annotated[float, Field(ge=0, le=1000)],
    efficiency: _Share,
    spot_a: _Pixels,
    spot_b: _Pixels,
    jitter_s: _Spread,
    delay_rms_s: _Spread,
    order: Literal["reference", "linear"],
    crosstalk: _Share,
    neighbour_crosstalk: _Share,
    idle_frames: _Count,
    tail: bool,
    metadata: bool,
    sensor_seed: _Count,
    seed: _Count,
) -> xr.Dataset:
    program = require_program("program", program)
    sensor = Sensor.draw(sensor_seed, median_dcr, hot_fraction, delay_rms_s)
    a, b = (pixel_list(name, spot).dot([SIDE, 1]) for name, spot in (("spot_a", spot_a), ("spot_b", spot_b)))
    if not len(a) or not len(b):
        raise KelpieError("spot_a and spot_b each need a pixel. For no pairs, leave pairs_per_frame at 0.")
    effects = (efficiency, jitter_s, crosstalk, neighbour_crosstalk, order)
    scene = Scene(
        sensor, program, shutter_s, clock_period_s, np.full(SIDE**2, light), pairs_per_frame, (a, b), *effects
    )

    slots = math.ceil(nframes / BLOCK) * BLOCK if tail else nframes
    folder.mkdir(parents=True, exist_ok=True)
    if (size := n_files * slots * FRAME_BYTES) > shutil.disk_usage(folder).free:
        raise KelpieError(f"{folder} has no room for {readable_size(size)}. Simulate fewer files or frames.")
    paths = [folder / f"{prefix}_{program}{index}.bin" for index in range(first_index, first_index + n_files)]
    if taken := [path for path in paths if path.exists()]:
        raise KelpieError(
            f"{taken[0]} exists, and raw files are never overwritten. Choose another folder or prefix."
        )
    if metadata:
        record = {"filename_prefix": prefix, "tag": program, "start_index": first_index, "nframes": nframes}
        record |= {"n_files_written": n_files, "nacq_requested": n_files, "bias_voltage_v": bias_voltage_v}
        _add_record(folder / "metadata.json", record, shutter_s)

    rng = np.random.default_rng([seed, first_index, *f"{prefix}_{program}".encode()])
    parts = [part for path in paths for part in _write_file(path, scene, nframes, slots, idle_frames, rng)]
    totals = {name: sum(part[name] for part in parts) for name in parts[0]}
    pixels = ("row", "col")
    return xr.Dataset(
        {
            "hits": (pixels, np.reshape(totals.pop("hits"), (SIDE, SIDE))),
            "rate": (pixels, scene.mean_counts().reshape(SIDE, SIDE) / shutter_s, {"units": "1/s"}),
            "tap_width": ((*pixels, "tap"), sensor.tap_widths_ps.reshape(SIDE, SIDE, TAPS), {"units": "ps"}),
            "delay": (pixels, sensor.delays_ps.reshape(SIDE, SIDE), {"units": "ps"}),
            **totals,
        },
        {"row": np.arange(SIDE), "col": np.arange(SIDE), "tap": np.arange(TAPS)},
    )


def _write_file(
    path: Path, scene: Scene, nframes: int, slots: int, idle_frames: int, rng: np.random.Generator
) -> list[dict[str, Any]]:
    step = int(np.clip(_PHOTONS_AT_ONCE / (1 + scene.mean_counts().sum() + scene.pairs_per_frame), 1, BLOCK))
    n_idle = min(idle_frames, nframes - 1)
    truths = []
    with open(path, "x+b") as stream:
        stream.write(np.full((n_idle, WORDS), IDLE_WORDS[1], WIRE_WORD).data)
        for start in range(n_idle, nframes, step):
            values, truth = scene.record(min(step, nframes - start), rng)
            stream.write(encode(values).data)
            truths.append(truth)
        surplus = (slots - nframes) * FRAME_BYTES
        stream.seek(max(0, nframes - BLOCK) * FRAME_BYTES)
        filling = stream.read(surplus) if nframes >= BLOCK else bytes(surplus)
        stream.seek(0, os.SEEK_END)
        stream.write(filling)
    return truths


def _add_record(path: Path, record: dict[str, Any], shutter_s: float) -> None:
    document: Any = {"schema_version": 1, "simulated": True, "runs": []}
    if path.exists():
        try:
            document = json.loads(path.read_bytes())
        except ValueError:
            document = None
        if not isinstance(document, dict) or not document.get("simulated"):
            raise KelpieError(
                f"{path} was not written by the simulator, and is left alone. Choose another folder."
            )
    short = shutter_s <= READOUT_S
    document["runs"].append(
        record
        | {
            "status": "completed",
            "run_id": f"simulated-{len(document['runs']) + 1}",
            "mode": "count" if field_of(record["tag"]) == "photon_counts" else "timestamp",
            "open_shutter_time_s": shutter_s,
            "firmware_version": "short_exposure" if short else "long_exposure",
            "frame_acq_time_s": READOUT_S if short else shutter_s + READOUT_S,
        }
    )
    path.write_text(json.dumps(document, indent=2), encoding="utf-8")
