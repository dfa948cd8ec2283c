"""The hits of a LinoSPAD2, a line of 256 SPADs, as Kelpie files.

They are the test data of daplis-rtp (Sergei Kulkov, MIT licence), and are not part of the project.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests import naive

FRAME_PS, FRAMES_A_CYCLE = 500_000, 1000
NEIGHBOURS = [(divmod(i, 32), divmod(i + 1, 32)) for i in range(255) if i % 32 != 31]
# daplis's differences over these pairs: the cross-talk pairs, and their rms with our quantisation.
N_CROSSTALK, SIGMA_PS = 103.6, 132


def write_linospad2(folder, offsets=True):
    """A file for each cycle, cut into frames of 500 ns. Returns daplis's own figures."""
    default = Path(__file__).parents[3] / "shared" / "linospad2_crosstalk.npz"
    path = Path(os.environ.get("KELPIEX_LINOSPAD2", default))
    if not path.exists():
        pytest.skip("the LinoSPAD2 photons are not here")
    with np.load(path) as data:
        pixel, cycle, reference = data["pixel"].astype(int), data["cycle"], json.loads(str(data["reference"]))
        frame, time_ps = np.divmod(data["time_ps"] + offsets * data["offset_ps"][pixel], FRAME_PS)
    codes = 1 + (time_ps / 74.9).astype(int)
    fine = -codes % 8
    values = 16 * ((codes + fine) // 8 + (fine < 4)) + fine
    for number in np.unique(cycle):
        own = np.flatnonzero((cycle == number) & (frame >= 0) & (frame < FRAMES_A_CYCLE))
        own = own[np.argsort(time_ps[own])]
        cells, first = np.unique(pixel[own] * FRAMES_A_CYCLE + frame[own].astype(int), return_index=True)
        pixels = np.zeros(1024 * FRAMES_A_CYCLE, np.uint16)
        pixels[cells] = values[own[first]]
        (folder / f"lino_ORT{number + 1}.bin").write_bytes(naive.bytes_of(pixels.reshape(32, 32, -1)))
    naive.write_metadata(
        folder, naive.record("lino", "ORT", len(np.unique(cycle)), FRAMES_A_CYCLE, shutter_s=500e-9)
    )
    return reference
