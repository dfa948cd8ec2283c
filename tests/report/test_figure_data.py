"""The numbers that the page has of each figure, and the line of Python that loads them."""

import os
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._report.figure_data import panels_of
from kelpiex._report.images import drawn
from kelpiex._results.catalog import Row, write_catalog
from kelpiex._results.headlines import as_columns
from kelpiex._results.results import read_results
from kelpiex._results.summary import summarise
from tests.report.pages import LONG_NAME, RATES, figures_of, unpacked
from tests.support.photons import record


def panels(draw):
    draw((figure := Figure()).add_subplot())
    return panels_of(figure, figure.bbox)


def own(dataset):
    return panels(lambda ax: kx.plot(dataset, ax=ax))[0]


def numbers(panels):
    return [(panel["series"], panel.get("map")) for panel in panels]


def run(code):
    exec(code, names := {})
    figure = plt.gcf()
    figure.draw_without_rendering()
    shown = numbers(panels_of(figure, figure.bbox))
    plt.close("all")
    return names["data"], shown


def test_every_line_of_python_runs_and_gives_the_numbers_of_its_figure(campaign):
    for figure in {each["caption"]: each for each in figures_of(campaign[0])}.values():
        data, shown = run(figure["code"])
        if "against" in figure["caption"]:
            (curve,) = figure["panels"][0]["series"]
            assert curve["y"] == pytest.approx([each["median_dcr"].item() for each in data], rel=1e-10)
        else:
            assert shown == numbers(figure["panels"]), figure["caption"]


def test_a_scan_of_a_campaign_is_loaded_from_its_catalogue_whatever_the_folder_is_called(campaign, tmp_path):
    folder = tmp_path / ('it\'s "m\u011b\\n\n"); 1/0 #' if os.name == "posix" else "it's m\u011b #")
    shutil.copytree(campaign[0].parent / "scan", folder)
    rows = []
    for volts in RATES:
        summary = summarise(read_results(folder / f"DCR_{volts}V.h5")[1], {})
        cells, columns = as_columns(summary.values)
        cells |= {"result": f"DCR_{volts}V.h5", "status": "done", "verdict": "pass", **summary.settings}
        rows.append(Row(cells, described=columns))
    write_catalog(folder / "catalog.h5", rows)
    scan, first = figures_of(kx.report(folder))[:2]
    assert "\n" not in scan["code"] + first["code"]
    data, shown = run(scan["code"])
    assert sorted(data.bias_voltage_v) == list(RATES)
    assert shown == numbers(scan["panels"])
    assert run(first["code"])[1] == numbers(first["panels"])


def test_the_panels_of_a_peak_share_their_axis_and_hold_its_counts(campaign):
    fit = kx.load(campaign[0].parent / f"{LONG_NAME}.h5")["fit_peak"]
    (figure,) = (each for each in figures_of(campaign[0]) if each["caption"] == "Coincidence peak")
    assert [panel["x"]["label"] for panel in figure["panels"]] == ["time difference B - A [ns]"] * 3
    counts, accidentals, model = figure["panels"][0]["series"]
    assert (accidentals["label"], model["label"]) == ("accidentals", "fit")
    half = 500 * (counts["x"][1] - counts["x"][0])
    summed = [fit.counts.sel(delta=slice(1000 * x - half, 1000 * x + half)).sum().item() for x in counts["x"]]
    assert counts["y"] == summed


def test_a_map_on_a_log_scale_keeps_its_zeros_and_its_gaps():
    values = xr.DataArray([[0, 1e4, -2], [np.nan, 1, 2]], {"row": [4, 5], "col": [7, 8, 9]}, ("row", "col"))
    (panel,) = panels(lambda ax: kx.plot(values, ax=ax, log=True))
    assert panel["map"]["values"] == [0, 10_000, -2, None, 1, 2]
    assert (panel["map"]["y"]["cells"], panel["map"]["x"]["cells"]) == ([4, 5], [7, 8, 9])


def test_an_image_names_its_cells_by_their_words_or_their_edges():
    grid = own(xr.Dataset({"z": (("a", "b"), [[1, 2, 3], [4, 5, 6]])}, {"a": ["$u$", "v"], "b": [1, 3, 9]}))[
        "map"
    ]
    assert (grid["label"], grid["values"]) == ("z", [1, 2, 3, 4, 5, 6])
    assert (grid["y"]["cells"], grid["x"]["cells"]) == (["$u$", "v"], ["0 to 2", "2 to 6", "6 to 12"])


def test_errors_stay_with_their_points_across_a_gap():
    days = np.array(["2025-03-14", "2025-03-15", "2025-03-17T12:00"], "datetime64[ns]")
    panel = own(xr.Dataset({"y": ("t", [1, np.nan, 3]), "y_error": ("t", [0.25, 1, 0.5])}, {"t": days}))
    (series,) = panel["series"]
    assert (series["y"], series["further"]) == ([1, None, 3], {"error": [0.25, None, 0.5]})
    assert dict(panel["x"]["names"])[series["x"][2]] == "2025-03-17 12:00:00"


def test_the_band_of_a_long_curve_has_both_edges():
    y = np.where(np.arange(200) == 50, np.nan, np.arange(200.0) ** 2)
    _, lower, upper = own(xr.Dataset({"y": ("x", y), "y_error": ("x", np.arange(200.0))}))["series"]
    x = np.delete(np.arange(200), 50)
    assert (lower["x"], lower["y"], upper["y"]) == (x.tolist(), (x**2 - x).tolist(), (x**2 + x).tolist())


def test_bars_steps_and_points_are_read_and_rules_are_not():
    def draw(ax):
        ax.barh(["a", "b"], [5, 6], label="bars")
        ax.stairs([7, 8], [0, 2, 4], label="steps")
        ax.scatter([1], [2], c=[9], label="point")
        ax.axhline(3)
        ax.inset_axes((0, 0, 0.5, 0.5)).errorbar([1], [2], [[0.5], [1]])

    main, inset = panels(draw)
    assert [(each["label"], each["x"], each["y"], each["further"]) for each in main["series"]] == [
        ("bars", [5, 6], [0, 1], {}),
        ("steps", [1, 3], [7, 8], {}),
        ("point", [1], [2], {"value": [9]}),
    ]
    assert main["y"]["names"] == [(0, "a"), (1, "b")]
    assert inset["series"][0]["further"] == {"error below": [0.5], "error above": [1]}


def test_a_bar_of_an_unknown_rate_is_not_given_as_zero():
    run = record(photons=0.1, pairs=0.05, jitter_s=200e-12).ds
    result = kx.pair_statistics(run, [(0, 0)], [(0, 1)]).compute()
    (panel,) = panels(lambda ax: kx.plot(result.assign(pair_rate=np.nan, pair_rate_error=np.nan), ax=ax))
    (series,) = panel["series"]
    assert series["x"] == pytest.approx([None, result.singles_b.item(), result.singles_a.item()])


def test_a_wide_label_is_drawn_whole_and_too_many_numbers_are_left_to_python():
    def draw(ax, n):
        ax.plot(np.arange(n))
        ax.set_yticks([0], ["a long label " * 4])

    picture = drawn("", lambda ax: draw(ax, 2))
    assert unpacked(picture.numbers)[0]["box"][0] * picture.size[0] > 300
    assert panels(lambda ax: draw(ax, 60_000)) == []
