"""`kelpiex demo`, and the example recipe on its campaign."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import kelpiex as kx
from kelpiex._cli import main
from kelpiex._simulator.sensor import MEDIAN_DCR
from kelpiex._tools import demo
from tests import naive
from tests.report.pages import captions_of, measured, part_of, runs_of, summary_of
from tests.support.campaigns import statuses


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The demo's folder, and what the command printed."""
    folder = tmp_path_factory.mktemp("demo") / "demo"
    yield folder, CliRunner().invoke(main, ["demo", str(folder)], catch_exceptions=False)
    shutil.rmtree(folder)


@pytest.mark.slow
def test_the_demo_shows_the_simulated_physics(made):
    folder, done = made
    assert done.exit_code == 0
    assert "simulated" in done.stdout
    assert "Warning" not in done.stderr
    assert done.stdout.rstrip().endswith(str(folder / "results" / "report.html"))
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 600e6

    runs = kx.load_catalog(folder / "results")
    assert (runs.verdict == "pass").all()
    scan = runs.dropna(subset="bias_v")
    assert scan.bias_v.tolist() == [19, 20, 21, 22, 23]
    assert scan.median_dcr.is_monotonic_increasing
    assert runs.crosstalk.dropna().tolist() == pytest.approx([0.012, 0.004, 0.010], abs=0.003)
    assert kx.load(folder / "results/pairs/SPDC_ORT.h5")["fit_peak"].significance > 10
    (explained,) = runs.dropna(subset="peak_floor").itertuples()
    assert explained.main_cause in ("laps", "jitter")  # the two are about equal
    assert abs(explained.peak_floor - np.sqrt(2) * 500) < 3 * explained.peak_floor_error < 100

    scan = runs.dropna(subset="power_mw")
    assert scan.power_mw.tolist() == [1, 2, 4]
    truths = {"pair_rate": scan.power_mw / 4 * 0.3**2 / 200e-9, "efficiency_a": 0.3, "efficiency_b": 0.3}
    for name, truth in truths.items():
        assert (abs(scan[name] - truth) < 3 * scan[f"{name}_error"]).all()


def crosstalk_error_of(folder):
    """From the raw bytes: counting noise, and half of the accidentals that a frame can hold."""
    hot = kx.load(folder / "results/crosstalk/CT_coincS0S1.h5")["crosstalk"].hot.values
    both, either = (
        naive.counts_of((folder / f"raw/crosstalk/CT_{program}1.bin").read_bytes())[~hot]
        for program in ("coincS0S1", "ORS0S1")
    )
    possible = (either.mean(axis=-1) / 2) ** 2 * either.shape[-1]
    return np.hypot(np.sqrt(both.sum()), possible.sum() / 2) / either.sum()


@pytest.mark.slow
def test_the_demos_page_opens_on_a_calibrated_peak_and_a_source(made):
    page = made[0] / "results" / "report.html"
    assert "simulated" in part_of(page, '<p id="about">.*?</p>')
    summary = summary_of(page)
    # Two hits have 40 ps of jitter each, and their codes are 75 ps wide.
    assert np.sqrt(2) * 40 < measured(summary["Timing resolution"])[0] < 80
    assert " ps calibrated" in summary["Timing resolution"]
    assert "power_scan/" in summary["Pair source"]
    assert measured(summary["Dark counts"])[0] == pytest.approx(MEDIAN_DCR, rel=0.1)
    with_dcr = {name.partition("/")[0] for name, row in runs_of(page).items() if row["Median DCR [1/s]"]}
    assert with_dcr == {"bias_scan", "dark"}
    value, error = measured(runs_of(page)["crosstalk/CT_coincS0S1"]["Cross-talk [%]"])
    assert value == pytest.approx(1.2, rel=0.1)  # as simulated
    assert error == pytest.approx(100 * crosstalk_error_of(made[0]), abs=0.01)

    captions = captions_of(page)
    for figure in ("Rate of pairs", "Efficiency of A", "Ratio of excess to accidentals"):
        assert any(re.fullmatch(f"{figure}.* against power_mw", caption) for caption in captions)
    assert {"Cross-talk by direction: crosstalk", "Pixel delays", "Correlation image: sum_projection"} <= set(
        captions
    )
    assert "Correlation image: minus_projection" in captions
    assert captions.count("Drift") == 1
    assert "cannot be drawn" not in page.read_text("utf-8")


@pytest.mark.slow
def test_the_demo_can_run_again_and_its_recipes_command_gives_its_calibration(
    made, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(made[0])
    monkeypatch.setattr("kelpiex.report", lambda folder: folder)
    assert set(statuses(cli("demo", made[0]).stdout).values()) == {"skipped"}

    command = re.search(r"kelpiex (calibrate.*\n.*)", demo.RECIPE)[1].replace("#", "")
    out = tmp_path / "again.h5"
    assert cli(*(out if word == demo.CALIBRATION else word for word in shlex.split(command))).exit_code == 0
    xr.testing.assert_equal(
        *(kx.load_calibration(path).code_time.variable for path in (out, demo.CALIBRATION))
    )


@pytest.mark.slow
def test_the_example_recipe_runs_on_the_demo(made, cli, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "cluster.toml"
    done = cli("reprocess", made[0] / "raw", "--out", tmp_path, "--recipe", example, "--prefix", "SPDC")
    assert done.exit_code == 0
    assert kx.load_catalog(tmp_path).n_coincidences[0] > 1000


@pytest.mark.parametrize("name", ["raw", "recipe.toml", "results", "calibration.h5"])
def test_the_demo_keeps_out_of_a_real_campaign(cli, tmp_path, name):
    (tmp_path / name).write_text("mine")
    done = cli("demo", tmp_path)
    assert done.exit_code == 2
    assert "is not the demo's" in done.stderr
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == ["mine"]
