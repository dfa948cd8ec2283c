"""Makes the figure that opens each topic of the manual, from simulated data. Name some to make only those."""

import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import kelpiex as kx

A, B = [(8, 8), (8, 9), (9, 8), (9, 9)], [(21, 21), (21, 22), (22, 21), (22, 22)]
SOURCE = {"pairs_per_frame": 1, "efficiency": 0.5, "spot_a": A, "spot_b": B}


def simulated(nframes=8000, n_files=1, **scene):
    folder = tempfile.mkdtemp(dir=scratch)
    kx.simulate(folder, n_files=n_files, nframes=nframes, tail=False, **scene)
    return kx.open_run(folder, clock_period_s=100e-9)


def timing(left, right):
    lamp = simulated(50_000, **SOURCE | {"pairs_per_frame": 40, "efficiency": 0.05})
    first, second = simulated(20_000, **SOURCE), simulated(20_000, seed=1, **SOURCE)
    taps = kx.calibrate_tdc(lamp)
    full = kx.calibrate_delays(kx.coincidences(first, A, B, window_s=10e-9, calibration=taps), taps)
    for ax, calibration, title in ((left, None, "Uncalibrated"), (right, full, "Calibrated")):
        histogram = kx.coincidences(second, A, B, window_s=10e-9, calibration=calibration)
        kx.plot(histogram, view="counts", window_s=4e-9, ax=ax, title=f"{title} (simulated)")


def light(left, right):
    calibration = kx.calibrate_tdc(simulated(4000, light=0.5))
    decay = simulated(4000, light=0.05, pulse_period_s=25e-9, decay_s=2e-9)
    arrivals = kx.arrival_histogram(decay, calibration=calibration, period_s=25e-9, bin_s=100e-12)
    kx.plot(arrivals, ax=left, title="Decay after a laser pulse (simulated)")
    thermal = simulated(light=0.004, coherence_s=10e-9, shutter_s=100e-9)
    halves = ([(row, col) for row in range(32) for col in cols] for cols in (range(15), range(17, 32)))
    kx.plot(kx.g2(thermal, *halves, bin_s=1e-9, window_s=40e-9), ax=right, title="Thermal light (simulated)")


def pairs(left, right):
    found = kx.find_pairs(simulated(light=0.02, neighbour_crosstalk=0.005, **SOURCE)).compute()
    kx.plot(found, view="pairs", ax=left, title="Pairs found (simulated)")
    kx.plot(found, view="crosstalk", ax=right, title="Cross-talk (simulated)")


def events(left, right):
    hits = kx.events(simulated(40, light=0.003, hot_fraction=0, **SOURCE)).compute()
    left.scatter(hits.col, hits.row, s=14, alpha=0.4, linewidths=0)
    left.set(xlabel="column [pixel]", ylabel="row [pixel]", aspect="equal", title="40 frames (simulated)")
    right.scatter(hits.frame, hits.time_ps / 1000, s=14, linewidths=0)
    right.set(xlabel="frame", ylabel="time in the clock period [ns]", title="The same hits (simulated)")


def own_measurements(left, right):
    run = simulated(light=0.02, **SOURCE)
    fired = (run.time_series > 0).mean("frame").assign_attrs(long_name="share of frames with a hit")
    kx.plot(fired, ax=left, title="In plain xarray (simulated)")
    n = xr.DataArray(range(1025), dims="n", attrs={"long_name": "hits in a frame"})
    frames = kx.sum_tiles(
        run, lambda tile: np.bincount(np.diff(tile.starts), minlength=1025), coords={"n": n.values}
    )
    frames = frames.assign_coords(n=n).assign_attrs(long_name="frames")
    kx.plot(frames.sel(n=slice(60)), ax=right, title="With sum_tiles (simulated)")


for draw in (timing, light, pairs, events, own_measurements):
    name = draw.__name__.replace("_", "-")
    if name in sys.argv[1:] or not sys.argv[1:]:
        figure, axes = plt.subplots(1, 2, figsize=(9.6, 3.8), layout="constrained")
        figure.get_layout_engine().set(wspace=0.06, h_pad=0.08)
        with tempfile.TemporaryDirectory() as scratch:
            draw(*axes)
        figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=100)
