"""The real command, beside a writer that behaves like the camera."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import kelpiex as kx
from tests import naive
from tests.support.camera import Acquisition
from tests.support.campaigns import PAIR_FLAGS, add_run, assert_same_results, process, wait_until

FILES = [naive.random_frames(40, 0.2, seed=seed) for seed in range(7)]


@contextmanager
def watching(tmp_path, *flags):
    (tmp_path / "raw").mkdir(exist_ok=True)
    with process("reprocess", tmp_path / "raw", "--out", tmp_path / "out", "--watch", *flags) as child:

        def until(condition):
            def is_met():
                assert child.poll() is None, child.communicate()[1]
                with suppress(OSError, kx.KelpieError):
                    return condition()

            wait_until(is_met)

        yield child, until


def page_of(tmp_path):
    return (tmp_path / "out/report.html").read_text(encoding="utf-8")


def assert_hits(path, files):
    np.testing.assert_array_equal(
        kx.load(path)["hitmap"]["hits"], (naive.codes_of(b"".join(files)) > 0).sum(-1)
    )


@pytest.mark.slow
def test_it_follows_half_written_and_overwritten_files_until_ctrl_c(tmp_path, cli):
    raw, out = tmp_path / "raw", tmp_path / "out"
    (tmp_path / "recipe.toml").write_text('[[runs]]\nmatch = "tomorrow/*"\nskip = true\n', encoding="utf-8")

    def frames():
        return kx.load_catalog(out).set_index("result").n_frames.get("day/SPDC_ORT.h5")

    flags = (*PAIR_FLAGS, "--recipe", tmp_path / "recipe.toml", "--csv", out / "runs.csv")
    with watching(tmp_path, *flags) as (child, until):
        until(lambda: "Waiting for a finished file" in page_of(tmp_path))
        camera = Acquisition(raw / "day", 40, 4, shutter_s=2e-7)
        (raw / "day/live.bin").write_bytes(b"scratch")
        for data in FILES[:3]:
            camera.write(data)
        camera.begin(FILES[3])
        until(lambda: "The last is SPDC_ORT3.bin" in page_of(tmp_path) and frames() == 120)
        assert_hits(out / "day/SPDC_ORT.h5", FILES[:3])
        page = page_of(tmp_path)
        for caption in (
            "Hitmap, files 1 to 3",
            "Coincidence peak, files 1 to 3",
            "Singles and pairs against file",
        ):
            assert page.index(caption) < page.index('id="runs"' if 'id="runs"' in page else "</main>")
        camera.write(FILES[3])
        camera.close()
        until(lambda: frames() == 160 and "The camera has stopped" in page_of(tmp_path))

        rerun = Acquisition(raw / "day", 40, 9)
        rerun.begin(FILES[4])
        for data in FILES[4:6]:
            rerun.write(data)
        rerun.begin(FILES[6])
        until(lambda: "2 finished files" in page_of(tmp_path) and frames() == 80)
        assert_hits(out / "day/SPDC_ORT.h5", FILES[4:6])
        (earlier,) = out.glob("day/*.earlier-*.h5")
        assert_hits(earlier, FILES[:4])
        until(
            lambda: (
                earlier.stem in page_of(tmp_path) and earlier.name in (out / "runs.csv").read_text("utf-8")
            )
        )

        if sys.platform != "win32":
            child.send_signal(signal.SIGINT)
            _, errors = child.communicate(timeout=60)  # it ends only when the second process has, too
            assert (child.returncode, "Traceback" in errors) == (130, False)
            assert "data-reload-s" not in page_of(tmp_path)
            assert list(out.rglob("*.partial")) == []
    assert len(list(raw.rglob("*.*"))) == 6


@pytest.mark.slow
def test_it_finds_the_pixels_and_ends_with_the_result_of_a_plain_reprocess(tmp_path, cli):
    flags = ("--clock", "10MHz", "--find-pairs", "--analyses", "coincidences")
    with watching(tmp_path, *flags) as (_, until):
        kx.simulate(tmp_path / "raw", nframes=3000, tail=False, pairs_per_frame=2, median_dcr=0)
        until(lambda: "Coincidence peak, files 1 to 2" in page_of(tmp_path))
        until(lambda: kx.load_catalog(tmp_path / "out").n_frames.tolist() == [6000])
    assert cli("reprocess", tmp_path / "raw", "--out", tmp_path / "plain", *flags).exit_code == 0
    assert_same_results(tmp_path / "out", tmp_path / "plain")


@pytest.mark.parametrize("flags", [["--dry-run"], ["--workers", "2"], ["--cluster", "slurm"], ["--a", "1,1"]])
def test_flags_that_do_not_go_with_it(tmp_path, cli, flags):
    naive.write_run(tmp_path / "raw")
    assert cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out", "--watch", *flags).exit_code == 2
    assert not (tmp_path / "out").exists()


# The signal lands where Python drops its exception, as it can when h5py frees a result's objects.
SIGNALLED_IN_A_FINALISER = """
import signal
from kelpiex._campaign.watch.results import Results
from kelpiex._cli import main

class Freed:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def update(*arguments, real=Results.update):
    Results.update = real
    groups = real(*arguments)
    Freed()
    return groups

Results.update = update
main()
"""


@pytest.mark.slow
def test_a_signal_just_after_a_result_is_published_ends_the_watch(tmp_path):
    add_run(tmp_path / "raw", "DCR_S0C")
    flags = ["reprocess", tmp_path / "raw", "--out", tmp_path / "out", "--watch"]
    command = [sys.executable, "-c", SIGNALLED_IN_A_FINALISER, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 130
    assert "Traceback" not in done.stderr
    assert kx.load_catalog(tmp_path / "out").status.tolist() == ["done"]
