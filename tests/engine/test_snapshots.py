"""A user's sum is that of the function as it was when the sum was asked for."""

import importlib
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.sparse import coo_array

import kelpiex as kx
from kelpiex._engine.snapshot import Snapshot
from tests import naive
from tests.support.marks import slow

HELPER = """
CUT = 100
def late(tile):
    return (tile.value > CUT).sum()
"""
LAB = """
import dataclasses, enum, functools, logging, threading, typing
import numpy as np
import labhelper

CUT, CUTS, NAMES = 100, np.array([100]), {"a", "b", "c", "d"}
LOCK, LOG = threading.Lock(), logging.getLogger()

class Edge(enum.Enum):
    LATE = 1

class Window(typing.NamedTuple):
    start: int

@dataclasses.dataclass
class Above:
    cut: int = 100
    edge: Edge = Edge.LATE
    def __call__(self, tile):
        with LOCK:
            LOG.debug("%s", NAMES)
            return (tile.value > Window(self.cut).start).sum() * (self.edge is Edge.LATE)
    def method(self, tile):
        return self(tile)

class Settings:
    cut = 100

above = Above()
method = above.method

def by_global(tile):
    return (tile.value > CUT).sum()
def by_array(tile):
    return (tile.value > CUTS[0]).sum()
def by_class(tile):
    return (tile.value > Settings.cut).sum()
def by_module(tile):
    return labhelper.late(tile)
def by_import(tile):
    from labhelper import late
    return late(tile)
@functools.cache
def cut():
    return CUT
def by_cache(tile):
    return (tile.value > cut()).sum()
def closure():
    cut = 100
    def change(to):
        nonlocal cut
        cut = to
    return lambda tile: (tile.value > cut).sum(), change
by_closure, change_closure = closure()

def change(to):
    global CUT
    CUT = CUTS[0] = Settings.cut = above.cut = labhelper.CUT = to
    change_closure(to)
"""
COMPILED = """
import numba
@numba.njit(nogil=True)
def count(values):
    return (values > CUT).sum()
def by_numba(tile):
    return count(tile.value)
@numba.vectorize
def is_late(value):
    return value > CUT
def by_ufunc(tile):
    return is_late(tile.value).sum()
"""
WAYS = ["by_global", "by_array", "by_class", "by_module", "by_import", "by_cache", "by_closure"]
WAYS += ["above", "method"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    codes = naive.codes_of(naive.write_run(folder, "A_ORT", (1, 2), 40))
    return kx.open_run(folder, nframes=40), codes.reshape(1024, -1).clip(0).astype(np.int64)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "labhelper.py").write_text(HELPER)
    (tmp_path / "lab.py").write_text(LAB + COMPILED)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("lab")
    del sys.modules["lab"], sys.modules["labhelper"]


@pytest.mark.parametrize("name", [*WAYS, *slow("by_numba", "by_ufunc")])
def test_sums_made_in_a_loop_keep_their_own_values(run, lab, name):
    sums = {}
    for cut in (100, 900):
        lab.change(cut)
        sums[f"above_{cut}"] = kx.sum_tiles(run[0], getattr(lab, name), coords={})
    lab.change(500)
    found = xr.Dataset(sums).compute()
    assert [found.above_100, found.above_900] == [(run[1] > cut).sum() for cut in (100, 900)]
    assert lab.CUT == lab.Settings.cut == lab.above.cut == lab.labhelper.CUT == 500


def test_a_copy_that_sets_a_modules_variable_reaches_that_modules_functions(run, lab):
    helper = lab.labhelper

    def late(tile):
        helper.CUT = 900
        return helper.late(tile)

    assert (kx.sum_tiles(run[0], late, coords={}), helper.CUT) == ((run[1] > 900).sum(), 100)


@pytest.mark.slow
def test_an_identity_is_the_same_in_another_process_and_folder_and_ignores_comments(lab, tmp_path):
    names = [*WAYS, "by_numba", "by_ufunc"]
    (other := tmp_path / "elsewhere").mkdir()
    (other / "labhelper.py").write_text("# A comment.\n" + HELPER)
    (other / "lab.py").write_text("\n\n" + LAB + COMPILED)
    script = "import lab; from kelpiex._engine.snapshot import Snapshot\n"
    script += f"print(*(Snapshot.of(getattr(lab, name)).identity for name in {names}))"
    lab.count(np.arange(3)), lab.is_late(np.arange(3))
    ours = [Snapshot.of(getattr(lab, name)).identity for name in names]
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        said = subprocess.check_output([sys.executable, "-c", script], cwd=other, env=environment, text=True)
        assert dict(zip(names, said.split(), strict=True)) == dict(zip(names, ours, strict=True))
    assert len(set(ours)) == len(names)


def test_what_cannot_be_copied_is_named(run):
    numbers = (n for n in range(9))

    def draws(tile):
        return next(numbers)

    with pytest.raises(kx.KelpieError, match=r"Cannot copy draws.*generator"):
        kx.sum_tiles(run[0], draws, coords={})


def by_pixel(tile):
    return np.bincount(tile.pixel, minlength=1024)


def as_map(tile):
    return xr.DataArray(by_pixel(tile).reshape(32, 32), {"row": range(32), "col": range(32)})


MAP, FLAT = {"row": range(32), "col": range(32)}, {"pixel": range(1024)}


@pytest.mark.parametrize(
    ("function", "coords"),
    [
        (lambda tile: as_map(tile).T, MAP),
        (lambda tile: as_map(tile).isel(row=slice(None, None, -1)), MAP),
        (lambda tile: as_map(tile).to_pandas().iloc[::-1], MAP),
        (lambda tile: pd.Series(tile.pixel).value_counts(), FLAT),
        (lambda tile: Counter(tile.pixel.tolist()), FLAT),
        (lambda tile: coo_array((np.ones_like(tile.pixel), np.divmod(tile.pixel, 32)), (32, 32)), MAP),
        (lambda tile: by_pixel(tile).astype(np.uint64), FLAT),
        (lambda tile: by_pixel(tile).tolist(), FLAT),
    ],
)
def test_labels_and_other_containers_are_honoured(run, function, coords):
    found = kx.sum_tiles(run[0], function, coords=coords).values.ravel()
    np.testing.assert_array_equal(found, (run[1] > 0).sum(1), strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tile: as_map(tile).rename(row="y"), "dimensions"),
        (lambda tile: as_map(tile).assign_coords(row=range(1, 33)), "label 32 along row"),
    ],
)
def test_labels_that_do_not_fit_are_refused(run, function, message):
    with pytest.raises(kx.KelpieError, match=message):
        kx.sum_tiles(run[0], function, coords=MAP).compute()


def test_what_lies_under_a_mask_is_not_added(run):
    found = kx.sum_tiles(run[0], lambda t: np.ma.array(by_pixel(t), mask=np.arange(1024) < 512), coords=FLAT)
    assert found.sum() == (run[1][512:] > 0).sum()


def test_the_type_comes_from_the_data_also_if_its_first_frames_hold_nothing(run):
    def weighted(tile):
        chosen = (tile.value > 600) & (tile.file == 1)
        return np.bincount(tile.pixel[chosen], tile.value[chosen] * 0.0749, 1024)

    second = run[1][:, 40:]
    assert float(kx.sum_tiles(run[0], weighted, coords=FLAT).sum()) == pytest.approx(
        second[second > 600].sum() * 0.0749, rel=1e-12
    )
    phasor = kx.sum_tiles(run[0], lambda tile: np.exp(0.01j * tile.value).sum(), coords={})
    assert complex(2 * phasor) == pytest.approx(2 * np.exp(0.01j * run[1][run[1] > 0]).sum())


@pytest.mark.parametrize("load", [False, True])
def test_a_measurement_changes_neither_its_run_nor_its_options(run, load):
    @kx.measurement
    def rough(ds, *, cuts=[400]):  # noqa: B006
        ds.time_series[:] = 0
        ds.attrs["run"] = "changed"
        cuts.append(0)
        return xr.Dataset({"n_cuts": len(cuts)})

    ds, cuts = run[0].compute() if load else run[0], [1, 2]
    assert [rough(ds).n_cuts, rough(ds).n_cuts, rough(ds, cuts=cuts).n_cuts] == [2, 2, 3]
    assert (cuts, (ds.time_series > 0).sum()) == ([1, 2], (run[1] > 0).sum())
    assert ds.attrs["run"] != "changed"
