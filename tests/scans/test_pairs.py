"""A dip in the rate of pairs, whose bottom has no peak, from the files to the recipe's fit."""

import numpy as np
import pytest

import kelpiex as kx

pytestmark = pytest.mark.slow

DELAYS = (-6, -2, -1, 0, 1, 2, 6)
RUN = {"n_files": 1, "nframes": 3000, "tail": False, "shutter_s": 1e-6, "clock_period_s": 50e-9}
SOURCE = {"efficiency": 0.5, "spot_a": [(8, 8)], "spot_b": [(20, 20), (20, 21)]}
TOP = 0.4 * 0.5**2 / 1e-6


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder, light = tmp_path_factory.mktemp("dip"), np.zeros((32, 32))
    for prefix, delay in [*(("HOM", each) for each in DELAYS), ("AGAIN", 1)]:
        lost = 0.4 * np.exp(-(delay**2) / 2 / 1.2**2)
        light[8, 8], light[20, 20:22] = lost / 2, lost / 4  # the singles stay level
        scene = {"pairs_per_frame": 0.4 - lost, "light": light}
        kx.simulate(folder / "raw", prefix=f"{prefix}_{delay}ps", **RUN, **SOURCE, **scene)
    recipe = {
        "defaults": {"clock": "20MHz", "scan_from_name": "{delay_ps}ps", "groups_from": "HOM_6ps_ORT"},
        "fits": [{"result": "pair_statistics", "variable": "pair_rate", "model": "dip", "along": "delay_ps"}],
    }
    kx.reprocess(folder / "raw", out=folder / "out", recipe=recipe)
    return folder / "out"


def test_the_bottom_has_its_count_and_the_fit_its_truth(out):
    scan = kx.load_scan(out, "pair_statistics", by="delay_ps")
    bottom = scan.sel(delay_ps=0)
    assert abs(bottom.pair_rate) < 3 * bottom.pair_rate_error < 0.15 * TOP
    fit = kx.load(out / "fits" / "pair_rate_against_delay_ps.h5")["fit"]
    assert "likelihood" in fit.attrs["method"]
    for name, truth in {"visibility": 1, "centre": 0, "width": 1.2, "top": TOP}.items():
        assert abs(fit[name] - truth) < 3 * fit[f"{name}_error"], name
    np.testing.assert_allclose(fit.data_error, scan.pair_rate_error, 0.15)


def test_the_counts_of_the_peak_fit_give_the_same_dip(out):
    scan = kx.load_scan(out, "fit_peak", by="delay_ps")
    fit = kx.fit_scan(scan, "n_coincidences_corrected", "dip", along="delay_ps")
    assert "likelihood" in fit.attrs["method"]
    assert abs(fit.visibility - 1) < 3 * fit.visibility_error < 0.2
    assert abs(fit.top - TOP * 3000e-6) < 3 * fit.top_error
    np.testing.assert_allclose(fit.data_error, scan.n_coincidences_corrected_error, 0.15)


@pytest.mark.filterwarnings("ignore::kelpiex.KelpieWarning")
def test_every_stored_result_is_a_scan_that_is_saved_and_drawn(out, tmp_path):
    for name, result in kx.load(out / "HOM_6ps_ORT.h5").children.items():
        scan = kx.load_scan(out, name, by="delay_ps", match=["*_1ps*", "*_6ps*"])
        for key, values in scan.data_vars.items():
            np.testing.assert_array_equal(values.sel(delay_ps=6), result[key], f"{name} {key}")
        kx.save(tmp_path / f"{name}.h5", scan)
        assert kx.plot(scan).axes[0].has_data(), name
