"""`kelpiex demo`, and the example recipe on its campaign."""

import shutil
from pathlib import Path

import pytest

import kelpiex as kx
from tests.campaigns import statuses


def test_the_demo_shows_the_simulated_physics_and_can_run_again(cli, tmp_path):
    folder = tmp_path / "demo"
    done = cli("demo", folder)
    assert done.exit_code == 0
    assert "simulated" in done.stdout
    assert done.stdout.rstrip().endswith(str(folder / "results" / "report.html"))
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 410e6

    runs = kx.load_catalog(folder / "results")
    assert (runs.verdict == "pass").all()
    scan = runs.dropna(subset="bias_v")
    assert scan.bias_v.tolist() == [19, 20, 21, 22, 23]
    assert scan.median_dcr.is_monotonic_increasing
    assert runs.crosstalk.dropna().tolist() == pytest.approx([0.012, 0.004, 0.010], abs=0.003)
    assert kx.load(folder / "results/pairs/SPDC_ORT.h5")["fit_peak"].significance > 10

    assert set(statuses(cli("demo", folder).stdout).values()) == {"skipped"}

    example = Path(__file__).parents[2] / "examples" / "cluster.toml"
    done = cli(
        "reprocess", folder / "raw", "--out", tmp_path / "out", "--recipe", example, "--prefix", "SPDC"
    )
    assert done.exit_code == 0
    assert kx.load_catalog(tmp_path / "out").n_coincidences[0] > 1000
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["raw", "recipe.toml", "results"])
def test_the_demo_keeps_out_of_a_real_campaign(cli, tmp_path, name):
    (tmp_path / name).write_text("mine")
    done = cli("demo", tmp_path)
    assert done.exit_code == 2
    assert "is not the demo's" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
