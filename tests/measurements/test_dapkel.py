"""dapkel 0.3.0 as the oracle."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import kelpiex as kx

dapkel = pytest.importorskip("dapkel")
from dapkel.functions import (  # noqa: E402
    crosstalk_analysis,
    dcr_analysis,
    delta_t,
    hitmap_analysis,
    tdc_calibration,
    unpack,
)

NFRAMES = 600


def files(folder):
    return sorted(str(path) for path in folder.glob("*.bin"))


def test_decoding_is_bit_for_bit_on_random_bytes(tmp_path):
    path = tmp_path / "data1.bin"
    path.write_bytes(b"\0" + np.random.default_rng(1).bytes(2048 * NFRAMES - 1))
    times, counts = unpack.unpack(str(path), NFRAMES)
    ours = kx.unpack(str(path), NFRAMES)
    np.testing.assert_array_equal(ours[0], times, strict=True)
    np.testing.assert_array_equal(ours[1], counts, strict=True)
    ds = kx.open_run(path, nframes=NFRAMES)
    np.testing.assert_array_equal(ds.time_series, times)
    np.testing.assert_array_equal(ds.photon_counts, counts)


@pytest.mark.parametrize(("program", "mode"), [("ORT", "timestamp"), ("S0C", "count")])
def test_hitmap_and_dcr(tmp_path, program, mode):
    kx.simulate(tmp_path, program=program, nframes=NFRAMES, light=0.05, shutter_s=2e-6, tail=False)
    ds = kx.open_run(tmp_path)
    hits = hitmap_analysis.compute_hitmap(str(tmp_path), NFRAMES, mode=mode, tag=program)
    np.testing.assert_array_equal(kx.hitmap(ds).hits, hits)
    rate = dcr_analysis.compute_dcr_32(
        str(tmp_path), NFRAMES, tag=program, mode=mode, open_shutter_time_s=2e-6
    )
    ours = kx.dcr(ds).compute()
    np.testing.assert_allclose(ours.dcr_uncorrected, rate, rtol=1e-12)
    if mode == "timestamp":
        rate = dcr_analysis.compute_dcr_32(
            str(tmp_path), NFRAMES, tag=program, mode=mode, open_shutter_time_s=2e-6, pileup_correct=True
        )
    np.testing.assert_allclose(ours.dcr, rate, rtol=1e-9)


def test_crosstalk(tmp_path):
    for program in ("coincS0S1", "ORS0S1"):
        kx.simulate(tmp_path, prefix="CT", program=program, nframes=NFRAMES, light=0.2, tail=False)
    ratio, both, either, _ = crosstalk_analysis.compute_crosstalk(str(tmp_path), NFRAMES)
    ours = kx.crosstalk(
        both=kx.open_run(tmp_path, program="coincS0S1"), either=kx.open_run(tmp_path, program="ORS0S1")
    ).compute()
    np.testing.assert_array_equal(ours.both_hits, both)
    np.testing.assert_array_equal(ours.either_hits, either)
    np.testing.assert_allclose(ours.crosstalk_uncorrected, ratio, rtol=1e-12)


def test_code_histogram(tmp_path):
    kx.simulate(tmp_path, nframes=NFRAMES, light=0.2, tail=False)
    counts = tdc_calibration.compute_code_histogram(files(tmp_path), nframes=NFRAMES, n_codes=1450)
    np.testing.assert_array_equal(kx.code_histogram(kx.open_run(tmp_path), max_code=1449).code_counts, counts)


@pytest.mark.parametrize(("pairing", "mode"), [("all", "all_pairs"), ("one_to_one", "1v1")])
def test_coincidences_at_every_lag(tmp_path, pairing, mode):
    a, b = [(8, 8), (9, 8)], [(21, 23), (22, 21)]
    kx.simulate(tmp_path, nframes=NFRAMES, light=0.2, pairs_per_frame=3, tail=False)
    ours = kx.coincidences(kx.open_run(tmp_path), a, b, pairing=pairing, window_s=90e-9).compute()
    saved = delta_t.calculate_and_save_delta_counts(
        str(tmp_path),
        [a, b],
        nframes=NFRAMES,
        open_shutter_time_s=100e-9,
        mode=mode,
        apply_TDC_calibration=False,
        subtract_background=True,
    )
    counts, centres, _ = delta_t.load_delta_counts(counts_path=saved, pool=False)
    zero, half = int(np.argmin(abs(centres))), ours.sizes["delta"] // 2
    assert ours.counts.sum() > 1000
    np.testing.assert_array_equal(ours.counts, counts[..., zero - half : zero + half + 1])


def test_the_manual_maps_every_public_call():
    page = (Path(__file__).parents[2] / "docs/from-dapkel.md").read_text(encoding="utf-8")
    modules = [getattr(dapkel.functions, name) for name in dapkel.functions.__all__]
    calls = [name for each in modules for name in each.__all__ if inspect.isfunction(getattr(each, name))]
    assert len(calls) > 50
    assert [name for name in calls if "plot_" not in name and f"`{name}`" not in page] == []
