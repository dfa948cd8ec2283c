"""What the summary of a run says, and what the catalogue and the closing table make of it."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._campaign import outcomes
from kelpiex._campaign.outcomes import Outcome, outcome_cells
from kelpiex._engine import registry
from kelpiex._engine.kind import Display, Headline
from kelpiex._results.catalog import Row, read_catalog, write_catalog
from kelpiex._results.headlines import as_columns
from kelpiex._results.summary import darkness_of, summarise
from kelpiex._schema.spec import Field
from tests.support.campaigns import add_run

DARK = [
    "x/DCR_19V_S0C",
    "dark/data_S0C",
    r"D:\Dark_Counts_20C\a_S0C",
    "x/chipDark2_S0C",
    "x/dcr1_S0C, x/dcr2_S0C",
]
UNKNOWN = [
    *("first/a_S0C", "", "dark/lamp_S0C", "dark/a/b_S0C", "darkroom/a_S0C", "dark_tests_of_filters/a_S0C"),
    *("x/not_dark_S0C", "x/dark_fringe_S0C", "lamp/DCR_S0C", "x/DCR_2mW_S0C", "x/DCR_S0C, x/a_S0C"),
]


@pytest.mark.parametrize("run", DARK + UNKNOWN)
def test_a_name_must_say_dark_and_nothing_against_it(run):
    assert darkness_of(run, "S0C", None, analysed_for_light=False) == ("dark" if run in DARK else "unknown")


def test_only_dark_runs_have_a_dcr_in_the_catalogue_and_the_closing_table(cli, tmp_path):
    raw, out, recipe = tmp_path / "raw", tmp_path / "out", tmp_path / "recipe.toml"
    for stem in ("DCR_S0C", "a_S0C", "said_S0C", "dark_S1C", "DCR_ORC"):
        add_run(raw, stem)
    recipe.write_text('[[runs]]\nmatch = "said*"\nis_dark = true\n[[runs]]\nmatch = "dark*"\nis_dark = false')
    done = cli("reprocess", raw, "--out", out, "--recipe", recipe)
    runs = kx.load_catalog(out).set_index("result")
    assert runs.index[runs.mean_dcr.notna()].tolist() == ["DCR_S0C.h5", "said_S0C.h5"]
    assert (runs.mean_rate.notna() == runs.mean_dcr.isna()).all()
    assert runs.mean_rate["a_S0C.h5"] == runs.mean_dcr["DCR_S0C.h5"]
    assert runs.index[runs.hot_fraction.isna()].tolist() == ["DCR_ORC.h5", "dark_S1C.h5"]
    quoted = [line.split()[0] for line in done.stdout.splitlines() if "Median DCR" in line]
    assert sorted(quoted) == ["DCR_S0C.h5", "said_S0C.h5"]
    with pytest.raises(kx.KelpieError, match=r"median_rate.*is_dark"):
        kx.plot(runs.loc[["a_S0C.h5"]], y="median_dcr")


@pytest.mark.parametrize(
    ("bounds", "said"),
    [
        ((0.054, np.nan), "Share at least 5.4 %"),
        ((np.nan, 0.2), "Share at most 20 %"),
        ((0.054, 0.2), "Share 5.4 to 20 %"),
        ((np.nan, np.nan), "Share NaN (cause: dark)"),
    ],
)
def test_a_bound_and_a_cause_reach_the_catalogue_and_the_closing_table(tmp_path, monkeypatch, bounds, said):
    hitmap, display = registry.KINDS["hitmap"], Display(headlines={"share": Headline("share", "Share", True)})
    kind = replace(hitmap, fields={**hitmap.fields, "share": Field("float64", (), "share")}, display=display)
    monkeypatch.setitem(registry._registered, "hitmap", kind)
    monkeypatch.setattr(outcomes, "analyses", lambda: {"hitmap": kind})
    reasons = "dark: Without a dark run, share is not known.\nother: This is about something else."
    values = {"share": np.nan, "share_lower": bounds[0], "share_upper": bounds[1], "nan_reason": reasons}
    cells, labels = as_columns(
        summarise({"hitmap": xr.Dataset(values, attrs={"analysis": "hitmap"})}, {}).values
    )
    cells |= {"result": "a.h5", "status": "done", "analyses": "hitmap"}
    write_catalog(tmp_path / "catalog.h5", [Row(cells, described=labels)])

    row = kx.load_catalog(tmp_path).iloc[0]
    np.testing.assert_array_equal(
        [row.get(f"share{side}", np.nan) for side in ("", "_lower", "_upper")], [np.nan, *bounds]
    )
    assert row.nan_reason == "share: dark: Without a dark run, share is not known."
    assert outcome_cells(Outcome("skipped", read_catalog(tmp_path / "catalog.h5")[0]))[-1] == said
