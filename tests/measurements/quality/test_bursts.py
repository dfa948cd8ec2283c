"""The checks for bursts and flicker, and runs without their bursts."""

import re

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._engine.frames import frames_of
from tests.measurements.quality.test_pulses import findings, problems
from tests.support.photons import Flickering, Pulsed, SinglePhotons, Steady, Thermal, record

HALVES = {"a": [(row, col) for row in range(8) for col in range(16)], "b": [(15, col) for col in range(16)]}


def recorded(light=Steady(), **options):  # noqa: B008
    return record(light, **{"shape": (16, 16), "n_frames": 4000, "photons": 0.02, "dark": 0.001} | options)


@pytest.fixture(scope="module")
def garbage(tmp_path_factory):
    made = recorded(n_frames=3000, n_files=2, bursts=3)
    return made, made.write(tmp_path_factory.mktemp("garbage"))


def test_check_names_bursts_by_file_and_frame(garbage, cli):
    made, folder = garbage
    run = kx.open_run(folder, nframes=1500)
    assert findings(run)["bursts"].startswith("pass: 3 frames are garbage, and are left out")
    found = problems(run.assign_coords(valid=True))
    assert list(found) == ["bursts"]
    named = [
        (int(file), int(frame))
        for frame, file in re.findall(r"frame (\d+) of run_ORT(\d)\.bin", found["bursts"])
    ]
    assert named == [(1 + frame // 1500, frame % 1500) for frame in made.burst_frames]
    assert "kx.drop_bursts(ds)" in found["bursts"]
    assert "is pulsed" not in findings(made.ds)["pulsed"]
    assert "bursts" in cli("check", folder).stdout


def test_dropped_bursts_are_gone_from_hits_frames_and_lags(garbage):
    made, folder = garbage
    clean = kx.drop_bursts(kx.open_run(folder, nframes=1500, clock_period_s=1e-7).assign_coords(valid=True))
    assert frames_of(clean).is_compiled
    assert problems(clean) == {}
    without = made.ds.drop_isel(frame=made.burst_frames)
    expected = kx.coincidences(without, [(0, 0)], [(0, 1)], max_lag=2).compute()
    for ds in (clean, clean.isel(row=slice(2), col=slice(2)), kx.drop_bursts(made.ds)):
        result = kx.analyse(ds, ["hitmap", "coincidences"], a=[(0, 0)], b=[(0, 1)], max_lag=2).compute()
        np.testing.assert_array_equal(
            result["hitmap"].hits[:2, :2], (without.time_series[:2, :2] > 0).sum("frame")
        )
        assert (result["hitmap"].n_frames == 2997).all()
        for name in ("counts", "n_frames"):
            np.testing.assert_array_equal(result["coincidences"][name], expected[name])
        assert "Bursts are left out" in result["coincidences"].attrs["notes"]


@pytest.mark.parametrize("program", ["ORT", "ORC"])
def test_bursts_without_one_code_go_by_the_size_that_check_suggests(program):
    ds = recorded().ds
    ds.time_series[..., [7, 2500]] = np.random.default_rng(0).integers(1, 1300, (16, 16, 2))
    if program == "ORC":
        ds = ds.clip(max=1).rename(time_series="photon_counts").assign_coords(program="ORC")
        with pytest.raises(kx.KelpieError, match="Give max_hits"):
            kx.drop_bursts(ds)
    message = problems(ds)["bursts"]
    assert re.findall(r"frame (\d+) of", message) == ["7", "2500"]
    clean = kx.drop_bursts(ds, max_hits=int(re.search(r"max_hits=(\d+)", message)[1]))
    assert (kx.hitmap(clean).n_frames == 3998).all()


@pytest.mark.parametrize(
    ("light", "options"),
    [
        (Steady(), {"photons": 0.09}),
        (Steady(), {"photons": 0, "pairs": 3, "efficiency": (0.9, 0.9), "crosstalk": 0.02, **HALVES}),
        (Pulsed(100e-9), {"photons": 0.09, "shape": (32, 32), "n_frames": 1000}),
        (Pulsed(12.5e-9), {}),
        (Pulsed(10e-9, locked=False), {}),
        (Pulsed(100e-9, locked=False), {}),
        (SinglePhotons(12.5e-9), {}),
    ],
)
def test_light_of_even_brightness_has_neither_bursts_nor_flicker(light, options):
    ds = recorded(light, **options).ds
    assert not {"bursts", "flicker"} & problems(ds).keys()
    assert (kx.hitmap(kx.drop_bursts(ds)).n_frames == ds.sizes["frame"]).all()


@pytest.mark.parametrize(
    ("light", "options", "depth"),
    [
        (Flickering(0.3), {}, 0.3),
        (Flickering(0.2, frames=20), {}, 0.2),
        (Flickering(0.5), {"shape": (2, 2), "photons": 0.09, "n_frames": 200_000}, 0.5),
        (Thermal(800e-9), {}, (2 / 3) ** 0.5),
    ],
)
def test_flicker_is_measured_and_is_no_burst(light, options, depth):
    found = problems(recorded(light, dark=0, **options).ds)
    assert list(found) == ["flicker"]
    assert int(re.search(r"(\d+)% rms", found["flicker"])[1]) == pytest.approx(100 * depth, rel=0.25)


def test_flicker_in_counts():
    ds = recorded(Flickering(0.3, frames=5)).ds.clip(max=1).rename(time_series="photon_counts")
    assert "flicker" in problems(ds.assign_coords(program="ORC"))
