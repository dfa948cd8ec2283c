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
    assert (
        json.loads((tmp_path / "hot.json").read_text("utf-8"))["masks"]["32x32"] == np.argwhere(hot).tolist()
    )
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
    ratio = float(kept.both_hits / kept.either_hits)
    assert float(masked.pooled_crosstalk_uncorrected) == pytest.approx(ratio)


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


@pytest.mark.parametrize("n_hot", [0, 1, 2, 3])
def test_rows_and_columns_are_never_read_as_pixels(dark, tmp_path, n_hot):
    pixels = [(3, 20), (7, 25), (9, 1)][:n_hot]
    hot = np.zeros((32, 32), bool)
    for pixel in pixels:
        hot[pixel] = True
    kx.simulate(tmp_path, nframes=10, tail=False)
    for use in (
        lambda given: kx.mask_pixels(dark[0], given),
        lambda given: kx.save_mask(tmp_path / "mask.json", given),
        lambda given: kx.coincidences(kx.open_run(tmp_path), a=[(0, 0)], b=given),
        lambda given: kx.simulate(tmp_path / "spots", spot_a=given),
    ):
        for given in (
            np.where(hot),
            list(np.where(hot)),
            np.unravel_index(np.flatnonzero(hot), hot.shape),
            [range(2), range(4, 6)],
        ):
            with pytest.raises(kx.KelpieError, match=r"np\.argwhere"):
                use(given)
    for given in (
        pixels,
        tuple(pixels),
        np.argwhere(hot),
        np.argwhere(hot).tolist(),
        *[list(np.argwhere(hot))] * (len(pixels) != 2),
        zip(*np.where(hot), strict=True),
    ):
        np.testing.assert_array_equal(kx.mask_pixels(dark[0], given).masked, hot)


def test_saving_over_a_mask_keeps_the_rest_of_it(tmp_path):
    path = tmp_path / "D0_M0.json"
    before = {
        "daughterboard": "D0",
        "motherboard": "M0",
        "by": "µ",
        "masks": {"32X32": BAD, "64x64": [[63, 1]]},
    }
    path.write_text(json.dumps(before), encoding="utf-16")
    kx.save_mask(path, [(1, 2)], motherboard="M1", overwrite=True)
    masks = {"32x32": [[1, 2]], "64x64": [[63, 1]]}
    assert json.loads(path.read_text("utf-8")) == before | {"motherboard": "M1", "masks": masks}
    path.write_text("{")
    kx.save_mask(path, [(1, 2)], overwrite=True)
    assert json.loads(path.read_text("utf-8"))["masks"] == {"32x32": [[1, 2]], "64x64": []}


def test_every_mask_given_to_check_counts(tmp_path, cli):
    counts = np.ones((32, 32, 200), int)
    counts[3, 4] = counts[31, 0] = 511
    words = counts[:, 0::2] << 19 | counts[:, 1::2] << 5
    lines = words.reshape(32, 8, 2, 200).transpose(3, 0, 2, 1)
    (tmp_path / "x_S0C1.bin").write_bytes(lines.astype(">u4").tobytes())
    flags = []
    for number, pixel in enumerate(BAD):
        kx.save_mask(tmp_path / f"{number}.json", [pixel])
        flags += ["--mask", tmp_path / f"{number}.json"]

    def saturation(*flags):
        checks = json.loads(cli("check", tmp_path, "--json", *flags).stdout)[0]["checks"]
        return next(check["verdict"] for check in checks if check["check"] == "saturation")

    assert "pass" not in (saturation(*flags[:2]), saturation(*flags[2:]))
    assert saturation(*flags) == "pass"


@pytest.mark.parametrize("cols", [[31, 32], [-1, 0]])
def test_pixels_beyond_the_sensor_are_refused(cols):
    frames = xr.Dataset({"photon_counts": (("row", "col", "frame"), np.ones((2, 2, 3), int))}, {"col": cols})
    with pytest.raises(kx.KelpieError, match="from 0 to 31"):
        kx.mask_pixels(frames, [(0, 31)])
