"""A campaign calls a user's function once a run, and reuses its numbers only while it is the same."""

import importlib
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kelpiex as kx
from tests import naive
from tests.support.campaigns import N_FRAMES, add_run, process, statuses, wait_until
from tests.support.marks import slow

COUNTED = """
from pathlib import Path
import xarray as xr
import kelpiex as kx

def called(name, ds):
    with open(Path(__file__).with_name(name), "a") as log:
        print(Path(ds.attrs["run"]).name, ds.sizes["frame"], file=log)

@kx.measurement(version=1)
def lazy(ds, *, dark: xr.Dataset | None = None):
    called("lazy", ds)
    hits = kx.sum_tiles(ds, lambda tile: tile.value.sum(), coords={})
    return xr.Dataset({"hits": hits, "dark": 0 if dark is None else kx.hitmap(dark).hits.sum().variable})

@kx.measurement(version=1)
def eager(ds):
    global CUT
    called("eager", ds)
    found = []
    for CUT in (0, 1):
        found.append(int(kx.sum_tiles(ds, lambda tile: (tile.value > CUT).sum(), coords={})))
    return xr.Dataset({"above": ("cut", found)})
"""
RECIPE = '[defaults]\nanalyses = ["counted:lazy", "counted:eager"]\noptions.lazy.dark = "DARK*"\n'


@pytest.fixture
def calls(tmp_path):
    """Gives the runs that the functions were called for since it was last called, with their frames."""
    (folder := tmp_path / "recipes").mkdir()
    (folder / "counted.py").write_text(COUNTED)

    def since():
        logs = [folder / name for name in ("lazy", "eager")]
        lazy, eager = (sorted(log.read_text().splitlines()) if log.exists() else [] for log in logs)
        for log in logs:
            log.unlink(missing_ok=True)
        assert lazy == eager
        return lazy

    return since


@pytest.mark.parametrize("flags", slow((), ("--workers", 1)))
def test_a_function_is_called_once_for_each_run(cook, calls, raw, out, flags):
    lit, dark = add_run(raw, "LED_S0C"), add_run(raw, "DARK_S0C", seed=1)
    assert cook(RECIPE, *flags).exit_code == 0
    assert calls() == ["DARK_S0C 40", "LED_S0C 40"]
    assert (cook(RECIPE, *flags).exit_code, calls()) == (0, [])
    lit += add_run(raw, "LED_S0C", (2,), seed=2)
    assert (cook(RECIPE, *flags).exit_code, calls()) == (0, ["LED_S0C 80"])

    tree, counts = kx.load(out / "LED_S0C.h5"), naive.counts_of(lit)
    assert (tree["lazy"].hits, tree["lazy"].dark) == (counts.sum(), naive.counts_of(dark).sum())
    assert tree["eager"].above.values.tolist() == [(counts > cut).sum() for cut in (0, 1)]


@pytest.mark.slow
def test_watching_calls_it_once_for_each_state_of_a_run(calls, raw, out, tmp_path):
    def has(n_frames):
        assert child.poll() is None, child.communicate()[1]
        return (out / "catalog.h5").exists() and kx.load_catalog(out).n_frames.tolist() == [n_frames]

    (recipe := tmp_path / "recipes" / "recipe.toml").write_text(RECIPE.partition("options")[0])
    naive.write_run(raw, "LED_S0C", (1, 2), N_FRAMES)
    naive.write_metadata(raw, naive.record("LED", "S0C", 2, N_FRAMES))
    with process("reprocess", raw, "--out", out, "--recipe", recipe, "--watch") as child:
        wait_until(lambda: has(80))
        assert calls() == ["LED_S0C 80"]
        add_run(raw, "LED_S0C", (3,), seed=3)
        wait_until(lambda: has(120))
        assert calls() == ["LED_S0C 120"]


MODULE = """
import numpy as np
import xarray as xr
import kelpiex as kx
import weights

CUT = 100 * {cut}

def counter(first_pixel):
    def count(tile, region):
        chosen = (tile.value > CUT) & (tile.pixel >= first_pixel) & region[tile.pixel]
        return weights.weighted(chosen.sum())
    return count

count = counter(10 * {first_pixel})

@kx.measurement(version=1)
def spot(ds, *, region: str = "", load_at_once: bool = False):
    loaded = np.load(region) if load_at_once else None
    def in_region(tile):
        return count(tile, np.load(region) if loaded is None else loaded)
    return xr.Dataset({{"hits": kx.sum_tiles(ds, in_region, coords={{}})}})
"""
START = {"cut": 1, "first_pixel": 1, "weight": 1, "last_pixel": 10}
CHANGES = st.tuples(st.sampled_from(list(START)), st.integers(2, 9))


def write(state):
    Path("spots.py").write_text(MODULE.format(**state))
    Path("weights.py").write_text(f"WEIGHT = {state['weight']}\ndef weighted(n):\n    return WEIGHT * n\n")
    np.save("region.npy", np.arange(1024) <= 100 * state["last_pixel"])


def expected(data, cut, first_pixel, weight, last_pixel):
    codes = naive.codes_of(data).reshape(1024, -1)[10 * first_pixel : 100 * last_pixel + 1]
    n_hits = (codes > 100 * cut).sum()
    assert n_hits > 0
    return weight * n_hits


@pytest.mark.slow
@settings(max_examples=4)
@given(st.lists(st.tuples(st.none() | CHANGES, st.booleans()), min_size=1, max_size=3))
@example([((name, 5), True) for name in START])
@example([((name, 5), False) for name in START])
def test_a_number_is_that_of_the_code_and_files_as_they_were_when_it_was_asked_for(cli, steps):
    """Each step may change a global, a closure, a helper module or an option's file, and may add a file."""

    def campaign():
        done = cli("reprocess", "raw", "--out", "out", "--recipe", "recipe.toml")
        assert kx.load("out/A_ORT.h5")["spot"].hits == expected(data, **state), done.stderr
        return statuses(done.stdout)["A_ORT.h5"]

    def asked_and_then_changed():
        with mock.patch.multiple(sys, path=[str(Path.cwd()), *sys.path], dont_write_bytecode=True):
            importlib.invalidate_caches()
            spots = importlib.import_module("spots")
        del sys.modules["spots"], sys.modules["weights"]
        result = spots.spot(kx.open_run("raw"), region="region.npy", load_at_once=True)
        spots.CUT = spots.weights.WEIGHT = spots.count.__closure__[0].cell_contents = 77
        return result, expected(data, **state)

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("recipe.toml").write_text(
            '[defaults]\nanalyses = ["spots:spot"]\noptions.spot.region = "region.npy"'
        )
        state, lazy, data = dict(START), [], add_run(Path("raw"), "A_ORT")
        write(state)
        assert campaign() == "done"
        for number, (change, grows) in enumerate(steps, start=2):
            lazy.append(asked_and_then_changed())
            before, state = state, state | dict([change] if change else [])
            write(state)
            if grows:
                data += add_run(Path("raw"), "A_ORT", (len(data) // (N_FRAMES * 2048) + 1,), seed=number)
            assert campaign() == ("done" if grows or state != before else "skipped")
        assert [int(result.hits) for result, _ in lazy] == [number for _, number in lazy]
