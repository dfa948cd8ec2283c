"""A recipe's fits are made, kept up to date, and never left behind when their runs change."""

import html

import pytest

import kelpiex as kx
from kelpiex._measurements.rates.dcr import DCR
from kelpiex._plot import scan

RUNS = '[defaults]\nanalyses = ["dcr"]\nscan_from_name = "DCR_{bias_v}V"\n'
FIT = '[[fits]]\nresult = "dcr"\nvariable = "mean_dcr"\nmodel = "breakdown"\nalong = "bias_v"\n'
NAME = "fits/mean_dcr_against_bias_v.h5"


def take(raw, volts):
    dark = {"program": "S0C", "n_files": 1, "nframes": 100, "tail": False, "shutter_s": 1e-4}
    kx.simulate(raw, prefix=f"DCR_{volts}V", bias_voltage_v=volts, median_dcr=100 * (volts - 18), **dark)


def test_a_fit_follows_its_runs(raw, out, cook):
    for volts in (19, 20, 21):
        take(raw, volts)
    assert cook(RUNS + FIT).exit_code == 0
    fit, written = kx.load(out / NAME)["fit"], (out / NAME).stat().st_mtime_ns
    assert abs(fit.breakdown_voltage - 18) < 4 * fit.breakdown_voltage_error < 0.2
    assert cook(RUNS + FIT).stderr == ""
    assert (out / NAME).stat().st_mtime_ns == written
    assert len(kx.load_catalog(out)) == 3

    take(raw, 22)
    cook(RUNS + FIT)
    assert kx.load(out / NAME)["fit"].sizes["bias_v"] == 4
    take(raw, 23)
    assert "out of date" in cook(RUNS).stderr
    assert not (out / NAME).exists()


def test_the_report_shows_the_fit_and_one_curve_whatever_the_qualifiers(raw, out, cook, monkeypatch):
    headlines = DCR.display.headlines
    marked = headlines["median_dcr"]._replace(qualifier=lambda r: "coarse" * bool(r.bias_voltage_v < 26))
    monkeypatch.setitem(headlines, "median_dcr", marked)
    for volts in (19, 20, 26):
        take(raw, volts)
    cook(RUNS + "is_dark = true\n" + FIT)
    curves, draw = [], scan._draw_curve
    monkeypatch.setattr(scan, "_draw_curve", lambda *its, **how: curves.append(its[2]) or draw(*its, **how))
    page = html.unescape(kx.report(out).read_text("utf-8"))
    assert [points.x.tolist() for points in curves] == [[19, 20, 26]]
    assert '2 of 3 values are marked "coarse"' in page
    fit = kx.load(out / NAME)["fit"]
    assert f"{float(fit.breakdown_voltage):.3f} ± {float(fit.breakdown_voltage_error):.3f}" in page


def test_own_model_failure_and_foreign_file(raw, out, cook, tmp_path):
    for volts in (19, 21):
        take(raw, volts)
    failed = cook(RUNS + FIT.replace("mean_dcr", "mean"))
    assert failed.exit_code == 1
    assert "no numbers called 'mean'" in failed.stderr

    (tmp_path / "recipes" / "lab.py").write_text("def line(x, k=1.0):\n    return k * (x - 18)\n", "utf-8")
    assert cook(RUNS + FIT.replace("breakdown", "lab:line")).exit_code == 0
    assert kx.load(out / NAME)["fit"].k > 0

    kx.save(out / NAME, kx.load(out / NAME)["fit"].k, overwrite=True)
    before = (out / NAME).read_bytes()
    assert "left alone" in cook(RUNS + FIT).stderr
    assert (out / NAME).read_bytes() == before


@pytest.mark.parametrize(
    ("fits", "cause"),
    [
        (FIT.replace("breakdown", "line"), "[[fits]] number 1, model: 'line' is no model"),
        (FIT.replace("along", "alon"), "Did you mean along?"),
        (FIT + FIT, "Two fits are called"),
        (FIT + 'name = "../x"', "name"),
        (FIT.replace("[[fits]]", "[fits]"), "under [[fits]]"),
    ],
)
def test_mistakes_are_named_before_any_work(raw, out, cook, fits, cause):
    raw.mkdir()
    assert cause in cook(RUNS + fits).stderr
    assert not out.exists()
