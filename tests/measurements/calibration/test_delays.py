import numpy as np
import pytest

import kelpiex as kx
from tests.support.timing_data import reloaded

A = [(8, 8), (8, 9), (9, 8), (9, 9)]
B = [(21, 21), (21, 22), (22, 21), (22, 22)]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Three runs of one sensor: for the taps, for the delays, and one that neither sees."""
    folder = tmp_path_factory.mktemp("chain")
    runs = []
    for prefix, nframes, rate, efficiency in (
        ("TDC", 50_000, 40, 0.05),
        ("DELAY", 20_000, 1, 0.5),
        ("NEW", 20_000, 1, 0.5),
    ):
        sizes = {"prefix": prefix, "n_files": 1, "nframes": nframes, "tail": False}
        light = {"pairs_per_frame": rate, "efficiency": efficiency, "spot_a": A, "spot_b": B}
        truth = kx.simulate(folder, order="linear", jitter_s=40e-12, delay_rms_s=300e-12, **sizes, **light)
        runs.append(kx.open_run(folder, prefix=prefix, clock_period_s=100e-9))
    return kx.calibrate_tdc(runs[0], order="linear"), *runs, truth


def histogram(run, calibration, a=A, b=B, **options):
    return kx.coincidences(run, a, b, calibration=calibration, window_s=10e-9, **options).compute()


@pytest.mark.slow
def test_the_chain_narrows_the_peak_of_unseen_files_under_75_ps(chain, tmp_path):
    taps, tdc_run, delay_run, unseen, _ = chain
    with_delays = reloaded(kx.calibrate_delays(histogram(delay_run, taps), taps), tmp_path)
    steps = [kx.fit_peak(histogram(unseen, calibration)) for calibration in (None, taps, with_delays)]
    assert steps[0].sigma > steps[1].sigma > 200
    assert 60 < steps[2].sigma < 75
    assert abs(steps[2].centre) < 5

    wrong_order = kx.calibrate_tdc(tdc_run, order="reference")
    wrong_order = kx.calibrate_delays(histogram(delay_run, wrong_order), wrong_order)
    assert kx.fit_peak(histogram(unseen, wrong_order)).sigma > 150


def test_delays_are_the_true_ones_less_their_mean(chain, tmp_path):
    _, _, run, _, truth = chain
    np.save(tmp_path / "true.npy", truth.tap_width)
    taps = kx.load_calibration(tmp_path / "true.npy", order="linear")
    result = kx.calibrate_delays(reloaded(kx.fit_peak(histogram(run, taps), per_pair=True), tmp_path), taps)
    lit = tuple(np.transpose(A + B))
    expected = truth.delay.values[lit] - truth.delay.values[lit].mean()
    assert (abs(result.delay.values[lit] - expected) < 4 * result.delay_error.values[lit]).all()
    assert (result.delay_error.values[lit] < 4).all()
    assert [tuple(pixel) for pixel in np.argwhere(result.delay_group.values == 0)] == A + B
    assert result.delay.count() == 8
    np.testing.assert_allclose(
        (taps.code_time - result.code_time)[..., 500], result.delay.fillna(0), atol=1e-9
    )
    assert "absorbed" in result.notes

    again = kx.calibrate_delays(histogram(run, result), result)
    np.testing.assert_allclose(again.delay, result.delay, atol=2)


def test_pairs_that_do_not_connect_are_separate_groups(chain):
    taps, _, run, _, _ = chain
    result = kx.calibrate_delays(histogram(run, taps, pairing="one_to_one"), taps)
    groups = result.delay_group.values
    assert [groups[a] for a in A] == [groups[b] for b in B] == [0, 1, 2, 3]
    assert "4 separate sets" in result.notes
    with pytest.raises(kx.KelpieError, match="Average first"):
        kx.average_calibrations([result, taps])


def test_what_cannot_give_delays_is_refused(chain):
    taps, _, run, _, _ = chain
    with pytest.raises(kx.KelpieError, match="not made with this calibration"):
        kx.calibrate_delays(histogram(run, None), taps)
    with pytest.raises(kx.KelpieError, match="per_pair=True"):
        kx.calibrate_delays(kx.fit_peak(histogram(run, taps)), taps)
    with pytest.raises(kx.KelpieError, match="no pair has"):
        kx.calibrate_delays(histogram(run, taps, A[:2], A[2:]), taps)
