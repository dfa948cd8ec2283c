"""The runs of a scan take the pixel groups that were found in one of them."""

import tomllib

import pytest

import kelpiex as kx
from kelpiex._camera.settings import Options
from kelpiex._campaign.campaign import opened
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices
from kelpiex._campaign.recipes.recipe import recipe_of
from kelpiex._campaign.watch.results import Results

A, B = [(8, 8), (8, 9)], [(20, 20)]
SOURCE = {"n_files": 1, "nframes": 1500, "tail": False, "efficiency": 0.5, "spot_a": A, "spot_b": B}
RECIPE = '[defaults]\nclock = "10MHz"\nanalyses = ["coincidences"]\ngroups_from = "TOP_ORT"\n'


def groups(path):
    result = kx.load(path)["coincidences"]
    return tuple(
        sorted(set(zip(result[f"row_{arm}"].values, result[f"col_{arm}"].values, strict=True)))
        for arm in "ab"
    )


@pytest.fixture
def dip(raw):
    kx.simulate(raw, prefix="TOP", pairs_per_frame=0.5, **SOURCE)
    kx.simulate(raw, prefix="BOTTOM", light=0.001, **SOURCE)


def test_a_run_without_pairs_takes_the_groups_and_follows_their_run(dip, raw, out, cook, reads):
    assert cook(RECIPE).exit_code == 0
    assert groups(out / "BOTTOM_ORT.h5") == groups(out / "TOP_ORT.h5") == (A, B)
    reads()
    assert cook(RECIPE).exit_code == 0
    assert reads() == []

    kx.simulate(raw, prefix="TOP", first_index=2, pairs_per_frame=0.5, **SOURCE | {"spot_b": [(20, 21)]})
    assert cook(RECIPE).exit_code == 0
    assert groups(out / "BOTTOM_ORT.h5") == groups(out / "TOP_ORT.h5") == (A, [(20, 20), (20, 21)])


@pytest.mark.slow
def test_workers_take_the_same_groups(dip, out, cook):
    assert cook(RECIPE, "--workers", 2).exit_code == 0
    assert groups(out / "BOTTOM_ORT.h5") == groups(out / "TOP_ORT.h5") == (A, B)


@pytest.mark.slow
def test_a_watch_goes_back_to_earlier_runs_when_the_named_one_comes(raw, out):
    kx.simulate(raw, prefix="BOTTOM", light=0.001, **SOURCE | {"tail": True})
    (raw / "metadata.json").touch()  # the camera writes it last
    arguments = raw, recipe_of(tomllib.loads(RECIPE)), Choices(), Options(growing=True)
    with opened(out, [], lambda text: None, keep_totals=True) as campaign:
        results = Results(campaign)
        assert results.update(plan(*arguments)) == {}
        assert "there is no run 'TOP_ORT'" in kx.load(out / "BOTTOM_ORT.h5")["hitmap"].attrs["notes"]
        kx.simulate(raw, prefix="TOP", pairs_per_frame=0.5, **SOURCE | {"tail": True})
        (raw / "metadata.json").touch()  # the camera writes it last
        assert results.update(plan(*arguments)) == {"TOP_ORT": (A, B), "BOTTOM_ORT": (A, B)}
    assert groups(out / "BOTTOM_ORT.h5") == (A, B)


@pytest.mark.slow
def test_a_later_rule_may_name_the_pixels_and_the_searched_run_may_be_skipped(dip, raw, out, cook):
    kx.simulate(raw, prefix="OWN", **SOURCE)
    rules = '[[runs]]\nmatch = "TOP*"\nskip = true\n[[runs]]\nmatch = "OWN*"\na = [[1, 1]]\nb = [[5, 5]]\n'
    assert cook(RECIPE + rules).exit_code == 0
    assert groups(out / "BOTTOM_ORT.h5") == (A, B)
    assert groups(out / "OWN_ORT.h5") == ([(1, 1)], [(5, 5)])


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (RECIPE.replace("TOP", "TIP"), "groups_from: 'TIP_ORT' matches no run"),
        (RECIPE.replace("TOP_ORT", "*"), "could be any of"),
        (RECIPE + "a = [[1, 1]]\nb = [[5, 5]]\n", "given twice"),
    ],
)
def test_mistakes_are_named(dip, cook, recipe, cause):
    assert cause in cook(recipe, "--dry-run").stderr
