import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests.support.timing_data import reloaded

CELLS = {0: (0, 0), 1: (0, 1), 2: (1, 1), 3: (1, 0)}
PROGRAMS = ["S0C", "S1C", "S2C", "S3C", "S0T", "S1T", "ORC", "coincS0S1", "ORS0S1", "coincS0S3", "ORS0S3"]


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spads")
    options = {"n_files": 1, "nframes": 300, "median_dcr": 5000, "crosstalk": 0.1, "tail": False}
    hits = {program: kx.simulate(folder, program=program, **options).hits.values for program in PROGRAMS}
    return {program: kx.open_run(folder, program=program) for program in PROGRAMS}, hits


def cells(sensor, spad):
    return sensor.values[CELLS[spad][0] :: 2, CELLS[spad][1] :: 2]


def test_spads_interleave_clockwise_in_any_order(camera, tmp_path):
    runs, hits = camera
    sensor = kx.full_sensor([reloaded(kx.dcr(runs[f"S{spad}C"]), tmp_path) for spad in (2, 0, 3, 1)])
    for spad in range(4):
        np.testing.assert_allclose(cells(sensor.dcr, spad), hits[f"S{spad}C"] / (300 * 8e-6))
        assert (cells(sensor.spad, spad) == spad).all()
    assert sensor.median_dcr == np.median(sensor.dcr)
    np.testing.assert_array_equal(sensor.hot, sensor.dcr > 10 * np.median(sensor.dcr))
    xr.testing.assert_identical(reloaded(sensor, tmp_path).to_dataset(), sensor)


@pytest.mark.parametrize(("analysis", "name"), [("hitmap", "hits"), ("dcr", "dcr_lower")])
def test_a_missing_spad_or_row_is_nan(camera, tmp_path, analysis, name):
    runs, _ = camera
    first, second = (
        getattr(kx, analysis)(runs["S0T"]),
        getattr(kx, analysis)(runs["S1T"].isel(row=slice(4, None))),
    )
    sensor = reloaded(kx.full_sensor({"one": second, "other": first}), tmp_path)
    np.testing.assert_array_equal(cells(sensor[name], 0), first[name])
    np.testing.assert_array_equal(cells(sensor[name], 1)[4:], second[name])
    assert sensor[name].count() == 32 * (32 + 28)
    assert "S2, S3" in sensor.attrs["notes"]


def test_crosstalk_sits_in_the_partners_cell_and_s0_holds_the_mean(camera, tmp_path):
    runs, hits = camera
    results = [kx.crosstalk(both=runs[f"coincS0S{n}"], either=runs[f"ORS0S{n}"]) for n in (3, 1)]
    sensor = reloaded(kx.full_sensor(results), tmp_path)
    ratios = [hits[f"coincS0S{n}"] / hits[f"ORS0S{n}"] for n in (1, 3)]
    for spad, expected in ((1, ratios[0]), (3, ratios[1]), (0, np.mean(ratios, axis=0)), (2, np.nan)):
        np.testing.assert_allclose(cells(sensor["crosstalk_uncorrected"], spad), expected)
    np.testing.assert_allclose(
        cells(sensor["crosstalk"], 0), (results[0].crosstalk + results[1].crosstalk) / 2
    )
    errors = [result.crosstalk_error.values for result in results]
    np.testing.assert_allclose(cells(sensor["crosstalk_error"], 0), np.hypot(*errors) / 2)


def test_results_that_make_no_map_are_refused(camera):
    runs, _ = camera
    first = kx.hitmap(runs["S0C"])
    others = {
        "no single SPAD": kx.hitmap(runs["ORC"]),
        "second result": first,
        "mix counts and timestamps": kx.hitmap(runs["S1T"]),
        "one analysis": kx.dcr(runs["S1C"]),
        "by file": kx.hitmap(runs["S1C"], by_file=True),
        "bias_voltage_v": kx.hitmap(runs["S1C"].assign_coords(bias_voltage_v=19.0)),
        "lost a dimension": kx.hitmap(runs["S1C"]).isel(row=0),
    }
    for message, other in others.items():
        with pytest.raises(kx.KelpieError, match=message):
            kx.full_sensor([first, other])
    for results in ([], first):
        with pytest.raises(kx.KelpieError, match="full_sensor needs"):
            kx.full_sensor(results)


def test_any_maps_interleave_and_other_figures_stay_with_their_spad(camera, tmp_path):
    runs, _ = camera
    parts = {spad: kx.afterpulsing(runs[f"S{spad}C"]) for spad in (3, 0, 2)}
    sensor = kx.full_sensor(list(parts.values()))
    for spad, part in parts.items():
        np.testing.assert_array_equal(cells(sensor.probability, spad), part.probability)
        np.testing.assert_array_equal(cells(sensor.own_products[2], spad), part.own_products[2])
        assert sensor.pooled_probability.sel(of_spad=spad) == part.pooled_probability
    assert np.isnan(cells(sensor.probability, 1)).all()
    assert "no result for S1" in sensor.notes
    kx.save(tmp_path / "sensor.h5", {"sensor": sensor})
    xr.testing.assert_equal(kx.load(tmp_path / "sensor.h5")["sensor"].to_dataset(), sensor)
    assert kx.plot(sensor.probability).axes[0].images[0].get_array().shape == (64, 64)


def test_a_users_own_maps_interleave_by_their_program_or_their_key(camera):
    runs, hits = camera
    own = {f"s{spad}": runs[f"S{spad}C"].photon_counts.sum("frame") for spad in range(4)}
    bare = {key: each.reset_coords(drop=True) for key, each in own.items()}
    for results in (list(own.values()), bare):
        sensor = kx.full_sensor(results)
        for spad in range(4):
            np.testing.assert_array_equal(cells(sensor.photon_counts, spad), hits[f"S{spad}C"])
    with pytest.raises(kx.KelpieError, match="names no single SPAD"):
        kx.full_sensor(list(bare.values()))
    with pytest.raises(kx.KelpieError, match="needs maps"):
        kx.full_sensor([each.sum("row") for each in own.values()])


def test_the_fits_of_a_scan_interleave(tmp_path):
    small = {"n_files": 1, "nframes": 100, "tail": False, "median_dcr": 1e5, "hot_fraction": 0}
    for program in ("S0C", "S2C"):
        for celsius in (0, 10, 20):
            kx.simulate(
                tmp_path / "raw", program=program, prefix=f"{celsius}C", temperature_c=celsius, **small
            )
    recipe = {"defaults": {"scan_from_name": "{temperature_c}C", "analyses": ["dcr"]}}
    kx.reprocess(tmp_path / "raw", out=tmp_path / "out", recipe=recipe)
    scans = [kx.load_scan(tmp_path / "out", "dcr", by="temperature_c", match=f"*{p}") for p in ("S0C", "S2C")]
    both = kx.load_scan(tmp_path / "out", "dcr", by=["program", "temperature_c"])
    *fits, fit = (kx.fit_scan(each, "dcr", "arrhenius", along="temperature_c") for each in (*scans, both))
    for sensor in (kx.full_sensor(fits), kx.full_sensor(fit)):
        np.testing.assert_allclose(cells(sensor.activation_energy, 2), fits[1].activation_energy, rtol=1e-4)
        assert np.nanmean(sensor.activation_energy) == pytest.approx(0.6, rel=0.03)
        assert sensor["data"].sizes == {"temperature_c": 3, "row": 64, "col": 64}
