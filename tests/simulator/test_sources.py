"""Each kind of simulated light, read by naive code, has the statistics that its keywords ask for."""

import hashlib

import numpy as np
import pytest

import kelpiex as kx
from tests import naive

QUIET = {"n_files": 1, "nframes": 2000, "tail": False, "median_dcr": 0, "delay_rms_s": 0, "jitter_s": 0}
TWO_PIXELS = {"spot_a": [(0, 0)], "spot_b": [(0, 1)]}


@pytest.fixture
def simulated(tmp_path):
    """Gives the times in ns (NaN for no hit) or the counts, as (row, col, frame), and the truth."""

    def run(program="ORT", **options):
        truth = kx.simulate(tmp_path, program=program, **QUIET | options)
        data = (tmp_path / f"SIM_{program}1.bin").read_bytes()
        if program == "ORC":
            return naive.counts_of(data), truth
        codes = naive.codes_of(data)
        np.testing.assert_array_equal(truth.hits, (codes > 0).sum(-1))
        code_ns = truth.tap_width.mean("tap").values[..., None] / 1000
        return np.where(codes > 0, (codes - 0.5) * code_ns, np.nan), truth

    return run


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        (
            {"light": 0.01, "pairs_per_frame": 2, "neighbour_crosstalk": 0.01}
            | {"idle_frames": 3, "order": "linear"},
            "0cabc71a5cb60ba0",
        ),
        ({"program": "coincS0S1", "light": 0.5}, "87bd87b9cbfd7f10"),
    ],
)
def test_a_seed_gives_the_bytes_of_the_first_release(tmp_path, options, digest):
    kx.simulate(tmp_path, nframes=200, tail=False, seed=3, **options)
    data = b"".join(path.read_bytes() for path in sorted(tmp_path.glob("*.bin")))
    assert hashlib.sha256(data).hexdigest()[:16] == digest


def test_a_locked_laser_with_two_lifetimes(simulated):
    decay_s = np.where(np.arange(32) < 16, 1e-9, 3e-9) * np.ones((32, 1))
    times, truth = simulated(light=0.01, pulse_period_s=50e-9, decay_s=decay_s)
    assert truth.hits.sum() == pytest.approx(0.01 * 1024 * 2000, rel=0.03)
    after = (times - float(truth.pulse_time) / 1000 + 1) % 50 - 1
    assert (np.nanmean(after[:, :16]), np.nanmean(after[:, 16:])) == pytest.approx((1, 3), rel=0.04)


def test_a_free_laser_has_teeth_within_a_frame_only(simulated):
    times, _ = simulated(light=0.01, pulse_period_s=12.5e-9, locked=False)
    phasor = np.exp(2j * np.pi * times / 12.5)
    assert abs(np.nanmean(phasor)) < 0.08
    assert np.mean(abs(np.nansum(phasor, (0, 1))) / np.isfinite(times).sum((0, 1)).clip(1)) > 0.99


def test_pairs_of_a_pulsed_pump(simulated):
    times, truth = simulated(pairs_per_frame=0.1, efficiency=1, pulse_period_s=25e-9, **TWO_PIXELS)
    assert np.nanmax(abs(times[0, :2] % 25 - 5)) < 0.2
    assert np.isfinite(times[0, :2]).all(0).sum() == truth.pairs_recorded == pytest.approx(190, abs=45)


@pytest.mark.parametrize(
    ("options", "g2", "next_frame"),
    [
        ({"coherence_s": 8e-6}, 1 + 2 / 3, 1),  # the mean of the triangle over one coherence time
        ({"coherence_s": 1e-9, "pulse_period_s": 4e-6}, 1.5, 1),  # two modes a frame
        ({"flicker": 0.5}, 1.25, 1),
        ({"flicker": 0.5, "flicker_frames": 5}, 1.25, 1.2),
    ],
)
def test_bunched_light(simulated, options, g2, next_frame):
    counts, _ = simulated("ORC", light=0.01, **options)
    n = counts.sum((0, 1))
    assert n.mean() == pytest.approx(10.24, rel=0.08)
    assert np.mean(n * (n - 1)) / n.mean() ** 2 == pytest.approx(g2, rel=0.05)
    assert np.mean(n[1:] * n[:-1]) / n.mean() ** 2 == pytest.approx(next_frame, rel=0.05)


@pytest.mark.parametrize("options", [{"pulse_period_s": 25e-9, "decay_s": 1e-9}, {"decay_s": 25e-9}])
def test_single_photons_avoid_each_other(simulated, options):
    times, truth = simulated(single_photons_per_frame=1.5, shutter_s=100e-9, **TWO_PIXELS, **options)
    delta = abs(times[0, 1] - times[0, 0])
    assert truth.hits[0, :2].min() > 900
    assert (delta < 3).sum() < 0.25 * (abs(delta - 25) < 3).sum()


def test_bursts_are_where_the_truth_says(simulated):
    times, truth = simulated(bursts=3, light=0.001, idle_frames=5)
    np.testing.assert_array_equal(np.flatnonzero(np.isfinite(times).sum((0, 1)) >= 468), truth.burst_frame)
    assert truth.burst_file.values.tolist() == [0, 0, 0]


@pytest.mark.parametrize(("field", "sign", "narrow"), [("far", 1, "width_sum"), ("near", -1, "width_minus")])
def test_a_beam_of_pairs_has_its_widths(simulated, field, sign, narrow):
    times, truth = simulated(
        pairs_per_frame=0.7, efficiency=1, pair_field=field, beam_width=4, correlation_width=2
    )
    fired = np.isfinite(times)
    _, rows, _ = np.nonzero(fired[..., fired.sum((0, 1)) == 2].transpose(2, 0, 1))
    assert truth[narrow] == 2
    assert (rows.mean(), rows.std()) == pytest.approx((15.5, 4), abs=0.35)
    both = rows[::2] + sign * rows[1::2] - 31 * (sign > 0)
    assert np.sqrt(np.mean(both**2) - 1 / 6) == pytest.approx(2, rel=0.08)


def test_a_mask_stops_photons_of_the_first_arm_only(simulated):
    mask = np.ones((32, 32))
    mask[:16] = 0
    beam = {"pair_field": "far", "beam_width": 1.5, "beam_centres": [(15.5, 7.5), (15.5, 23.5)]}
    _, truth = simulated(pairs_per_frame=0.2, efficiency=1, arm_mask=mask, **beam)
    quarters = truth.hits.values.reshape(2, 16, 2, 16).sum((1, 3))
    assert quarters[0, 0] == 0
    assert quarters.ravel()[1:] == pytest.approx(200, abs=45)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pulse_period_s": 1e-8}, "Nothing shines"),
        ({"light": 1, "decay_s": 1e-9}, "needs a laser"),
        ({"light": np.ones(5)}, r"light is such an array.*\(32, 32\)"),
        ({"light": -1}, "light is -1"),
        ({"single_photons_per_frame": 9, "pulse_period_s": 1e-6}, "at most one photon"),
        ({"pair_field": "middle"}, "pair_field is 'middle'"),
        ({"bursts": 11, "nframes": 10}, "fewer frames than bursts"),
    ],
)
def test_contradictions_are_named_before_anything_is_written(tmp_path, options, cause):
    with pytest.raises(kx.KelpieError, match=cause):
        kx.simulate(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_flags(cli, tmp_path):
    flags = "--files 1 --nframes 50 --light 0.01 --pulse-period 80MHz --free-running --decay 2ns --bursts 1"
    assert cli("simulate", tmp_path / "a", *flags.split()).exit_code == 0
    options = {"light": 0.01, "pulse_period_s": 1 / 80e6, "locked": False, "decay_s": 2e-9, "bursts": 1}
    kx.simulate(tmp_path / "b", n_files=1, nframes=50, **options)
    assert (tmp_path / "a/SIM_ORT1.bin").read_bytes() == (tmp_path / "b/SIM_ORT1.bin").read_bytes()


@pytest.mark.parametrize("source", [{}, {"pulse_period_s": 25e-9}])
def test_polarisers_pass_half_of_the_photons_and_a_fringe_of_the_pairs(tmp_path, source):
    pairs = {"pairs_per_frame": 8, "efficiency": 0.8, "polarisers_deg": (70, 10), "visibility": 0.9}
    options = {"program": "S0C", "n_files": 1, "nframes": 1000, "tail": False, "median_dcr": 0}
    kx.simulate(tmp_path, spot_a=[(1, 1)], spot_b=[(9, 9)], **options, **pairs, **source)
    counts = naive.counts_of((tmp_path / "SIM_S0C1.bin").read_bytes())
    a, b = counts[1, 1], counts[9, 9]
    assert [a.mean(), b.mean()] == pytest.approx([3.2, 3.2], abs=0.2)
    assert np.cov(a, b)[0, 1] == pytest.approx(8 * 0.64 * (1 - 0.9 / 2) / 4, abs=0.3)


def test_dead_time_is_that_of_a_non_paralysable_counter(tmp_path):
    options = {"program": "S0C", "n_files": 1, "nframes": 20, "tail": False, "median_dcr": 0}
    truth = kx.simulate(tmp_path, light=16, shutter_s=8e-6, dead_time_s=5e-7, **options)
    assert float(truth.hits.mean()) / 20 == pytest.approx(16 / (1 + 1), rel=0.01)


def test_afterpulses_blinking_and_gains_are_as_stated(tmp_path):
    """Judged by plain moments of the files' counts."""
    scenes = {
        "afterpulses": {"light": 0.1, "afterpulsing": 0.1, "hot_fraction": 0},
        "blinks": {
            "median_dcr": 5e4,
            "hot_fraction": 0,
            "blinking_fraction": 0.2,
            "blinking_dwell_frames": 50,
        },
        "gains": {"light": 1, "gain_spread": 0.1, "median_dcr": 0},
    }
    truth, counts = {}, {}
    for name, scene in scenes.items():
        truth[name] = kx.simulate(
            tmp_path / name, program="S0C", n_files=1, nframes=1000, tail=False, **scene
        )
        counts[name] = kx.open_run(tmp_path / name).photon_counts.values.astype(float)
    assert counts["afterpulses"].var() / counts["afterpulses"].mean() == pytest.approx(1.1 / 0.9, rel=0.02)
    ratio = counts["blinks"].mean(-1) / (truth["blinks"].rate * 8e-6)
    assert ratio.groupby(truth["blinks"].blinks).mean().values == pytest.approx([1, 3], rel=0.03)
    assert (counts["gains"].mean(-1) - truth["gains"].gain).std() == pytest.approx(1000**-0.5, rel=0.1)
    assert truth["gains"].gain.std() == pytest.approx(0.1, rel=0.1)
