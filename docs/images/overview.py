"""Makes overview.png beside this script, from simulated data."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

import kelpiex as kx

figure, (left, right) = plt.subplots(1, 2, figsize=(9.6, 4), width_ratios=(1, 1.25), layout="constrained")
figure.get_layout_engine().set(wspace=0.06, h_pad=0.08)

with tempfile.TemporaryDirectory() as folder:
    kx.simulate(folder, prefix="DCR", program="S0C", shutter_s=50e-6)
    dcr = kx.dcr(kx.open_run(folder, prefix="DCR"))
    kx.plot(dcr, ax=left, title="Dark count rate (simulated)")

    kx.simulate(folder, prefix="FLAT", n_files=8, nframes=8192, light=0.5)
    for prefix in ("DELAYS", "SPDC"):
        kx.simulate(folder, prefix=prefix, n_files=6, nframes=8192, pairs_per_frame=2, shutter_s=200e-9)
    flat, delays, pairs = (
        kx.open_run(folder, prefix=prefix, clock_period_s=100e-9) for prefix in ("FLAT", "DELAYS", "SPDC")
    )
    a, b = kx.pair_groups(kx.find_pairs(delays))
    tdc = kx.calibrate_tdc(flat)
    calibration = kx.calibrate_delays(kx.coincidences(delays, a, b, calibration=tdc, window_s=5e-9), tdc)
    peak = kx.fit_peak(kx.coincidences(pairs, a, b, calibration=calibration, window_s=5e-9))
    kx.plot(peak, ax=right, title="Coincidence peak (simulated)")

figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
