"""Each measurement tests what it relies on in its own read, and says why a value is NaN."""

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._schema.reasons import reasons_of
from tests.support import recordings

A, B = [(8, 8), (8, 9)], [(22, 22)]
TIMED = {
    "coincidences": lambda run: kx.coincidences(run, A, B).compute().residual,
    "fit_peak": lambda run: kx.fit_peak(kx.coincidences(run, A, B)).n_coincidences,
    "pair_statistics": lambda run: kx.pair_statistics(run, A, B).pair_rate,
    "g2": lambda run: kx.g2(run, A, B).compute().g2_zero,
    "gated dcr": lambda run: kx.dcr(kx.gate(run, 0, 15e-9)).compute().mean_dcr,
}


def opened(folder, program, values, clock_period_s=1e-7, **recorded):
    return kx.open_run(recordings.write(folder, program, values, **recorded), clock_period_s=clock_period_s)


def topics(result):
    return [line.partition(":")[0] for line in reasons_of(result)]


@pytest.fixture
def codes():
    return recordings.codes(np.random.default_rng(0), 1500, 0.05)


@pytest.mark.parametrize("name", TIMED)
def test_times_that_mean_nothing_give_no_number(tmp_path, codes, name):
    assert TIMED[name](opened(tmp_path / "sound", "ORT", codes)).notnull().all()
    stuck = opened(tmp_path / "stuck", "ORT", (codes > 0) * (100 + codes % 3))
    wrong_clock = kx.open_run(tmp_path / "sound", clock_period_s=20e-9)
    for run in (stuck, wrong_clock):
        assert TIMED[name](run).isnull().all()


@pytest.mark.parametrize("topic", ["tdc_stuck", "clock"])
def test_a_fault_that_begins_in_a_later_file_is_found(tmp_path, codes, topic):
    later = (codes > 0) * (100 + codes % 3 if topic == "tdc_stuck" else 1 + codes % 267)
    run = kx.open_run(recordings.write(tmp_path, "ORT", codes, codes[::-1], later), clock_period_s=1e-7)
    gated = kx.gate(run, 0, 15e-9)
    assert topics(kx.dcr(gated)) == [topic]
    assert topics(kx.dcr(gated.isel(frame=slice(3000)))) == []


@pytest.mark.parametrize("topic", ["tdc_stuck", "clock"])
def test_a_fault_in_any_one_file_is_found(tmp_path, codes, topic):
    files = list(codes[:1400].reshape(7, 200, 1024))
    files[5] = (files[5] > 0) * (100 + files[5] % 3 if topic == "tdc_stuck" else 1 + files[5] % 267)
    run = kx.open_run(recordings.write(tmp_path, "ORT", *files), clock_period_s=1e-7)
    assert topics(kx.coincidences(run, A, B)) == [topic]
    assert topics(kx.coincidences(run.isel(frame=slice(1000)), A, B)) == []


def test_a_stuck_tdc_is_not_taken_for_another_clock(tmp_path, codes):
    stuck = opened(tmp_path, "ORT", (codes > 0) * (600 + codes % 3))
    for result in (kx.arrival_histogram(stuck.isel(row=[8])), kx.coincidences(stuck, A, B, wrap=True)):
        assert topics(result) == ["tdc_stuck"]


def test_a_stuck_pixel_spoils_only_what_takes_its_times(tmp_path, codes):
    codes[::3, 32 * 22 + 22], codes[1::3, 32 * 22 + 22], codes[2::3, 32 * 22 + 22] = 700, 0, 0
    run = opened(tmp_path, "ORT", codes)
    results = kx.analyse(run, ["dcr", "coincidences"], a=A, b=B).compute()
    (reason,) = reasons_of(results["coincidences"])
    assert reason.startswith("tdc_stuck")
    assert "(22, 22)" in reason
    assert results["coincidences"].counts.sum() > 0
    assert topics(results["dcr"]) == topics(kx.coincidences(run, A, [(22, 23)])) == []


def test_a_fault_is_read_from_a_lazy_saved_or_pooled_result(tmp_path, codes):
    sound = kx.coincidences(opened(tmp_path / "sound", "ORT", codes), A, B)
    stuck = kx.coincidences(opened(tmp_path / "stuck", "ORT", (codes > 0) * (600 + codes % 3)), A, B)
    assert stuck.nan_reason.chunks
    kx.save(tmp_path / "stuck.h5", stuck)
    loaded = kx.load(tmp_path / "stuck.h5")["coincidences"]
    for result in (stuck, loaded, kx.pool([sound, loaded]), kx.rebin(stuck, bin_s=1e-9)):
        assert topics(result) == ["tdc_stuck"]
        assert result.residual.isnull().all()


def test_values_of_another_program_give_no_rate_and_no_time(tmp_path, codes):
    recordings.write(tmp_path / "times", "S0T", recordings.codes(np.random.default_rng(1), 500, 0.003))
    recordings.write(tmp_path / "counts", "S0C", recordings.counts(np.random.default_rng(1), 500, 0.05))
    as_counts = kx.open_run(tmp_path / "times", read_as="S0C")
    for ds in (as_counts, as_counts.compute()):
        result = kx.dcr(ds).compute()
        assert topics(result) == ["program"]
        assert np.isnan(result.median_dcr)
        assert result.hits.sum() > 0
    assert topics(kx.coincidences(kx.open_run(tmp_path / "counts", read_as="S0T"), A, B)) == ["program"]


def test_a_synthetic_readout_gives_no_rate_also_as_an_input(tmp_path, codes):
    counts = recordings.counts(np.random.default_rng(1), 300, 0.05)
    with pytest.warns(kx.KelpieWarning, match="synthetic"):
        either, dark = (
            opened(tmp_path / program, program, values, chip_config=6)
            for program, values in (("ORS0S1", counts), ("ORT", codes))
        )
    talk = kx.crosstalk(both=opened(tmp_path / "both", "coincS0S1", counts // 2), either=either).compute()
    pairs = kx.pair_statistics(opened(tmp_path / "lit", "ORT", codes[::-1]), A, B, dark=dark)
    for result, name in ((talk, "pooled_crosstalk"), (pairs, "pair_rate"), (kx.dcr(dark.compute()), "dcr")):
        assert "readout" in topics(result)
        assert result[name].isnull().all()


def test_a_saturated_counter_gives_only_bounds(tmp_path):
    counts = recordings.counts(np.random.default_rng(1), 50, 1)
    counts[:, 33] = 1700
    run = opened(tmp_path / "either", "ORS0S1", counts)
    results = kx.analyse(run, ["hitmap", "dcr"]).compute()
    for name, rate in (("hitmap", "rate"), ("dcr", "dcr")):
        assert np.argwhere(results[name][rate].isnull().values).tolist() == [[1, 1]]
        assert "(1, 1)" in results[name].nan_reason.item()
    dcr = results["dcr"]
    assert 500 / 8e-6 < dcr.dcr_lower[1, 1] < 511 / 8e-6
    assert dcr.hot[1, 1]
    assert np.isnan(dcr.mean_dcr)
    assert dcr.mean_dcr_lower == pytest.approx((1023 + 511) / 1024 / 8e-6, rel=0.02)
    assert dcr.median_dcr == pytest.approx(1 / 8e-6, rel=0.03)
    talk = kx.crosstalk(both=opened(tmp_path / "both", "coincS0S1", counts // 3), either=run).compute()
    assert np.argwhere(talk.crosstalk.isnull().values).tolist() == [[1, 1]]
    assert topics(kx.joint_distribution(run.isel(row=slice(4), col=slice(4)))) == ["saturation"]


def test_the_reason_hinders_no_arithmetic_and_starts_no_read(tmp_path, codes):
    first, second = (kx.hitmap(opened(tmp_path / name, "ORT", codes)) for name in "ab")
    (tmp_path / "b/a_ORT1.bin").unlink()
    assert (first.rate - second.rate).chunks
    result = first.compute()
    assert (result - result).where(result.hits > 0).mean().hits == 0
