"""The data sheet, the results in the table, and the scans."""

import re
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._engine import registry
from kelpiex._engine.kind import Headline
from kelpiex._measurements.rates.dcr import hottest_pixels
from kelpiex._schema.provenance import Input, Provenance
from kelpiex._schema.reasons import withheld
from tests import naive
from tests.report.pages import (
    LONG_NAME,
    captions_of,
    measured,
    part_of,
    runs_of,
    save_scanned,
    summary_of,
    table_of,
    text_of,
)

MEDIAN = "Median DCR [1/s]"


@pytest.fixture(scope="module")
def dark(campaign):
    return kx.load(campaign[0].parent / "scan/DCR_9V.h5")["dcr"].to_dataset()


@pytest.fixture(scope="module")
def fit(campaign):
    return kx.load(campaign[0].parent / f"{LONG_NAME}.h5")["fit_peak"].to_dataset()


def assert_states(text, value, error):
    """To the two digits of the error that are shown."""
    assert measured(text) == pytest.approx([float(value), float(error)], abs=0.05 * float(error))


def test_each_result_is_of_its_own_variable_and_has_its_error(campaign, dark, fit):
    runs = runs_of(campaign[0])
    for heading, name in (
        ("Peak sigma [ps]", "sigma"),
        ("Peak FWHM [ps]", "fwhm"),
        ("CAR", "car"),
        ("Coincidences", "n_coincidences"),
    ):
        assert_states(runs[LONG_NAME][heading], fit[name], fit[f"{name}_error"])
    for heading, name, factor in (
        (MEDIAN, "median_dcr", 1),
        ("Mean DCR [1/s]", "mean_dcr", 1),
        ("Hot pixels [%]", "hot_fraction", 100),
    ):
        assert_states(runs["scan/DCR_9V"][heading], factor * dark[name], factor * dark[f"{name}_error"])


def test_the_summary_gives_units_errors_conditions_and_the_run(campaign, dark, fit):
    summary = summary_of(campaign[0])
    assert_states(summary["Dark counts"], dark.median_dcr, dark.median_dcr_error)
    for words in (" /s Mean DCR", "scan/DCR_9V S0C, 9 V, shutter 8 us", ", dark", "Hot pixels"):
        assert words in summary["Dark counts"]
    assert_states(summary["Timing resolution"], fit.sigma, fit.sigma_error)
    for words in (" ps uncalibrated", "two pixels", LONG_NAME):
        assert words in summary["Timing resolution"]
    assert runs_of(campaign[0])[LONG_NAME]["Peak sigma [ps]"].endswith("uncalibrated")


def test_only_a_dark_run_of_one_spad_has_a_dcr(dark, fit, tmp_path, undrawn):
    fit = fit.assign_attrs(run=dark.attrs["run"])
    for name, program, others, scan in (
        ("named", "S1T", {}, {}),
        ("with_a_peak", "S0C", {"fit_peak": fit}, {}),
        ("z_said_dark", "S0C", {"fit_peak": fit}, {"is_dark": "yes"}),
        ("said_lit", "S0C", {}, {"is_dark": "no"}),
        ("or", "ORC", {}, {"is_dark": "yes"}),
        ("coinc", "coincS0S1", {}, {}),
    ):
        save_scanned(tmp_path / f"{name}.h5", {"dcr": dark.assign_coords(program=program)} | others, **scan)
    save_scanned(tmp_path / "unsaid.h5", dark.assign_attrs(run="raw/a_S0C"))
    page = kx.report(tmp_path)
    assert [name for name, row in runs_of(page).items() if row["Median rate [1/s]"]] == ["unsaid"]
    assert "DCR" not in summary_of(page)["Count rates"]
    assert [name for name, row in runs_of(page).items() if row[MEDIAN]] == ["named", "z_said_dark"]
    assert captions_of(page).count("Dark count rate") == captions_of(page).count("Hottest pixels") == 2
    assert "named" in summary_of(page)["Dark counts"]


def test_the_hottest_pixels_are_listed(campaign):
    hits = campaign[1][9].hits.values
    listed = table_of(campaign[0], '<table class="listing">.*?</table>')
    rates = [hits[int(each["Row"]), int(each["Column"])] / 2.4e-3 for each in listed]
    assert rates == (np.sort(hits, axis=None)[:-11:-1] / 2.4e-3).tolist()
    for each, rate in zip(listed, rates, strict=True):
        of_dead_time = rate / (1 - rate * 50e-9) - rate
        assert_states(each["Rate [1/s]"], rate, np.hypot(np.sqrt(rate / 2.4e-3), of_dead_time))


def with_failed_input(result):
    return result.assign_attrs(
        Provenance(run="DCR_S0C", inputs=(Input("calibration", "flat", "fail", ("pile_up",)),)).attrs()
    )


def test_a_failed_run_leads_the_summary_only_for_want_of_another(dark, tmp_path, undrawn):
    kx.save(tmp_path / "a.h5", with_failed_input(dark))
    page = kx.report(tmp_path)
    assert runs_of(page)["a"]["Verdict"] == "fail"
    assert "flat, which failed the checks (pile_up)" in page.read_text("utf-8")
    assert summary_of(page)["Dark counts"].startswith("Unreliable")
    kx.save(tmp_path / "b.h5", dark)
    summary = summary_of(kx.report(tmp_path))["Dark counts"]
    assert summary.startswith("Median DCR")
    assert " b S0C" in summary


def test_a_superseded_result_is_listed_but_never_quoted(dark, tmp_path, undrawn):
    kx.save(tmp_path / "a.h5", dark)
    earlier = dark.assign(median_dcr=777777.0, median_dcr_error=1.0).assign_coords(bias_voltage_v=3.0)
    kx.save(tmp_path / "a.earlier-20250314T091500.h5", earlier)
    page = kx.report(tmp_path)
    assert runs_of(page)["a.earlier-20250314T091500"]["Verdict"] == "superseded"
    assert "777,777" not in page.read_text("utf-8")
    assert not [caption for caption in captions_of(page) if "against" in caption]


def test_a_nan_stands_with_its_cause_and_does_not_lead_the_summary(dark, tmp_path, undrawn):
    kx.save(tmp_path / "a.h5", withheld(dark, ["saturation: The counters ran over. Shorten the shutter."]))
    page = kx.report(tmp_path)
    assert runs_of(page)["a"][MEDIAN] == "NaN cause: saturation"
    assert "The counters ran over. Shorten the shutter." in summary_of(page)["Dark counts"]
    kx.save(tmp_path / "b.h5", dark)
    assert re.match(r"Median DCR \d", summary_of(kx.report(tmp_path))["Dark counts"])


def axes_of(draw):
    draw(ax := Figure().add_subplot())
    return ax


def test_a_scan_has_the_points_of_every_folder_and_their_errors(dark, tmp_path, undrawn):
    for name, volts in (("scan/a", 19), ("scan/b", 20), ("later/c", 21), ("scan/saturated", 22)):
        result = dark.assign(median_dcr=10.0 * volts).assign_coords(bias_voltage_v=float(volts))
        result = with_failed_input(result.assign(median_dcr=5e6)) if volts == 22 else result
        save_scanned(tmp_path / f"{name}.h5", result, **({"bias_v": volts} if volts != 21 else {}))
    scans = [caption for caption in captions_of(kx.report(tmp_path)) if "against" in caption]
    assert scans == ["Median dark count rate against bias voltage"]
    ax = axes_of(undrawn[scans[0]])
    (curve,) = ax.containers
    assert curve.lines[0].get_xydata().tolist() == [[19, 190], [20, 200], [21, 210]]
    bars = np.array(curve.lines[2][0].get_segments())
    np.testing.assert_allclose(np.ptp(bars[..., 1], axis=1) / 2, float(dark.median_dcr_error))
    assert ax.get_ylim()[1] < 1e4


def test_a_run_at_other_settings_makes_no_scan_of_those(dark, tmp_path, undrawn):
    for celsius in (0, 10, 20):
        save_scanned(tmp_path / f"{celsius}.h5", dark, celsius=celsius)
    save_scanned(tmp_path / "other.h5", dark.assign_coords(bias_voltage_v=12.0))
    scans = [caption for caption in captions_of(kx.report(tmp_path)) if "against" in caption]
    assert scans == ["Median dark count rate against celsius"]
    assert axes_of(undrawn[scans[0]]).texts[-1].get_text().endswith("3 runs; 1 more lack a value")


def test_calibrated_and_uncalibrated_widths_are_kept_apart(fit, tmp_path, undrawn):
    for power in (1, 2):
        for name, table in (("a_raw", ""), ("b_calibrated", "1234")):
            result = fit.assign_coords(calibration_id=table)
            save_scanned(tmp_path / f"{name}{power}.h5", result, power_mw=power)
    page = kx.report(tmp_path)
    curves = axes_of(undrawn["Width of the coincidence peak against power_mw"]).containers
    assert [curve.get_label() for curve in curves] == ["calibrated: no", "calibrated: yes"]
    assert " ps calibrated" in summary_of(page)["Timing resolution"].partition("CAR")[0]


def test_the_hottest_pixels_of_timestamps_are_given_without_pile_up():
    codes = (np.arange(1000) < np.array([[[1000], [500], [0]]])).astype(np.int16)
    dark = kx.dcr(xr.Dataset({"time_series": (("row", "col", "frame"), codes)}, {"shutter_s": 1e-6}))
    always, half = hottest_pixels(dark.compute())["Rate [1/s]"]
    assert always.startswith("over ")
    assert_states(half, np.log(2) * 1e6, 1e6 / np.sqrt(1000))


def test_the_data_sheet_quotes_the_middle_of_a_scan_with_its_temperature(dark, tmp_path, undrawn):
    for celsius in (-20, 0, 20):
        rate = dark.assign(median_dcr=1000.0 + 10 * celsius, median_dcr_error=1.0)
        save_scanned(tmp_path / f"at{celsius}.h5", rate, temperature_c=celsius)
    sheet = summary_of(kx.report(tmp_path))["Dark counts"]
    assert measured(sheet) == [1000, 1]
    assert re.search("S0C, 9 V, shutter 8 us, .*temperature_c 0, dark, 300 frames", sheet)


def test_each_figure_of_the_data_sheet_comes_from_a_run_that_has_it(dark, tmp_path, undrawn):
    kx.save(tmp_path / "a.h5", dark.assign(mean_dcr=np.nan, mean_dcr_error=np.nan))
    kx.save(tmp_path / "b.h5", dark.assign(median_dcr_error=1e4, mean_dcr=4321.0, mean_dcr_error=10.0))
    sheet = summary_of(kx.report(tmp_path))["Dark counts"]
    assert re.match(r"Median DCR .* Hot pixels .* a S0C.* Mean DCR 4,321 ± 10 /s b S0C", sheet)
    assert sheet.count("Median DCR") == 1


def test_a_word_can_be_a_figure_of_the_data_sheet(fit, tmp_path, undrawn, monkeypatch):
    kind = registry.KINDS["fit_peak"]
    display = replace(kind.display, title="Light", headlines={"light": Headline("light", "Kind of light")})
    monkeypatch.setitem(registry._registered, "fit_peak", replace(kind, display=display))
    kx.save(tmp_path / "a.h5", fit)
    assert summary_of(kx.report(tmp_path))["Light"].startswith(f"Kind of light {fit.light.item()} a ")


def test_a_fit_stands_across_runs_with_its_parameters(tmp_path, undrawn):
    volts = np.arange(18.0, 26)
    scan = xr.Dataset(
        {"rate": ("bias", 50 * np.maximum(volts - 19.5, 0)), "rate_error": ("bias", np.ones(8))},
        {"bias": ("bias", volts, {"units": "V"})},
    )
    kx.save(tmp_path / "fits/knee.h5", {"fit": kx.fit_scan(scan, "rate", "breakdown", along="bias")})
    page = kx.report(tmp_path)
    assert runs_of(page) == {}
    assert "Fit of breakdown to rate against bias" in part_of(page, '<section id="scans">.*?</section>')
    (row,) = table_of(page, '<table class="listing">.*?</table>')
    assert measured(row["breakdown_voltage [V]"])[0] == pytest.approx(19.5, abs=0.01)
    assert "fit" in undrawn


@pytest.mark.parametrize(
    ("status", "remedy"), [("aborted", "record the run again"), ("running", "wait, or pass growing=True")]
)
def test_an_unfinished_run_has_its_remedy_beside_it(tmp_path, undrawn, status, remedy):
    naive.write_run(tmp_path / "raw", numbers=[1, 2])
    naive.write_metadata(
        tmp_path / "raw", naive.record("SPDC", "ORT", 2, 40, status=status, nacq_requested=9)
    )
    with pytest.warns(kx.KelpieWarning, match=status):
        kx.save(tmp_path / "out/a.h5", kx.hitmap(kx.open_run(tmp_path / "raw")))
    notes = text_of(part_of(kx.report(tmp_path / "out"), '<ul class="notes">.*?</ul>'))
    assert re.search(f"'{status}'.*{remedy}", notes)
