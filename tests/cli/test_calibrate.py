"""`kelpiex calibrate`, and a power scan without Python. The photons are those of tests/photons.py."""

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._schema.provenance import Provenance
from tests.report.pages import captions_of, measured, runs_of
from tests.support.photons import Pulsed, Steady, record

# A fast clock needs few hits to calibrate.
CAMERA = {
    "shape": (6, 6),
    "uneven_taps": True,
    "delay_s": 300e-12,
    "clock_period_s": 20e-9,
    "jitter_s": 40e-12,
}
A, B = [(0, 0), (0, 1)], [(5, 4), (5, 5)]
GROUPS = ("--a", "0,0-1", "--b", "5,4-5")
CLOCK = ("--clock", "50MHz")


def written(folder, light=None, n_frames=8000, **options):
    run = record(light or Steady(), n_frames=n_frames, **CAMERA | options)
    run.write(folder, folder.name)
    return run


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw") / "flat"
    return folder, written(folder, n_frames=16_000, n_files=2, photons=0.3, crosstalk=0.02, shutter_s=8e-6)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["laser", "pairs", "named pairs", "crosstalk"])
def test_each_source_of_delays_narrows_the_peak_of_another_run(cli, flat, tmp_path, source):
    flags = ["--crosstalk"]
    if source == "laser":
        written(tmp_path / "second", Pulsed(20e-9), 2000, photons=0.2, seed=1)
        flags = ["--laser", tmp_path / "second"]
    elif "pairs" in source:
        written(tmp_path / "second", n_frames=4000, pairs=1, efficiency=(0.5, 0.5), a=A, b=B, seed=1)
        flags = ["--pairs", tmp_path / "second", *(GROUPS if "named" in source else ())]
    done = cli("calibrate", flat[0], *CLOCK, *flags, "--out", tmp_path / "tdc.h5")
    assert done.exit_code == 0, done.stderr
    assert f"{4 if 'pairs' in source else 36} pixels, " in done.stdout
    calibration = kx.load_calibration(tmp_path / "tdc.h5")
    np.testing.assert_allclose(calibration.lap[:6, :6], flat[1].tap_widths_ps[:6, :6].sum(axis=-1), atol=6)
    other = record(n_frames=4000, pairs=1, efficiency=(0.5, 0.5), a=A, b=B, seed=2, **CAMERA)
    fit = kx.fit_peak(kx.coincidences(other.ds, A, B, calibration=calibration))
    assert 60 < fit.sigma < 100


def test_a_doubtful_run_casts_its_doubt_on_what_uses_the_calibration(cli, flat, tmp_path):
    written(tmp_path / "laser", Pulsed(20e-9), 2000, photons=0.2, seed=1)
    with (tmp_path / "laser/laser_ORT1.bin").open("r+b") as file:
        file.truncate(1900 * 2048 + 5)
    flags = (*CLOCK, "--laser", tmp_path / "laser", "--salvage")
    done = cli("calibrate", flat[0], *flags, "--out", tmp_path / "tdc.h5")
    assert "in doubt, since it rests on delays: " in done.stderr
    run = record(n_frames=100, photons=0.1, **CAMERA)
    assert Provenance.of(
        kx.coincidences(run.ds, A, B, calibration=kx.load_calibration(tmp_path / "tdc.h5"))
    ).verdict


def test_what_gives_no_calibration_is_refused_and_nothing_is_written(cli, flat, tmp_path):
    out = ("--out", tmp_path / "tdc.h5")
    for flags, status, message in (
        ((), 1, "--clock"),
        ((*CLOCK, "--laser", flat[0]), 1, "no pulse"),
        ((*CLOCK, "--laser", flat[0], "--crosstalk"), 2, "Choose one"),
        ((*CLOCK, *GROUPS), 2, "--pairs"),
    ):
        done = cli("calibrate", flat[0], *flags, *out)
        assert (done.exit_code, message in done.stderr) == (status, True), done.stderr
    assert not list(tmp_path.iterdir())
    out[1].write_text("mine", encoding="utf-8")
    assert cli("calibrate", flat[0], *CLOCK, *out).exit_code == 1
    assert out[1].read_text(encoding="utf-8") == "mine"


@pytest.mark.slow
def test_a_power_scan_needs_no_python(cli, flat, tmp_path):
    light = {"efficiency": (0.3, 0.4), "a": A, "b": B, "dark": 0.02}
    truth = {
        power: written(tmp_path / f"raw/pump_{power}mW", pairs=0.5 * power, seed=power, **light)
        for power in (1, 2, 4)
    }
    written(tmp_path / "raw/dark", dark=0.02, seed=9)
    assert cli("calibrate", flat[0], *CLOCK, "--crosstalk", "--out", tmp_path / "tdc.h5").exit_code == 0
    recipe = """
        [defaults]
        clock = "50MHz"

        [[runs]]
        match = "pump_*"
        scan_from_name = "pump_{power_mw}mW"
        calibration = "tdc.h5"
        a = [[0, 0], [0, 1]]
        b = [[5, 4], [5, 5]]
        options.pair_statistics.dark = "dark/*"
    """
    (tmp_path / "scan.toml").write_text(recipe, encoding="utf-8")
    done = cli("reprocess", tmp_path / "raw", "--recipe", tmp_path / "scan.toml", "--out", tmp_path / "out")
    assert "Error" not in done.stderr
    catalog = kx.load_catalog(tmp_path / "out").dropna(subset="pair_rate").sort_values("power_mw")
    expected = {
        "pair_rate": [run.pair_rate for run in truth.values()],
        "efficiency_a": 0.3,
        "efficiency_b": 0.4,
    }
    for name, values in expected.items():
        assert (abs(catalog[name] - values) < 3.5 * catalog[f"{name}_error"]).all(), name
    assert catalog.car.is_monotonic_decreasing
    assert list(catalog.shutter_periods) == pytest.approx([40] * 3)

    page = tmp_path / "out/report.html"
    cli("report", tmp_path / "out")
    captions = " | ".join(captions_of(page))
    for heading in ("in both arms", "over B's singles", "over A's singles", "excess to accidentals"):
        assert f"{heading} against" in captions
    row = next(row for name, row in runs_of(page).items() if "pump_1mW" in name)
    assert measured(row["CAR"])[:2] == pytest.approx(catalog[["car", "car_error"]].iloc[0].tolist(), rel=0.1)
    assert "M = 40" in row["CAR"]
