import json

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx

BAD = [(3, 4), (31, 0)]


@pytest.fixture(scope="module")
def dark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dark")
    truth = kx.simulate(folder, program="S0C", nframes=20_000, tail=False)
    return kx.open_run(folder), truth


def test_json_list_and_array_mark_the_same_pixels(dark, tmp_path):
    document = {"daughterboard": "D0", "motherboard": "M0", "masks": {"32x32": BAD, "64x64": []}}
    (tmp_path / "mask.json").write_text(json.dumps(document), encoding="utf-8-sig")
    array = np.zeros((32, 32), bool)
    array[3, 4] = array[31, 0] = True
    for bad in (tmp_path / "mask.json", BAD, set(BAD), np.array(BAD), array, array.tolist()):
        np.testing.assert_array_equal(kx.mask_pixels(dark[0], bad).masked, array)
    np.testing.assert_array_equal(kx.mask_pixels(kx.mask_pixels(dark[0], BAD[:1]), BAD[1:]).masked, array)


def test_a_mask_adds_to_the_differing_masks_of_joined_runs(dark):
    halves = dark[0].isel(frame=slice(10)), dark[0].isel(frame=slice(10, 20))
    joined = xr.concat(
        map(kx.mask_pixels, halves, (BAD[:1], BAD[1:])), "frame", coords="different", compat="equals"
    )
    hits = kx.dcr(kx.mask_pixels(joined, [(0, 0)])).dcr
    assert np.argwhere(hits.isnull().values).tolist() == [[0, 0], [3, 4], [31, 0]]


def test_hot_pixels_saved_as_a_mask_leave_every_statistic(dark, tmp_path):
    ds, truth = dark
    hot = (truth.hits > 10 * truth.hits.median()).values
    kx.save_mask(tmp_path / "hot.json", kx.dcr(ds), daughterboard="D0", motherboard="M0")
    assert json.loads((tmp_path / "hot.json").read_text())["masks"]["32x32"] == np.argwhere(hot).tolist()
    result = kx.dcr(kx.mask_pixels(ds, tmp_path / "hot.json")).compute()
    rates = truth.hits.values[~hot] / (40_000 * 8e-6)
    assert (result.mean_dcr, result.median_dcr) == pytest.approx((rates.mean(), np.median(rates)))
    for name in ("dcr", "dcr_error", "dcr_lower", "dcr_upper"):
        np.testing.assert_array_equal(result[name].isnull(), hot)
    assert not result.hot.values[hot].any()


def test_a_mask_on_one_crosstalk_run_masks_the_ratio(tmp_path):
    for program in ("coincS0S1", "ORS0S1"):
        kx.simulate(tmp_path, program=program, nframes=200, light=0.3, hot_fraction=0, tail=False)
    both, either = (kx.open_run(tmp_path, program=program) for program in ("coincS0S1", "ORS0S1"))
    whole = kx.crosstalk(both=both, either=either).compute()
    masked = kx.crosstalk(both=kx.mask_pixels(both, BAD), either=either).compute()
    assert np.argwhere(masked.crosstalk.isnull().values).tolist() == [list(pixel) for pixel in BAD]
    kept = whole.where(~masked.masked).sum()
    assert float(masked.pooled_crosstalk) == pytest.approx(float(kept.both_hits / kept.either_hits))


def test_a_64x64_list_is_not_guessed_at(dark, tmp_path):
    (tmp_path / "mask.json").write_text(json.dumps({"masks": {"32x32": BAD, "64x64": [[1, 1]]}}))
    with pytest.warns(kx.KelpieWarning, match="64x64"):
        assert "64x64" in kx.hitmap(kx.mask_pixels(dark[0], tmp_path / "mask.json")).attrs["notes"]
    (tmp_path / "mask.json").write_text(json.dumps({"masks": {"64x64": [[1, 1]]}}))
    with pytest.raises(kx.KelpieError, match=r"mask.json has no list"):
        kx.mask_pixels(dark[0], tmp_path / "mask.json")


@pytest.mark.parametrize(
    "bad",
    [
        [(32, 0)],
        [(1.5, 2)],
        np.zeros((64, 64), bool),
        xr.DataArray(np.zeros((64, 64), bool), dims=("row", "col")),
        np.ones((32, 32), int),
        "none.json",
        None,
    ],
)
def test_masks_that_cannot_be_meant(dark, bad):
    with pytest.raises(kx.KelpieError, match="mask"):
        kx.mask_pixels(dark[0], bad)
