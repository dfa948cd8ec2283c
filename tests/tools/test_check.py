import json
import os
import re

import h5py
import numpy as np
import pytest

import kelpiex as kx
from tests import naive


@pytest.fixture
def problems(cli, tmp_path):
    """Runs `check`, and gives the verdict and message of each check that warns or fails."""

    def run(*flags, path=tmp_path):
        result = cli("check", path, "--json", *flags)
        checks = [check for run in json.loads(result.stdout) for check in run["checks"]]
        assert result.exit_code == any(check["verdict"] == "fail" for check in checks)
        return {
            c["check"]: f"{c['verdict']}: {c['message']}" for c in checks if c["verdict"] in ("warn", "fail")
        }

    return run


def simulate(folder, **options):
    kx.simulate(folder, **({"nframes": 2000, "n_files": 1, "tail": False} | options))


def edit(path, change):
    pixels = naive.pixels_of(path.read_bytes())
    change(pixels)
    path.write_bytes(naive.bytes_of(pixels))


@pytest.mark.parametrize(
    "options",
    [
        {"program": "S0C", "nframes": 10_000, "tail": True},
        {"program": "S0C", "shutter_s": 100e-9},
        {"program": "ORC", "light": 5, "nframes": 300},
        {"program": "coincS0S1", "nframes": 20_000},
        {"program": "S0T", "pairs_per_frame": 1},
        {"program": "S0T", "pairs_per_frame": 1, "efficiency": 0.8, "shutter_s": 100e-9},
        {"program": "S0T", "shutter_s": 30e-9, "light": 0.01},
    ],
)
def test_a_healthy_run_passes(tmp_path, problems, options):
    simulate(tmp_path, **options)
    assert problems("--clock", "10MHz") == {}


def test_every_problem_of_the_files_is_reported_at_once(tmp_path, problems, cli):
    naive.write_run(tmp_path, numbers=[1, 2, 3, 6])
    naive.write_run(tmp_path, "SPDC_ORT_", numbers=[1])
    os.truncate(tmp_path / "SPDC_ORT2.bin", 0)
    os.truncate(tmp_path / "SPDC_ORT3.bin", 5000)
    (tmp_path / "._SPDC_ORT1.bin").write_bytes(b"x")
    (tmp_path / "SPDC_ORT7.bin").write_bytes(b"\xff" * 2048)
    found = problems("--nframes", 40, "--prefix", "SPDC")
    for check, words in {
        "file_sizes": ["fail", "ORT2.bin is empty", "ORT3.bin is cut short"],
        "numbering": ["fail", "Missing: 4 to 5", "duplicate"],
        "strays": ["warn", "._SPDC_ORT1.bin"],
        "header": ["fail", "windowed"],
    }.items():
        assert all(word in found[check] for word in words)
    assert "ORT2.bin is empty" in cli("check", tmp_path, "--nframes", 40).stdout


@pytest.mark.parametrize(
    ("nframes", "cause"), [(9000, "more than 9,000"), (12_000, "fewer than 12,000"), (800, "one block")]
)
def test_a_tail_that_contradicts_nframes(tmp_path, problems, nframes, cause):
    simulate(tmp_path, program="S0C", nframes=10_000, tail=True)
    assert cause in problems("--nframes", nframes)["tail"]


def test_files_of_two_lengths_under_one_name(tmp_path, problems):
    for index, nframes in ((1, 10_000), (2, 9000)):
        simulate(
            tmp_path, program="S0T", nframes=nframes, first_index=index, light=0.02, tail=True, metadata=False
        )
    found = problems()
    assert list(found) == ["tail"]
    assert "SIM_S0T2.bin holds 9,000 frames" in found["tail"]


def test_idle_frames(tmp_path, problems):
    simulate(tmp_path, program="S0T", nframes=800, idle_frames=152)
    assert problems() == {}
    edit(tmp_path / "SIM_S0T1.bin", lambda pixels: pixels[..., 500:650].fill(0))
    assert problems() == {}
    edit(tmp_path / "SIM_S0T1.bin", lambda pixels: pixels[..., 250:400].fill(0))  # as a chopper would
    assert problems()["idle_frames"].startswith(
        ("warn: 151 idle frames are no", "warn: 152 idle frames are no")
    )


def test_dropping_frames_that_were_only_dark_is_warned_about(tmp_path):
    simulate(tmp_path, program="S0T", median_dcr=100, hot_fraction=0)
    results = kx.analyse(kx.open_run(tmp_path), ["quality"], drop_idle=True).compute()
    quality = results["quality"].sel(check="idle_frames")
    assert quality.verdict == "warn"
    assert "inflates every rate" in quality.message.item()


def test_saturated_counters(tmp_path, problems):
    simulate(tmp_path, program="S0C")
    edit(tmp_path / "SIM_S0C1.bin", lambda pixels: pixels[4, 7, 100:101].fill(511 * 32))
    assert "warn: The counter reached 511 in 1 of 1024 pixels: (4, 7)" in problems()["saturation"]
    edit(tmp_path / "SIM_S0C1.bin", lambda pixels: pixels[:20, :, 100:101].fill(511 * 32))
    assert problems()["saturation"].startswith("fail")


def test_a_missing_file_fails_the_copy_and_leaves_the_numbers_right(cli, tmp_path, problems):
    simulate(tmp_path, program="S0C", n_files=3, nframes=200)
    (tmp_path / "SIM_S0C2.bin").unlink()
    assert problems()["numbering"].startswith("fail")
    assert cli("check", tmp_path).exit_code == 1
    with pytest.warns(kx.KelpieWarning, match="Missing: 2"):
        run = kx.open_run(tmp_path)
    assert kx.analyse(run, ["quality"])["quality"].verdict.sel(check="numbering") == "warn"


def test_pile_up_fails_only_where_it_cannot_be_corrected(tmp_path, problems):
    simulate(tmp_path / "flat", program="S0T", light=1.5, nframes=300)
    assert problems(path=tmp_path / "flat") == {}
    edit(tmp_path / "flat/SIM_S0T1.bin", lambda pixels: np.copyto(pixels[3, 4], 32 + 8 * np.arange(300)))
    assert problems(path=tmp_path / "flat")["pile_up"].startswith("warn: Every frame has a hit in 1 of 1024")
    simulate(tmp_path / "blinded", program="S0T", light=12, nframes=50)
    assert problems(path=tmp_path / "blinded")["pile_up"].startswith("fail")


def test_counts_that_are_not_poisson(tmp_path, problems):
    simulate(tmp_path, program="S0C", light=4, nframes=1000)
    edit(tmp_path / "SIM_S0C1.bin", lambda pixels: pixels[2, 2, :500].fill(0))
    assert "warn" in problems()["poisson"]
    assert "(2, 2)" in problems()["poisson"]
    edit(tmp_path / "SIM_S0C1.bin", lambda pixels: pixels[1:, :, :500].fill(0))
    assert problems()["poisson"].startswith("warn")  # the rates are still right


def test_a_tdc_that_never_stopped_in_one_pixel(tmp_path, problems):
    simulate(tmp_path, program="S0T")
    edit(tmp_path / "SIM_S0T1.bin", lambda pixels: pixels[5, 6, ::4].fill(16 * 1000 + 3))
    found = problems("--clock", "10MHz")
    assert "1 of 1024 pixels: (5, 6)" in found["tdc_stuck"]
    assert list(found) == ["tdc_stuck"]
    kx.save_mask(tmp_path / "mask.json", [(5, 6)])
    assert problems("--mask", tmp_path / "mask.json") == {}


@pytest.mark.parametrize("flags", [(), ("--clock", "10MHz")])
def test_a_tdc_that_never_stopped_in_the_run(tmp_path, problems, flags):
    simulate(tmp_path, program="S0T", hot_fraction=0)
    edit(
        tmp_path / "SIM_S0T1.bin", lambda pixels: np.copyto(pixels, 16 * 1023 + pixels % 4, where=pixels > 0)
    )
    assert "of the run" in problems(*flags)["tdc_stuck"]


@pytest.mark.parametrize("stated", ["50MHz", "2MHz"])
def test_codes_that_contradict_the_clock(tmp_path, problems, stated):
    simulate(tmp_path, program="S0T")
    found = problems("--clock", stated)
    assert list(found) == ["clock"]
    assert float(re.search(r"reach about ([\d.]+) ns", found["clock"])[1]) == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize(("real", "named", "looks"), [("S0T", "S0C", "timestamps"), ("S0C", "S0T", "counts")])
def test_data_that_contradicts_its_name(tmp_path, problems, real, named, looks):
    simulate(tmp_path, program=real, metadata=False)
    (tmp_path / f"SIM_{real}1.bin").rename(tmp_path / f"SIM_{named}1.bin")
    assert f"fail: The data looks like {looks}" in problems("--nframes", 2000)["program"]
    assert problems("--nframes", 2000, "--read-as", real) == {}


def test_a_results_file_goes_to_the_validator(tmp_path, problems):
    simulate(tmp_path, nframes=10)
    kx.save(tmp_path / "out.h5", kx.hitmap(kx.open_run(tmp_path)))
    assert problems(path=tmp_path / "out.h5") == {}
    os.truncate(tmp_path / "out.h5", 3000)
    assert "damaged" in problems(path=tmp_path / "out.h5")["layout"]


def test_a_changed_number_in_a_result_of_reprocess_is_found(tmp_path, problems, cli):
    simulate(tmp_path / "raw", program="S0C", nframes=10)
    cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out")
    path = tmp_path / "out/SIM_S0C.h5"
    assert problems(path=path) == {}
    with h5py.File(path, "r+") as file:
        file["dcr/dcr_upper"][0, 0] += 1
    assert "checksum" in problems(path=path)["layout"]
