"""What a release offered: its signatures, its flags, and its results on a fixed set of raw files.

`python -m tests.released NAME`, run on a release, freezes these under that name in tests/formats.
"""

import inspect
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import kelpiex as kx
from kelpiex._cli import main
from kelpiex._dataset.entrypoint import KelpieBackend
from tests import naive

FROZEN = Path(__file__).parent / "formats"


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name, "default": repr(each.default)}
        for each in inspect.signature(function).parameters.values()
    ]


def flags(command):
    return {
        spelling: {"required": each.required, "is_flag": getattr(each, "is_flag", False)}
        for each in command.params
        for spelling in (*each.opts, *each.secondary_opts)
    }


def surface():
    public = {name: getattr(kx, name) for name in kx.__all__} | {"engine": KelpieBackend.open_dataset}
    return {
        "names": sorted(kx.__all__),
        "functions": {name: parameters(each) for name, each in public.items() if inspect.isfunction(each)},
        "commands": {name: flags(command) for name, command in main.commands.items()},
    }


def results(folder):
    """One of each measurement, on a corner of the sensor. Pixel (3, 3) echoes pixel (0, 0)."""
    pixels = naive.pixels_of(naive.random_frames(1200, 0.1, seed=1))
    pixels[3, 3, ::2] = pixels[0, 0, ::2]
    for number, part in enumerate(np.split(pixels, 2, axis=-1), start=1):
        (folder / f"x_ORT{number}.bin").write_bytes(naive.bytes_of(part))
    for seed, (program, occupancy) in enumerate({"S0C": 0.1, "coincS0S1": 0.01, "ORS0S1": 0.3}.items()):
        naive.write_run(folder, f"x_{program}", n_frames=600, occupancy=occupancy, seed=seed)

    def run(program):
        settings = {"nframes": 600, "shutter_s": 1e-6, "frame_period_s": 1e-5, "clock_period_s": 1e-7}
        masked = kx.mask_pixels(kx.open_run(folder, program=program, **settings), [(1, 2)])
        return masked.isel(row=slice(4), col=slice(4))

    times, counts = run("ORT"), run("S0C")
    return {
        "hitmap": kx.hitmap(times),
        "drift": kx.hitmap(counts, by_file=True),
        "dcr": kx.dcr(counts),
        "dcr_of_times": kx.dcr(times),
        "crosstalk": kx.crosstalk(both=run("coincS0S1"), either=run("ORS0S1")),
        "code_histogram": kx.code_histogram(times),
        "coincidences": kx.coincidences(times, [(0, 0), (0, 1)], [(3, 3)], window_s=20e-9, max_lag=3),
        "find_pairs": kx.find_pairs(times),
    }


if __name__ == "__main__":
    (FROZEN / f"surface-{sys.argv[1]}.json").write_text(json.dumps(surface()) + "\n")
    with tempfile.TemporaryDirectory() as raw:
        nameless = {
            name: each.assign_coords(file_path=each.file_path.str.replace(".*", "")).assign_attrs(run=name)
            for name, each in results(Path(raw)).items()
        }
        kx.save(FROZEN / f"numbers-{sys.argv[1]}.h5", nameless, compress=True)
