"""Writes simulated frames as the camera would: whole blocks, the replayed tail and `metadata.json`."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import FRAME_BYTES, IDLE_WORDS, WIRE_WORD, WORDS, encode
from kelpiex._camera.metadata import READOUT_S
from kelpiex._camera.programs import field_of
from kelpiex._camera.replay import BLOCK
from kelpiex._simulator.photons import Scene
from kelpiex._util.errors import KelpieError

_PHOTONS_AT_ONCE = 1_000_000


def write_file(
    path: Path, scene: Scene, live: range, slots: int, bursts: NDArray[np.int64], rng: np.random.Generator
) -> list[dict[str, Any]]:
    """Frames before the `live` ones are idle. Returns the truth of each stretch of frames."""
    per_frame = 1 + scene.mean_counts().sum() + scene.pairs_per_frame + scene.single_photons_per_frame
    step = int(np.clip(_PHOTONS_AT_ONCE / per_frame, 1, BLOCK))
    step += -step % scene.source.flicker_frames
    nframes, truths = live.stop, []
    with open(path, "x+b") as stream:
        stream.write(np.full((live.start, WORDS), IDLE_WORDS[1], WIRE_WORD).data)
        for start in live[::step]:
            here = bursts[(bursts >= start) & (bursts < start + step)] - start
            values, truth = scene.record(min(step, nframes - start), rng, here.tolist())
            stream.write(encode(values).data)
            truths.append(truth)
        surplus = (slots - nframes) * FRAME_BYTES
        stream.seek(max(0, nframes - BLOCK) * FRAME_BYTES)
        filling = stream.read(surplus) if nframes >= BLOCK else bytes(surplus)
        stream.seek(0, os.SEEK_END)
        stream.write(filling)
    return truths


def add_record(path: Path, record: dict[str, Any], shutter_s: float) -> None:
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
