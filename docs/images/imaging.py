"""Makes imaging.png from simulated data."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import kelpiex as kx

letter = np.zeros((32, 32))
letter[3:13, 13:15] = letter[11:13, 13:20] = letter[7:9, 13:18] = 1
beam = {"beam_centres": ((8, 16), (23, 15)), "beam_width": 4.5, "correlation_width": 0.6, "arm_mask": letter}
with tempfile.TemporaryDirectory() as folder:
    kx.simulate(folder, pair_field="far", pairs_per_frame=10, efficiency=0.5, hot_fraction=0, **beam)
    joint = kx.joint_distribution(kx.open_run(folder, clock_period_s=100e-9)).compute()

figure, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4.2), layout="constrained")
kx.plot(kx.project(joint, "sum"), ax=left, title="Sum projection")
kx.plot(kx.conditional_image(joint, np.indices((32, 32))[0] < 16), view="map", ax=right, title="Ghost image")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
