"""What people try without reading the manual: to print and plot a run, and to compare two results."""

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot

import kelpiex as kx
from kelpiex._plot import plot as plot_module
from tests.plot.axes import drawn, line

A, B = [(8, 8)], [(20, 20)]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("raw"), []
    for seed, prefix in enumerate(("ONE", "TWO"), 1):
        light = {"median_dcr": 2000 * seed, "pairs_per_frame": 0.2 * seed, "efficiency": 0.8}
        kx.simulate(folder, prefix=prefix, nframes=600, tail=False, spot_a=A, spot_b=B, seed=seed, **light)
        found.append(kx.open_run(folder, prefix=prefix, clock_period_s=100e-9))
    return found


@pytest.fixture(scope="module")
def rates(runs):
    return [kx.dcr(run).compute() for run in runs]


def test_a_run_shows_its_settings_files_and_notes(runs):
    for run in (runs[0], kx.mask_pixels(runs[0], A)):
        lines = [" ".join(each.split()) for each in repr(run).splitlines()]
        for start in ("program object 8B 'ORT'", "shutter_s float64 8B 8e-06", "clock_period_s", "notes:"):
            assert any(each.startswith(start) for each in lines), start
        assert "opened: 2 files with 1,200 frames" in lines


def test_a_run_is_plotted_as_its_hitmap_and_a_long_one_says_how_much_of_it(runs, monkeypatch):
    hits = (runs[0].time_series > 0).values
    ax = drawn(runs[0], log=False)
    np.testing.assert_array_equal(ax.images[0].get_array(), hits.sum(axis=2))
    assert "first" not in ax.texts[0].get_text()
    monkeypatch.setattr(plot_module, "_MOST_FRAMES", 700)
    ax = drawn(runs[0].time_series, log=False)
    np.testing.assert_array_equal(ax.images[0].get_array(), hits[..., :700].sum(axis=2))
    assert "only the first 700 of 1,200 frames" in ax.texts[0].get_text()


@pytest.mark.parametrize("log", [False, True])
def test_maps_stand_side_by_side_on_one_scale(rates, log):
    figure = kx.plot({"before": rates[0], "$after": rates[1]}, log=log)
    figure.canvas.draw()
    images = [ax.images[0] for ax in figure.axes if ax.images]
    assert [image.axes.get_title().split(": ")[1] for image in images] == ["before", r"\$after"]
    assert images[0].get_clim() == images[1].get_clim()
    assert images[0].get_clim()[1] == max(float(each.dcr.max()) for each in rates)
    assert len(figure.axes) == 4
    for image, result in zip(images, rates, strict=True):
        lit = result.dcr.values > 0
        np.testing.assert_array_equal(image.get_array()[lit], result.dcr.values[lit])


def test_curves_are_overlaid_in_bins_of_one_width(runs):
    results = {
        "_narrow": kx.coincidences(runs[0], A, B, window_s=10e-9).compute(),
        "wide": kx.coincidences(runs[1], A, B).compute(),
    }
    ax = drawn(results, view="window")
    assert [text.get_text() for text in ax.get_legend().texts][:2] == ["_narrow", "wide"]
    (narrow, _), (wide, counts) = line(ax, "_narrow"), line(ax, "wide")
    assert np.diff(narrow)[0] == pytest.approx(np.diff(wide)[0])
    assert counts.sum() == pytest.approx(int(results["wide"].counts.sel(lag=0).sum()), abs=3)


def test_unlike_curves_get_axes_of_their_own(rates):
    figure = kx.plot({"rows": rates[0].hits.sum("col"), "columns": rates[0].hits.sum("row")})
    assert [ax.get_xlabel() for ax in figure.axes] == ["row [pixel]", "column [pixel]"]


@pytest.mark.parametrize("given", [3, [1, 2], {"a": None}, np.ones(3)])
def test_an_error_speaks_of_files_only_if_it_got_one(given):
    with pytest.raises(kx.KelpieError, match="Expected a result") as error:
        kx.plot(given)
    assert "file" not in str(error.value)
    with pytest.raises(kx.KelpieError, match=r"Read a file with kx\.load"):
        kx.plot("results.h5")


def test_a_difference_has_true_errors_and_labels_and_is_no_measurement(runs, rates, tmp_path):
    one, two = rates
    change = (kx.dcr(runs[1]) - kx.dcr(runs[0])).compute()
    np.testing.assert_allclose(change.dcr, two.dcr.values - one.dcr.values)
    np.testing.assert_allclose(change.dcr_error**2, two.dcr_error.values**2 + one.dcr_error.values**2)
    assert change.dcr.attrs == {"long_name": "difference of dark count rate", "units": "1/s"}
    assert not {"hot", "dcr_lower", "file_path"} & set(change.variables)
    assert "analysis" not in change.attrs
    ax = drawn(change, log=False)
    assert ax.get_title().split() == "Difference of dark count rate: TWO_ORT - ONE_ORT".split()  # noqa: SIM905
    np.testing.assert_allclose(ax.images[0].get_array(), change.dcr)
    kx.save(tmp_path / "change.h5", change)
    assert list(kx.load(tmp_path / "change.h5")) == ["result"]
    with pytest.raises(kx.KelpieError, match="difference of two results, which is no measurement"):
        kx.pool([change, change])


def test_a_ratio_has_no_unit_and_shared_frames_leave_no_error(runs, rates):
    one, two = rates
    ratio = two / one
    assert "units" not in ratio.dcr.attrs
    relative = np.hypot(*(each.dcr_error / each.dcr for each in rates))
    assert float((ratio.dcr_error / ratio.dcr)[8, 8]) == pytest.approx(float(relative[8, 8]))
    halves = [kx.dcr(runs[0].isel(frame=part)) for part in (slice(300), slice(300, 600))]
    assert "dcr_error" in halves[0] - halves[1]
    for dependent in (one - halves[0], (two - one) / one):
        assert "dcr_error" not in dependent
        assert "not independent" in dependent.attrs["notes"]


def test_a_masked_pixel_has_no_difference(runs):
    change = kx.hitmap(kx.mask_pixels(runs[0], A))
    change -= kx.hitmap(runs[1])
    assert np.argwhere(np.isnan(change.hits.values)).tolist() == [[8, 8]]


def test_results_of_every_kind_can_be_subtracted_fresh_or_loaded(runs, tmp_path):
    names = ["hitmap", "dcr", "quality", "code_histogram", "coincidences", "fit_peak", "pair_statistics"]
    trees = [kx.analyse(run, names, a=A, b=B) for run in runs]
    kx.save(tmp_path / "one.h5", trees[0])
    loaded = kx.load(tmp_path / "one.h5")
    for name in names:
        change = (trees[1][name] - loaded[name]).to_dataset()
        xr.testing.assert_equal(change, trees[1][name].to_dataset() - trees[0][name].to_dataset())
        assert change.attrs["operation"] == "difference"
        kx.save(tmp_path / f"{name}.h5", change)
    with pytest.raises(kx.KelpieError, match="bins differ"):
        kx.coincidences(runs[0], A, B) - kx.coincidences(runs[1], A, B, bin_s="1ns")


def test_other_arithmetic_is_xarrays_own():
    mine = xr.Dataset({"x": 3, "x_error": 1}, attrs={"analysis": "mine"})
    same = mine
    same -= xr.Dataset({"x": 1, "x_error": 1})
    assert same is mine
    assert (int(mine.x), int(mine.x_error), int((mine - mine).x_error)) == (2, 0, 0)
