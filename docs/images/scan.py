"""Makes scan.png beside this script, from simulated data."""

import tempfile
from itertools import product
from pathlib import Path

import pandas as pd

import kelpiex as kx

rows = []
for seed, (board, celsius, volts) in enumerate(product((1, 2), (0, 10, 20), range(19, 24))):
    rate = 110 * 1.3**board * 2 ** ((celsius - 20) / 9) * 1.25 ** (volts - 22)
    light = 600 if (board, celsius, volts) == (2, 10, 22) else 0  # it saturates the counters
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "n_files": 1,
            "nframes": 20 if light else 1000,
            "tail": False,
            "shutter_s": 1e-3,
            "hot_fraction": 0,
        }
        kx.simulate(
            folder, program="S0C", median_dcr=rate, light=light, sensor_seed=board, seed=seed, **settings
        )
        results = kx.analyse(kx.open_run(folder), ["dcr", "quality"]).compute()
    rows.append(
        {"board": board, "celsius": celsius, "bias_voltage_v": volts}
        | {"verdict": "fail" if (results["quality/verdict"] == "fail").any() else "pass"}
        | {name: results["dcr"][name].item() for name in ("median_dcr", "median_dcr_error")}
    )

figure = kx.plot(pd.DataFrame(rows), x="bias_voltage_v", log=True, title="Dark count rate (simulated)")
figure.set_size_inches(7.6, 4)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
