import io
import re

import matplotlib
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from matplotlib import pyplot
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._plot.plot import named_views
from kelpiex._results.layout import RESULTS
from kelpiex._style.style import NO_DATA
from tests.plot.axes import drawn, line
from tests.support.marks import slow

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

A, B = [(8, 8), (8, 9)], [(21, 21), (22, 22)]
CHANCES = {"S0S1": 0.2, "S0S2": 0.05, "S0S3": 0.1}
SMALL = {"n_files": 1, "nframes": 500, "tail": False}
NAMES = [
    *("hitmap", "drift", "dcr", "crosstalk", "code_histogram", "quality", "full_sensor"),
    *("find_pairs", "coincidences", "fit_peak", "per_pair", "calibrate_tdc"),
]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    kx.simulate(folder, program="S0C", **SMALL | {"n_files": 3})
    pairs = {"pairs_per_frame": 0.5, "efficiency": 0.7, "spot_a": A, "spot_b": B, "neighbour_crosstalk": 0.01}
    kx.simulate(folder, prefix="SPDC", light=0.02, **SMALL | pairs | {"nframes": 4000})
    kx.simulate(folder, prefix="FLAT", light=1, **SMALL | {"nframes": 4000})
    for direction, chance in CHANCES.items():
        for kind in ("coinc", "OR"):
            kx.simulate(folder, program=kind + direction, crosstalk=chance, **SMALL)
    return folder


@pytest.fixture(scope="module")
def directions(raw):
    return [
        kx.crosstalk(both=kx.open_run(raw, program=f"coinc{d}"), either=kx.open_run(raw, program=f"OR{d}"))
        for d in CHANCES
    ]


@pytest.fixture(scope="module")
def results(raw, directions):
    dark = kx.analyse(kx.open_run(raw, program="S0C"), ["hitmap", "dcr", "drift", "quality"]).compute()
    run, flat = (kx.open_run(raw, prefix=prefix, clock_period_s=100e-9) for prefix in ("SPDC", "FLAT"))
    tdc = kx.calibrate_tdc(flat)
    per_pair = kx.fit_peak(kx.coincidences(run, A, B, calibration=tdc, window_s=5e-9), per_pair=True)
    coincidences = kx.coincidences(run, A, B).compute()
    return {name: node.to_dataset() for name, node in dark.children.items()} | {
        "crosstalk": directions[0].compute(),
        "code_histogram": kx.code_histogram(run).compute(),
        "coincidences": coincidences,
        "calibrate_tdc": kx.calibrate_delays(per_pair, tdc),
        "fit_peak": kx.fit_peak(coincidences),
        "per_pair": per_pair,
        "find_pairs": kx.find_pairs(run),
        "full_sensor": kx.full_sensor([dark["dcr"]]),
    }


def image_of(ax):
    return ax.images[0].get_array().filled(np.nan)


def colour_at(ax, row, col):
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())
    x, y = ax.transData.transform((col, row))
    return tuple(pixels[int(len(pixels) - y), int(x)] / 255)


def as_map(values):
    return xr.DataArray(np.array(values, float), dims=("row", "col"))


@pytest.mark.parametrize("name", [*NAMES[:2], *slow(*NAMES[2:])])
def test_every_view_of_a_loaded_result_is_labelled_and_changes_no_style(results, name, tmp_path):
    kx.save(tmp_path / "result.h5", {name: results[name]})
    loaded = kx.load(tmp_path / "result.h5")
    style = dict(matplotlib.rcParams.copy())
    for view in named_views(results[name]):
        ax = drawn(loaded[name], view=view)
        assert ax.get_title()
        assert view == "verdicts" or all(each.get_ylabel() for each in ax.figure.axes)
    assert dict(matplotlib.rcParams.copy()) == style
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("blank", [*slow(0), np.nan])
def test_every_view_survives_blank_data(results, name, blank):
    numbers = {key: values for key, values in results[name].items() if values.dtype.kind in "bif"}
    result = results[name].assign(
        {key: xr.full_like(values, blank, float) for key, values in numbers.items()}
    )
    for view in named_views(result):
        ax = drawn(result, view=view)
        assert not re.search(r"\bnan\b", " ".join(text.get_text() for text in ax.texts))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_view_takes_single_entries_and_strides(results, name):
    result = results[name]
    for selection in (0, slice(None, None, -2)):
        sliced = result.isel(dict.fromkeys(result.dims, selection))
        for view in named_views(sliced):
            assert drawn(sliced, view=view).get_title()


def test_a_map_has_row_0_at_the_bottom_and_tells_zero_from_unobserved():
    ax = drawn(as_map([[1000, 0, 2], [np.nan, 1, 3]]))
    assert ax.transData.transform((0, 0))[1] < ax.transData.transform((0, 1))[1]
    assert colour_at(ax, 0, 0) == pytest.approx(matplotlib.colormaps["viridis"](1.0), abs=0.01)
    assert colour_at(ax, 0, 1) == to_rgba("black")
    assert colour_at(ax, 1, 0) == pytest.approx(to_rgba(NO_DATA), abs=0.01)


def test_hot_pixels_do_not_blind_a_map(results):
    ax = drawn(results["dcr"])
    np.testing.assert_array_equal(
        image_of(ax)[results["dcr"].dcr > 0], results["dcr"].dcr.values[results["dcr"].dcr > 0]
    )
    assert ax.figure.axes[1].get_ylabel() == "dark count rate [1/s]"
    assert isinstance(ax.images[0].norm, LogNorm)
    assert isinstance(drawn(results["hitmap"]).images[0].norm, LogNorm)
    assert not isinstance(drawn(results["dcr"], log=False).images[0].norm, LogNorm)
    assert not isinstance(drawn(as_map([[5, 6], [7, 8]])).images[0].norm, LogNorm)


def test_a_selection_keeps_its_place_on_the_sensor(results):
    hitmap = results["hitmap"]
    ax = drawn(hitmap.isel(row=[7, 4], col=slice(10, 13)).transpose("col", ...), log=False)
    assert list(ax.images[0].get_extent()) == [9.5, 12.5, 3.5, 7.5]
    expected = hitmap.hits.values[4:8, 10:13].astype(float)
    expected[1:3] = np.nan
    np.testing.assert_array_equal(image_of(ax), expected)


def test_masked_pixels_are_not_drawn_as_dark_ones(raw):
    run = kx.open_run(raw, program="S0C")
    image = image_of(drawn(kx.hitmap(kx.mask_pixels(run, [(3, 5)]))))
    assert np.argwhere(np.isnan(image)).tolist() == [[3, 5]]
    nothing = kx.analyse(kx.mask_pixels(run, np.ones((32, 32), bool)), ["hitmap", "dcr", "drift"])
    assert sum(text.get_text() == "no data" for ax in kx.plot(nothing).axes for text in ax.texts) == 3


def test_the_summary_is_of_the_pixels_shown(results):
    dcr = results["dcr"]
    mean = dcr.dcr.values[~dcr.hot.values].mean()
    summary = drawn(dcr.where(~dcr.hot), view="distribution").texts[-1].get_text()
    assert summary.endswith(f"mean {mean:.3g} /s, 0.0% hot")


def test_the_distribution_holds_every_pixel(results):
    ax = drawn(results["dcr"], view="distribution", log=False)
    values = np.concatenate([line(ax, "pixels")[1], line(ax, "hot pixels")[1]])
    np.testing.assert_array_equal(values, np.sort(results["dcr"].dcr, axis=None))


def test_the_drift_of_hundreds_of_files_is_drawn_whole(results):
    drift = results["drift"].isel(file=np.arange(300) % 2).assign_coords(file=range(300))
    drift["hits"] = drift.hits + np.arange(300)[:, None, None]
    np.testing.assert_allclose(drawn(drift).lines[0].get_ydata(), drift.hits.values.sum(axis=(1, 2)) / 500)
    np.testing.assert_array_equal(
        drawn(drift, view="map").images[0].get_array(), drift.hits.values.sum(axis=0)
    )


def test_drift_is_the_default_by_file_and_a_blinking_pixel_is_named(results):
    drift = results["drift"].copy(deep=True)
    np.testing.assert_allclose(drawn(drift).lines[0].get_ydata(), drift.hits.values.sum(axis=(1, 2)) / 500)
    drift.hits.loc[{"file": 1, "row": 20, "col": 3}] += 60
    assert drawn(drift, view="blinking").lines[0].get_label() == "(20, 3)"


@pytest.mark.parametrize(("bin_s", "codes"), [(75e-12, 1), (160e-12, 3), (375e-12, 5), (2e-9, 27)])
def test_display_bins_are_odd_whole_and_centred_on_zero(results, bin_s, codes):
    result = results["coincidences"].isel(delta=slice(7, None))  # so that zero is not in the middle
    ax = drawn(result, view="window", bin_s=bin_s)
    counts, code_ns = result.counts.sel(lag=0).sum("pair").values, float(result.bin_s) * 1e9
    x, y = line(ax, "same frame")
    assert 0 in x
    np.testing.assert_allclose(np.diff(x), codes * code_ns)
    members = abs(result.delta.values / 1000 - x[:, None]) < codes * code_ns / 2
    assert (members.sum(axis=1) == codes).all()
    np.testing.assert_array_equal(y, members @ counts)
    np.testing.assert_allclose(line(ax, "accidentals")[1], members @ result.background.sum("pair").values)


def test_the_view_finds_a_peak_away_from_zero(results):
    result = results["coincidences"]
    moved = result.roll(delta=400)
    low, high = drawn(moved).get_xlim()
    assert 15 < low < 400 * 0.0749 < high < 45
    assert drawn(moved, window_s=1e-9).get_xlim() == pytest.approx((-1, 1), abs=0.08)


def test_the_peak_has_its_fit_and_its_residual(results):
    fit = results["fit_peak"]
    ax = drawn(fit, window_s=2e-9)
    near = fit.sel(delta=slice(-2000, 2000))
    np.testing.assert_allclose(line(ax, "fit")[1], near.model)
    residual = ax.figure.axes[1].containers[0].lines[0].get_ydata()
    np.testing.assert_allclose(residual.astype(float), near.counts - near.background)
    assert f"{float(fit.sigma):.0f}" in ax.texts[-1].get_text()


def test_a_masked_pair_does_not_hide_the_accidentals(raw):
    run = kx.open_run(raw, prefix="SPDC")
    masked = drawn(kx.coincidences(kx.mask_pixels(run, A[:1]), A, B))
    np.testing.assert_allclose(
        line(masked, "accidentals"), line(drawn(kx.coincidences(run, A[1:], B)), "accidentals")
    )


def test_found_pairs_join_their_pixels(results):
    segments = drawn(results["find_pairs"]).collections[0].get_segments()
    ends = {tuple((int(y), int(x)) for x, y in segment) for segment in segments}
    assert ends >= {(a, b) for a in A for b in B}
    none = drawn(results["find_pairs"].isel(pair=slice(0)))
    assert none.texts[-1].get_text() == "no significant pair"


def test_crosstalk_by_offset_labels_the_simulated_neighbours(results):
    ax = drawn(results["find_pairs"], view="crosstalk")
    labels = {text.get_position(): float(text.get_text()) for text in ax.texts[:-1]}
    for offset in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        assert labels[offset] == pytest.approx(1, rel=0.15)


def test_crosstalk_by_offset_allows_for_the_number_of_offsets(results):
    found = results["find_pairs"]
    for sigmas, n_labels in ((3.5, 0), (5, 2)):
        values = 0 * found.crosstalk
        for offset in (2, -2):
            place = {"row_offset": offset, "col_offset": offset}
            values.loc[place] = sigmas * found.crosstalk_error.sel(place)
        ax = drawn(found.assign(crosstalk=values), view="crosstalk")
        assert len(ax.texts) - 1 == n_labels
        assert ("noise" in ax.texts[-1].get_text()) == (n_labels == 0)


@pytest.mark.parametrize(
    ("counts", "spread", "is_noise"), [(2, 0.1, True), (400, 0, True), (400, 0.1, False)]
)
def test_a_crosstalk_map_says_when_it_is_noise(results, counts, spread, is_noise):
    rng, result = np.random.default_rng(0), results["crosstalk"].copy(deep=True)
    result.both_hits[:] = rng.poisson(counts * rng.lognormal(0, spread, (32, 32)))
    result.either_hits[:] = rng.poisson(100 * counts, (32, 32))
    result.both_frames[:] = result.either_frames[:] = 10**9  # so that accidentals are rare
    said = " ".join(
        text.get_text() for text in drawn(RESULTS.kinds["crosstalk"].computation.derive(result)).texts
    )
    assert ("counting noise" in said) == is_noise


@pytest.mark.parametrize(("names", "numbers"), [((3, 4, 9), [3, 4, 9]), ((5, 5, 6), [1, 2, 3])])
@pytest.mark.parametrize("view", ["drift", "blinking"])
def test_files_are_numbered_as_in_their_names(results, view, names, numbers):
    drift = results["drift"].assign_coords(file_path=("file", [f"D:\\dark\\A_S0C{n}.bin" for n in names]))
    assert drawn(drift, view=view).lines[0].get_xdata().tolist() == numbers


def test_a_pixel_shows_its_own_dnl_and_the_codes_their_sum(results):
    pixel = results["calibrate_tdc"].sel(row=3, col=4)
    for view in ("dnl", "inl"):
        expected = pixel[view].dropna("code")
        np.testing.assert_allclose(line(drawn(pixel, view=view), "mean"), [expected.code, expected])
    histogram = results["code_histogram"]
    codes, hits = drawn(histogram).lines[0].get_xydata().T
    assert hits.sum() == histogram.code_counts.sum()
    assert hits[codes == 100] == histogram.code_counts.values[..., 100].sum()


def test_crosstalk_by_direction_shows_the_simulated_chances(directions):
    ax = drawn(directions)
    heights = {
        label.get_text(): bar.get_height()
        for label, bar in zip(ax.get_xticklabels(), ax.patches, strict=True)
    }
    assert heights == pytest.approx(
        {"horizontal\nS0S1": 20, "vertical\nS0S3": 10, "diagonal\nS0S2": 5}, rel=0.25
    )


def test_a_name_with_dollars_stays_text(results):
    figure = kx.plot(results["dcr"].assign_attrs(run="/data/a$x_^$b_S0C"))
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert ">Dark count rate: a$x_^$b_S0C<" in svg.getvalue()


def test_large_fonts_leave_room_for_the_map(results):
    with matplotlib.rc_context({"font.size": 30}):
        figure = kx.plot(results["dcr"])
        figure.draw_without_rendering()
    assert figure.axes[0].get_position().width > 0.5


def test_a_lazy_tree_is_computed_once(raw):
    lazy, graphs = kx.analyse(kx.open_run(raw, program="S0C")), []
    with Callback(start=graphs.append):
        figure = kx.plot(lazy)
    assert len(graphs) == 1
    assert [ax.get_title() for ax in figure.axes if ax.get_title()] == [
        f"{title}: SIM_S0C" for title in ("Hitmap", "Dark count rate", "Quality")
    ]


def test_it_draws_into_a_subfigure_and_leaves_the_other_axes_alone(results):
    figure = Figure(layout="constrained")
    mine, other = figure.subfigures(1, 2)[0].subplots(2)
    assert kx.plot(results["coincidences"], ax=mine, title="Mine") is figure
    figure.savefig(io.BytesIO())
    assert mine.get_title() == "Mine"
    assert not other.has_data()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda r: r, {"view": "histogram"}, "Choose from map, distribution, hits"),
        (lambda r: r, {"bin_s": 1e-9}, "takes no bin_s"),
        (lambda r: r, {"ax": [1, 2]}, "one Matplotlib Axes"),
        (lambda r: r.drop_vars("dcr"), {}, "has no dcr"),
        (lambda r: r.isel(row=slice(0)), {}, "holds no row"),
        (lambda r: r.mean("row", keep_attrs=True), {}, "this view needs"),
        (lambda r: [r, r], {}, "Expected a result of crosstalk"),
        (lambda r: "results.h5", {}, "Expected a result"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(results, change, options, message):
    with pytest.raises(kx.KelpieError, match=message):
        kx.plot(change(results["dcr"]), **options)
    assert not pyplot.get_fignums()


def labelled_as(field):
    return field.long_name + (f" [{field.units}]" if field.units else "")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_xarray_labels_every_variable(results, name):
    fields = RESULTS.kinds[results[name].attrs["analysis"]].fields
    for key, values in results[name].items():
        assert values.attrs["long_name"] == fields[key].long_name
        if values.dtype.kind not in "bif" or not values.ndim or not set(values.dims) <= set(values.coords):
            continue
        values = values.isel(dict.fromkeys(values.dims[:-2], 0))
        figure = Figure()
        values.plot(ax=figure.add_subplot())
        labels = [figure.axes[0].get_xlabel(), *(ax.get_ylabel() for ax in figure.axes)]
        expected = [labelled_as(fields[each]) for each in (*values.dims[::-1], key)]
        assert [" ".join(label.split()) for label in labels] == expected


def test_xarray_labels_a_frame_of_a_run(raw):
    figure = Figure()
    kx.open_run(raw, prefix="SPDC").time_series.isel(frame=0).plot(ax=figure.add_subplot())
    assert [ax.get_ylabel() for ax in figure.axes] == ["row [pixel]", "TDC code"]


@pytest.mark.slow
def test_the_report_draws_every_kind(results, tmp_path):
    kx.save(tmp_path / "all.h5", results)
    kx.save(tmp_path / "hitmap.h5", results["hitmap"])  # beside a DCR map it is left out
    page = kx.report(tmp_path).read_text("utf-8")
    assert "cannot be drawn" not in page
    assert set(re.findall("<figcaption>(.*?)</figcaption>", page)) >= {
        *("Hitmap", "Drift", "Cross-talk", "Code histogram", "DNL", "Coincidence peak"),
        *("Peak centres: per_pair", "Pixel pairs", "Full sensor"),
    }
