"""The numbers of the live section, without a second process."""

import os
import re
import time
from unittest.mock import Mock

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._camera.settings import Options
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._campaign.watch import live, watch
from kelpiex._campaign.watch.samples import Differences
from kelpiex._campaign.watch.tree import Tree
from tests import naive
from tests.support.camera import Acquisition

A, B = [(3, 4), (3, 5)], [(20, 20)]


@pytest.fixture
def drawings(monkeypatch):
    """What each figure is given, by its caption."""
    given = {}
    monkeypatch.setattr(live, "drawn", lambda caption, draw: given.update({caption: draw.keywords}))
    return given


def section(newest, raw, found=None, **flags):
    (job,) = plan(raw, Recipe(), Choices(**flags), Options(growing=True))
    return newest.section(job, found or {})


def test_each_file_is_read_once_and_the_last_five_are_shown(tmp_path, drawings, monkeypatch):
    camera, newest, read = Acquisition(tmp_path, 40, 9), live.NewestRun(), []
    sample_of = live.sample_of
    monkeypatch.setattr(
        live, "sample_of", lambda *given: read.append(given[1].name.number) or sample_of(*given)
    )
    monkeypatch.setattr(live, "HISTORY", 6)
    files = [naive.random_frames(40, 0.3, seed=seed) for seed in range(8)]
    for data in files[:7]:
        camera.write(data)
        camera.begin(files[7])
        shown = section(newest, tmp_path, a=A, b=B)
    assert section(newest, tmp_path, a=A, b=B) is None
    assert read == [1, 2, 3, 4, 5, 6, 7]
    assert "7 finished files. The last is SPDC_ORT7.bin" in shown.lines[0]

    fired = np.array([(naive.codes_of(data) > 0).sum(-1) for data in files[:7]])
    hitmaps = drawings["Hitmap, files 3 to 7"]["hitmaps"]
    np.testing.assert_array_equal(sum(each.hits.values for each in hitmaps), fired[2:].sum(0))
    curve = drawings["Singles and pairs against file"]["singles"]["hits of A"]
    assert {n: point[0] for n, point in curve.items()} == {n: fired[n - 1, 3, 4:6].sum() for n in range(2, 8)}
    codes = naive.codes_of(b"".join(files[2:7])).astype(int)
    close = (codes[3, 4:6] > 0) & (codes[20, 20] > 0) & (abs(codes[3, 4:6] - codes[20, 20]) <= 334)
    assert drawings["Coincidence peak, files 3 to 7"]["counts"].sum() == close.sum() > 0


def test_the_pairs_shown_are_those_that_were_made(tmp_path, drawings):
    groups = [(8, 8)], [(21, 21)]
    options = {"nframes": 4000, "tail": False, "spot_a": groups[0], "spot_b": groups[1], "median_dcr": 0}
    truth = kx.simulate(tmp_path, light=0.1, pairs_per_frame=0.5, **options)
    newest = live.NewestRun()
    assert "--find-pairs" in section(newest, tmp_path).lines[-1]
    shown = section(newest, tmp_path, {"SIM_ORT": groups})
    value, error = map(float, re.search(r"pairs ([\d.]+) ± ([\d.]+)", shown.lines[1]).groups())
    expected = float(truth.pairs_recorded - truth.pairs_across_edge) / 8
    assert abs(value - expected) < 3 * error < 0.3 * expected


@pytest.mark.parametrize("n_pairs", [0, 300])
def test_pairs_have_honest_errors_off_centre_and_under_flicker(n_pairs):
    rng, delta_ps = np.random.default_rng(0), 225.0 * np.arange(-111, 112)
    shape = np.exp(-0.5 * ((delta_ps - 9000) / 700) ** 2)
    pulls = []
    for _ in range(300):
        counts = rng.poisson(1.3 * 20 + n_pairs * shape / shape.sum())
        accidentals = rng.poisson(8 * 20, len(delta_ps)) / 8
        histogram = Differences(delta_ps, counts, accidentals, accidentals / 8)
        value, error = histogram.pairs_in(histogram.peak_bins())
        pulls.append((value - n_pairs) / error)
    assert abs(np.mean(pulls)) < 0.25
    assert 0.85 < np.std(pulls) < 1.2


def test_a_damaged_file_hides_no_other_and_a_rerun_starts_afresh(tmp_path, drawings):
    camera, newest = Acquisition(tmp_path, 40, 3, stem="DCR_S0C"), live.NewestRun()
    data = naive.random_frames(40, counts=True)
    for each in (data, data[:5000], data):
        camera.write(each)
    camera.close()
    assert "DCR_S0C2.bin is cut short" in section(newest, tmp_path).lines[-1]
    assert list(drawings["Singles against file"]["singles"]["hits of sensor"]) == [1, 3]
    Acquisition(tmp_path, 40, 3, stem="DCR_S0C").write(data)
    assert section(newest, tmp_path).lines[0].startswith("1 finished file.")
    assert list(drawings["Singles against file"]["singles"]["hits of sensor"]) == [1]


def test_the_tree_tells_what_has_changed_and_what_has_gone_quiet(tmp_path, monkeypatch):
    for name in ("old", "new"):
        naive.write_run(tmp_path / name)
    for path in (tmp_path / "old").iterdir():
        os.utime(path, (1e9, 1e9))
    tree, now = Tree(str(tmp_path)), [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    old, new = str(tmp_path / "old"), str(tmp_path / "new")
    assert tree.changed() == {old, new}
    assert tree.newest_first() == [new, old]
    (tmp_path / "new/live_S0C.bin").touch()
    assert tree.changed() == set()
    now[0] += 11
    assert tree.changed() == {old, new}
    (tmp_path / "old/metadata.json").touch()
    assert tree.changed() == {old}


def test_it_tells_when_the_camera_has_stopped(tmp_path, drawings):
    camera, newest = Acquisition(tmp_path, 40, 9), live.NewestRun()
    for seed in range(4):
        camera.write(naive.random_frames(40, seed=seed))
    start = time.time()
    for number in range(1, 5):
        os.utime(tmp_path / f"SPDC_ORT{number}.bin", (start + 30 * number,) * 2)
    camera.begin(naive.random_frames(40))
    os.utime(camera.next_path, (start + 150,) * 2)
    shown = section(newest, tmp_path)
    assert shown.last_file_s == pytest.approx(start + 120, abs=0.01)
    assert not shown._replace(looked_s=start + 120 + 80).stopped
    assert "No file has come" in shown._replace(looked_s=start + 120 + 100).stopped

    camera.next_path.unlink()
    camera.close("aborted")
    assert "'aborted'" in section(newest, tmp_path).stopped


def test_the_page_is_written_even_while_nothing_happens(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "HEARTBEAT_S", 0)
    report, follower = Mock(), Mock(**{"poll.side_effect": [False, False, EOFError]})
    with pytest.raises(kx.KelpieError, match="has ended"):
        watch._Page(report, print).follow(follower)
    assert report.write.call_count == 3
