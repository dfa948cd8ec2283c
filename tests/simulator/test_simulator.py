"""The simulator's files, read by naive code, hold what its truth says."""

import json

import numpy as np
import pytest

import kelpiex as kx
from tests import naive


@pytest.mark.parametrize("program", ["S0C", "ORT"])
def test_files_have_whole_blocks_a_replayed_tail_and_the_true_hits(tmp_path, program):
    truth = kx.simulate(tmp_path, program=program, n_files=1, nframes=9000)
    data = (tmp_path / f"SIM_{program}1.bin").read_bytes()
    frames = data[: 9000 * 2048]
    assert data == naive.with_tail(frames)
    per_frame = naive.counts_of(frames) if program == "S0C" else naive.codes_of(frames) > 0
    np.testing.assert_array_equal(truth.hits, per_frame.sum(-1))
    (record,) = json.loads((tmp_path / "metadata.json").read_text("utf-8"))["runs"]
    assert (record["tag"], record["nframes"], record["open_shutter_time_s"]) == (program, 9000, 8e-6)


def test_the_default_sensor_has_the_real_figures(tmp_path):
    options = {"program": "S0C", "n_files": 1, "nframes": 1, "tail": False}
    truths = [kx.simulate(tmp_path / str(seed), sensor_seed=seed, **options) for seed in range(20)]
    rates, widths = (np.array([truth[name] for truth in truths]) for name in ("rate", "tap_width"))
    assert np.median(rates) == pytest.approx(117, rel=0.02)
    assert rates.mean() == pytest.approx(414, rel=0.1)
    assert 30_000 < rates.max() < 34_001
    assert (rates > 1170).mean() == pytest.approx(0.044, abs=0.005)
    laps = widths.sum(-1)
    assert (laps.mean(), laps.std() / laps.mean()) == pytest.approx((599.35, 0.0117), rel=0.02)
    real_taps = [75.7, 82.6, 68.8, 76.4, 74.9, 74.8, 76.5, 69.5]
    np.testing.assert_allclose(widths.mean(axis=(0, 1, 2)), real_taps, atol=0.15)


def test_pairs_arrive_together_with_their_jitter_and_delays(tmp_path):
    spots = {
        "spot_a": [(1, 1)],
        "spot_b": [(5, 5)],
        "pairs_per_frame": 0.1,
        "efficiency": 1,
        "jitter_s": 200e-12,
    }
    truth = kx.simulate(
        tmp_path, n_files=1, nframes=8000, median_dcr=0, clock_period_s=10e-9, tail=False, **spots
    )
    codes = naive.codes_of((tmp_path / "SIM_ORT1.bin").read_bytes())
    fired = (codes[1, 1] > 0) & (codes[5, 5] > 0)
    assert fired.sum() == truth.pairs_recorded
    delta = 74.9 * (codes[5, 5] - codes[1, 1])[fired]
    peak = delta[abs(delta) < 5000]
    assert len(delta) - len(peak) == truth.pairs_across_edge
    assert peak.mean() == pytest.approx(float(truth.delay[5, 5] - truth.delay[1, 1]), abs=150)
    assert peak.std() == pytest.approx(200 * np.sqrt(2), rel=0.15)


def test_a_seed_repeats_and_bad_options_are_named(tmp_path):
    first, again, other = (
        kx.simulate(tmp_path / name, nframes=20, tail=False, seed=seed)
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert first.equals(again)
    assert not first.hits.equals(other.hits)
    with pytest.raises(kx.KelpieError, match="shutter_s is 200"):
        kx.simulate(tmp_path, shutter_s=200)
