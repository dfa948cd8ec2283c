"""A recipe runs the measurements of a user's module, and gives any analysis its options."""

import importlib
import sys

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._campaign.recipes import modules
from kelpiex._schema.provenance import Provenance
from tests import naive
from tests.campaign.own_module import MODULE, SIGNAL, assert_workers_run_the_module, n_lit, write_module
from tests.support.campaigns import add_run, statuses

TRIAL = "A_S0C1"  # a few of its frames show the type of a sum
RECIPE = '[defaults]\nanalyses = ["dcr", "mylab:brightness"]\n'


@pytest.fixture
def module(tmp_path):
    return write_module(tmp_path / "recipes")


@pytest.mark.slow
def test_the_result_is_in_the_file_the_catalogue_and_the_report(cli, cook, module, reads, raw, out):
    lit = n_lit(add_run(raw, "A_S0C", (1, 2)))
    above = int(np.median(lit))
    assert cook(f"{RECIPE}[defaults.options.brightness]\nabove = {above}").exit_code == 0
    assert reads() == [TRIAL, "A_S0C1", "A_S0C2"]
    assert sorted(path.name for path in module.parent.iterdir()) == ["labtools.py", "mylab.py", "recipe.toml"]

    module.unlink()
    assert np.array_equal(kx.load(out / "A_S0C.h5")["brightness"].frames, np.bincount(lit, minlength=1025))
    assert kx.load_catalog(out).brightness_bright.tolist() == [(lit >= above).sum()]
    assert cli("report", out).exit_code == 0
    assert "brightness" in (out / "report.html").read_text(encoding="utf-8").lower()


@pytest.mark.slow
def test_its_version_and_options_redo_the_run_and_its_sums_are_kept(cook, module, reads, raw, out):
    data = add_run(raw, "A_S0C")

    def status(text=RECIPE):
        return statuses(cook(text).stdout)["A_S0C.h5"]

    assert [status(), status()] == ["done", "skipped"]
    assert status(f"{RECIPE}[[runs]]\nmatch = 'A*'\n[runs.options.brightness]\nabove = 5") == "done"
    assert status() == "done"
    module.write_text("# A comment moves every line.\n" + MODULE.replace("1 / 0", "2 / 0"))
    assert status() == "skipped"
    module.write_text(MODULE.replace("version=1", "version=2"))
    assert status() == "done"

    data += add_run(raw, "A_S0C", (2,), seed=3)
    reads()
    assert (status(), reads()) == ("done", [TRIAL, "A_S0C2"])
    assert np.array_equal(
        kx.load(out / "A_S0C.h5")["brightness"].frames, np.bincount(n_lit(data), minlength=1025)
    )


def test_one_may_compute_at_once_and_on_a_selection(cook, module, raw, out):
    counts = naive.counts_of(add_run(raw, "A_S0C", (1, 2)))
    assert cook("", "--analyses", "mylab:impatient").exit_code == 0
    result = kx.load(out / "A_S0C.h5")["impatient"]
    assert (result["frames"], result["first"]) == (counts.shape[-1], counts[..., :10].sum())


def test_sums_of_edited_code_are_not_mixed_with_earlier_ones(cook, module, raw, out):
    edited = MODULE.replace("return np.bincount", "return doubled(1) * np.bincount")
    module.write_text(edited)
    data = add_run(raw, "A_S0C")
    cook(RECIPE)
    (module.parent / "labtools.py").write_text("def doubled(values):\n    return values\n")
    data += add_run(raw, "A_S0C", (2,), seed=3)
    cook(RECIPE)
    assert kx.load(out / "A_S0C.h5")["brightness"].frames.sum() == len(n_lit(data))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raises", "ZeroDivisionError: division by zero (mylab.py, line"),
        ("raises_in_a_tile", "nothing"),
        ("cannot_be_saved", "cannot be saved"),
    ],
)
def test_one_that_raises_fails_by_name_and_is_tried_again(cook, module, raw, out, name, cause):
    add_run(raw, "A_S0C")
    for _ in range(2):
        done = cook("", "--analyses", f"mylab:{name},dcr", "--analyses", "mylab:brightness")
        assert (done.exit_code, statuses(done.stdout)) == (1, {"A_S0C.h5": "failed"})
        assert f"Error: A_S0C: The analysis {name} failed: " in done.stderr
        assert cause in done.stderr
    assert kx.load_catalog(out).analyses.tolist() == ["brightness dcr hitmap quality"]


def test_a_mistake_in_the_module_is_named_before_any_work(cook, module, raw, out):
    add_run(raw, "A_S0C")
    module.write_text("import kelpiex\nimport not_installed\n")
    done = cook(RECIPE)
    assert (done.exit_code, out.exists()) == (2, False)
    assert "No module named 'not_installed' (mylab.py, line 2)" in done.stderr


@pytest.mark.slow
def test_a_keyword_takes_a_time_or_another_run_which_is_then_an_input(cook, module, raw, out):
    lit = naive.counts_of(add_run(raw, "LED_S0C")).sum()
    dark = naive.counts_of(add_run(raw / "dark", "DCR_S0C", seed=1)).sum()
    assert cook(SIGNAL).exit_code == 0
    runs = kx.load_catalog(out)
    assert (runs.signal_net.tolist(), runs.signal_gate[0]) == ([2 * lit - dark, 2 * dark], 20e-9)
    assert ("dark", str(raw / "dark" / "DCR_S0C")) in [
        e[:2] for e in Provenance.of(kx.load(out / "LED_S0C.h5")["signal"]).inputs
    ]
    dark += naive.counts_of(add_run(raw / "dark", "DCR_S0C", (2,), seed=2)).sum()
    cook(SIGNAL)
    assert kx.load_catalog(out).signal_net[0] == 2 * lit - dark


def test_the_options_of_one_analysis_come_before_the_shared_keys(cook, raw, out):
    add_run(raw, "SPDC_ORT")
    text = """
        [defaults]
        clock = "10MHz"
        max_lag = 5
        window = "10ns"
        [defaults.options.coincidences]
        a = [[3, 4]]
        b = [[20, 20]]
        max_lag = 3
        [[runs]]
        match = "SPDC*"
        options.coincidences.bin_s = "224.7ps"
    """
    assert cook(text).exit_code == 0
    result = kx.load(out / "SPDC_ORT.h5")["coincidences"]
    assert (result.sizes["lag"], result.sizes["delta"]) == (4, 2 * 44 + 1)


@pytest.mark.slow
def test_workers_that_cannot_import_the_module_run_it(cli, tmp_path):
    assert_workers_run_the_module(cli, tmp_path, "--workers", 1)


def test_a_package_that_was_imported_before_is_not_taken_for_the_recipes(tmp_path, monkeypatch):
    (tmp_path / "shelf").mkdir()
    for name in ("shelf/__init__.py", "shelf/part.py"):
        (tmp_path / name).touch()
    (tmp_path / "uses_shelf.py").write_text(
        "import shelf.part\nimport kelpiex as kx\n\n@kx.measurement(version=1)\ndef f(ds): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("shelf")
    modules.load(modules.OwnAnalysis("uses_shelf", "f", (tmp_path,)))
    assert "uses_shelf" not in sys.modules
    assert sys.modules.pop("shelf").part is sys.modules.pop("shelf.part")
