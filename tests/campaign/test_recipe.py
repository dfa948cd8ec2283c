"""Recipes: what they mean, and how their mistakes are named."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._camera.names import matches
from kelpiex._campaign.recipes.choices import Recipe, Rule
from kelpiex._campaign.recipes.patterns import scan_in, values_in
from kelpiex._campaign.recipes.recipe import read_recipe
from kelpiex._parallel.batch_jobs import BatchJobs
from tests import naive
from tests.support.campaigns import add_run, results_in

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.slow
def test_flags_override_later_rules_which_override_earlier_ones_and_defaults(cook, tmp_path):
    for stem in ("A_S0C", "B_S0C", "C_S0C", "TRIAL_S0C"):
        add_run(tmp_path / "raw" / "dark", stem, shutter_s=0)
    kx.save_mask(tmp_path / "masks" / "bad.json", [(4, 5)])
    text = """
        [defaults]
        shutter = "1us"
        frame_period = "20us"
        mask = '..\\masks\\bad.json'
        scan = { board = "D0", temperature_c = 20 }
        [[runs]]
        match = "dark/?_s0c"
        shutter = 2e-6
        [[runs]]
        match = "B_*"
        shutter = "3us"
        mask = ""
        analyses = []
        scan = { temperature_c = -5 }
        [[runs]]
        match = "TRIAL*"
        skip = true
    """
    assert cook(text, "--frame-period", "30us").exit_code == 0
    runs = kx.load_catalog(tmp_path / "out")
    assert runs.shutter_s.tolist() == [2e-6, 3e-6, 2e-6]
    assert runs.frame_period_s.tolist() == [30e-6] * 3
    assert (runs.board.tolist(), runs.temperature_c.tolist()) == (["D0"] * 3, [20, -5, 20])
    assert runs.analyses.tolist() == ["dcr hitmap quality", "hitmap quality", "dcr hitmap quality"]
    masks = [np.argwhere(kx.load(tmp_path / "out" / name)["hitmap"].masked.values) for name in runs.result]
    assert [mask.tolist() for mask in masks] == [[[4, 5]], [], [[4, 5]]]


def test_a_rules_settings_change_how_files_group_into_runs(cook, tmp_path):
    for stem in ("A_S0C", "B_S0C"):
        add_run(tmp_path / "raw", stem, (1,), shutter_s=0)
        add_run(tmp_path / "raw", stem, (2,), shutter_s=4e-6)
    cook('[[runs]]\nmatch = "A_*"\nshutter = "4us"')
    assert results_in(tmp_path / "out") == ["A_S0C.h5", "B_S0C_1.h5", "B_S0C_2.h5"]
    assert kx.load_catalog(tmp_path / "out").n_files.tolist() == [2, 1, 1]


def test_a_name_that_gives_no_scan_variable_is_pointed_out(cook, tmp_path):
    for stem in ("DCR_19V_S0C", "DCR_19p5V_S0C", "DCR_S0C"):
        add_run(tmp_path / "raw", stem)
    done = cook('[defaults]\nscan_from_name = "DCR_{bias_v}V"')
    assert np.array_equal(kx.load_catalog(tmp_path / "out").bias_v, [19, 19.5, np.nan], equal_nan=True)
    assert re.search(r"DCR_S0C: .*scan_from_name", done.stderr)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[defaults]\nshuter = "1us"', "[defaults], shuter: unknown key. Did you mean shutter?"),
        ('[[runs]]\nmatch = "*"\n[[runs]]\nmatch = "*"\nclok = 1', "[[runs]] number 2, clok"),
        ("[default]", "Did you mean defaults?"),
        ('shutter = "1us"', "belongs under [defaults]"),
        ('[runs]\nmatch = "*"', "under [[runs]]"),
        ('[[runs]]\nshutter = "1us"', "match: missing"),
        ('[[runs]]\nmatch = "drak/*"', "'drak/*' matches no run. Runs have names like dark/DCR_19V_ORT"),
        ('[defaults]\nscan_from_name = "T{t}C"', "fits none"),
        ('[defaults]\nscan_from_name = "{a}{b}"', "text between"),
        ("[defaults]\nscan = { status = 1 }", "column status already"),
        ("[defaults]\nscan = { t = nan }", "finite number"),
        ("[defaults]\nshutter = 200", "200 ns is 200e-9"),
        ("[defaults]\nnframes = true", "nframes"),
        ("[defaults]\na = [[1, 40]]\nb = [[1, 1]]", "no pixel"),
        ('[defaults]\nmask = "gone.json"', "gone.json"),
        ('[defaults]\ncalibration = "gone.h5"', "gone.h5"),
        ('[cluster]\nqueue = "short\\necho hello"', "[cluster], queue"),
        ('[cluster]\ninterface = "$(hostname)"', "[cluster], interface"),
        ('[cluster]\nmemory = "8 apples"', "[cluster], memory"),
        ("[defaults\n", "line 1"),
        ('[defaults]\nanalyses = ["drfit"]', "'drfit' is no analysis"),
        ('[defaults]\nanalyses = ["lab.py:f"]', "mylab:brightness"),
        ('[defaults]\nanalyses = ["no_such_lab:f"]', "there is no no_such_lab.py"),
        ('[defaults]\nanalyses = ["json:loads"]', "has no measurement loads"),
        ("[defaults.options.coincidence]\nmax_lag = 1", "Did you mean coincidences?"),
        ("[defaults.options.coincidences]\nmaxlag = 1", "Did you mean max_lag?"),
        ('[defaults.options.coincidences]\nwrap = "no"', "true or false"),
        ('[defaults.options.coincidences]\nwindow_s = "5 m"', "window_s: '5 m' is not a time"),
        ('[defaults.options.coincidences]\ncalibration = "gone.h5"', "gone.h5"),
        ("[defaults.options.find_pairs]\nmax_lag = 1", "no run gets it"),
        ('[defaults.options.crosstalk]\neither = "drak/*"', "either: 'drak/*' matches no run"),
        ("[defaults.options.crosstalk]\neither = 3", "the name of a run"),
        ("[defaults]\noptions = { dcr = 1 }", "table of keywords"),
    ],
)
def test_a_mistake_is_named_before_any_work(cook, tmp_path, text, message):
    add_run(tmp_path / "raw" / "dark", "DCR_19V_ORT")
    done = cook(text)
    assert done.exit_code == 2
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    example = REPOSITORY / "examples" / "cluster.toml"
    (tmp_path / "windows.toml").write_text(example.read_text("utf-8"), encoding=encoding, newline="\r\n")
    assert read_recipe(tmp_path / "windows.toml") == read_recipe(example)


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("run[1]/*", "run[1]/A_ORT", True),
        ("run[1]/*", "run1/A_ORT", False),
        ("dcr_*", "day/one/DCR_S0C", True),
        ("day*", "day/DCR_S0C", False),
        ("day\\*", "day/one/DCR_S0C", True),
        ("./A_ORT", "A_ORT", True),
        ("./A_ORT", "day/A_ORT", False),
    ],
)
def test_patterns(pattern, name, expected):
    assert matches(pattern, name) is expected


@pytest.mark.parametrize(
    ("template", "name", "expected"),
    [
        ("{v}V", "dev/DCR_21.5V_S0C", {"v": 21.5}),
        ("{t}C/{board}_DCR", "cold/-20C/D0_DCR_S0C", {"t": -20, "board": "D0"}),
        ("{t}C", "20C/DCR_S0C", {"t": 20}),
        ("DCR_{v}V", "DCR_19mV_S0C", {"v": "19m"}),
        ("{v}V", "20240101_19V_S0C", {"v": 19}),
        ("{v}V", "chip3_22V_S0C", {"v": 22}),
        ("{v}V", "3/5V_S0C", {"v": 5}),
        ("{run}_{v}V", "DCR_2_19V_S0C", {"run": 2, "v": 19}),
        ("DCR_{v}V", "OLDDCR_19V_S0C", None),
    ],
)
def test_scan_variables_from_names(template, name, expected):
    assert values_in(name, template) == expected


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{v}V", "DCR_19_5V_S0C"),
        ("{v}V", "DCR 19 25V_S0C"),
        ("{v}V", "bias19_5V_S0C"),
        ("{t}C", "-20_5C/DCR_S0C"),
        ("DCR_{v}", "DCR_19_5_S0C"),
        ("DCR_{v}", "DCR_19_5V_S0C"),
        ("{f}Hz", "LED_1,000Hz_S0C"),
    ],
)
def test_a_number_that_can_be_read_in_two_ways_gives_no_value(template, name):
    values, (note,) = scan_in(name, template)
    assert values == {}
    assert "one number or two" in note


def test_half_of_a_decimal_is_not_catalogued(cook, raw, out):
    for stem in ("DCR_19V_S0C", "DCR_19_5V_S0C"):
        add_run(raw, stem)
    assert "'19_5' in the name" in cook('[defaults]\nscan_from_name = "{bias_v}V"').stderr
    assert np.array_equal(kx.load_catalog(out).bias_v, [19, np.nan], equal_nan=True)


@pytest.mark.slow
def test_bursts_are_left_out_on_request(cook, raw, out):
    kx.simulate(raw, n_files=1, nframes=200, tail=False, bursts=3)
    hits = naive.counts_of(add_run(raw, "A_S0C")).sum(axis=(0, 1))
    most = int(np.median(hits))

    def frames(value):
        cook(f'[defaults]\nanalyses = []\nclock = "10MHz"\ndrop_bursts = {value}')
        return [int(kx.load(out / name)["hitmap"].n_frames.max()) for name in ("A_S0C.h5", "SIM_ORT.h5")]

    assert frames("true") == [len(hits), 197]
    assert "No bursts are left out" in kx.load_catalog(out).notes[0]
    assert frames(most)[0] == (hits <= most).sum()


def test_masks_add_up(cook, raw, out, tmp_path):
    add_run(raw, "A_S0C")
    for name, pixel in (("a", (1, 2)), ("b", (3, 4))):
        kx.save_mask(tmp_path / f"{name}.json", [pixel])
    flags = ("--mask", tmp_path / "a.json", "--mask", tmp_path / "b.json")
    for arguments in (("", *flags), ('[defaults]\nmask = ["../a.json", "../b.json"]', "--force")):
        assert cook(*arguments).exit_code == 0
        assert np.argwhere(kx.load(out / "A_S0C.h5")["dcr"].masked.values).tolist() == [[1, 2], [3, 4]]


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("root", ["raw", "latest/.."])
def test_a_link_does_not_take_a_run_away_from_its_rule(cli, raw, out, tmp_path, root):
    for folder in ("run1", "run2_8us"):
        add_run(raw / folder, "DCR_S0C", shutter_s=0)
    for link in (raw / "latest", tmp_path / "latest"):
        link.symlink_to(raw / "run2_8us")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[defaults]\nshutter = "200ns"\n[[runs]]\nmatch = "run2_8us/*"\nshutter = "8us"')
    assert cli("reprocess", tmp_path / root, "--out", out, "--recipe", recipe).exit_code == 0
    runs = kx.load_catalog(out)
    assert dict(zip(runs.folder, runs.shutter_s, strict=True)) == {"run1": 200e-9, "run2_8us": 8e-6}


_VALUES = ["1", "-1", "1e400", "9" * 400, "true", '""', '"~nobody-here/x"', '"\\u0000"', '"{"', "2020-01-01"]
_VALUES += ["[]", "[[]]", "[[1, 2], [3]]", '[["a", "b"]]', "{}", "{ a = [] }", "[{}]", '"1 B"', '". GB"']


@settings(max_examples=300)
@given(st.sampled_from(["[defaults]", "[cluster]", ""]), st.data())
def test_any_value_is_accepted_or_refused_in_words(tmp_path, table, data):
    model = {"[defaults]": Rule, "[cluster]": BatchJobs, "": Recipe}[table]
    key, value = data.draw(st.sampled_from(list(model.model_fields))), data.draw(st.sampled_from(_VALUES))
    (tmp_path / "recipe.toml").write_text(f"{table}\n{key} = {value}")
    try:
        outcome = read_recipe(tmp_path / "recipe.toml").model_dump_json()
    except kx.KelpieError as error:
        outcome = str(error)
    assert key in outcome


def test_the_manual_lists_every_key():
    page = "".join(
        (REPOSITORY / "docs" / name).read_text("utf-8") for name in ("campaigns.md", "batch-systems.md")
    )
    assert [key for key in (*Rule.model_fields, *BatchJobs.model_fields) if f"`{key}`" not in page] == []
