"""`kx.sum_tiles` and `@kx.measurement`."""

from unittest import mock

import numba
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._camera import blocks
from kelpiex._engine import graph
from tests.engine.operations import NFRAMES, OPERATIONS, WAYS_IN, observed, write_twin

PIXELS = {"pixel": range(1024)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    twin = write_twin(folder)
    return WAYS_IN["open_run"](folder), twin


@pytest.fixture(autouse=True)
def small_tiles():
    with (
        mock.patch.multiple(graph, MIN_TASK_FRAMES=1, MAX_TASK_FRAMES=9),
        mock.patch.object(blocks, "TILE", 4),
    ):
        yield


def codes_by_pixel(tile):
    own = slice(tile.starts[tile.n_own])
    return np.bincount(tile.pixel[own], tile.value[own], 1024).astype(np.int64)


def products_by_lag(tile):
    n = np.diff(tile.starts)
    assert (np.diff(tile.frame_in_file) == 1).all()
    return [n[: tile.n_own][: len(n[lag:])] @ n[lag:][: tile.n_own] for lag in range(4)]


@pytest.mark.parametrize(
    "name",
    [
        "deep copy",
        "steps",
        "listed frames",
        "flagged frames",
        "region",
        "mask",
        "concat",
        "where frames",
        "load",
    ],
)
def test_tiles_hold_each_hit_once_and_look_ahead_to_the_next_gap(run, name):
    ds, twin = map(OPERATIONS[name], run)
    values, rows, cols, frames = observed(twin)
    expected = np.zeros((32, 32), np.int64)
    expected[np.ix_(rows, cols)] = np.where(values > 0, values, 0).sum(-1)
    for max_lag in (0, 2):
        found = kx.sum_tiles(ds, codes_by_pixel, coords=PIXELS, max_lag=max_lag)
        np.testing.assert_array_equal(found.values, expected.ravel(), strict=True)

    n = {
        frame: (values[..., i] > 0).sum()
        for i, frame in enumerate(frames)
        if not np.isnan(values[..., i]).all()
    }
    products = [
        sum(n[file, f] * n[file, f + lag] for file, f in n if all((file, f + k) in n for k in range(lag + 1)))
        for lag in range(4)
    ]
    assert kx.sum_tiles(ds, products_by_lag, coords={"lag": range(4)}, max_lag=3).values.tolist() == products
    assert kx.sum_tiles(ds, lambda tile: tile.n_own, coords={}) == len(n)


def test_a_tile_names_its_file_and_frames(run):
    def hits_by_frame(tile):
        hits = np.zeros((3, NFRAMES), int)
        hits[tile.file, tile.frame_in_file] = np.diff(tile.starts)
        return hits

    found = kx.sum_tiles(run[0], hits_by_frame, coords={"file": range(3), "number": range(NFRAMES)})
    np.testing.assert_array_equal(found.values.ravel(), (run[1].time_series > 0).sum(["row", "col"]))


def test_floats_negative_and_huge_sums(run):
    codes = run[1].time_series.values[run[1].time_series.values > 0].astype(np.int64)
    roots = kx.sum_tiles(run[0], lambda tile: np.sqrt(tile.value).sum(), coords={})
    assert roots.dtype == roots.compute().dtype == np.float64
    assert float(roots) == pytest.approx(np.sqrt(codes).sum(), rel=1e-12)
    assert (
        int(kx.sum_tiles(run[0], lambda tile: -(tile.value**4).sum(), coords={}))
        == -(codes**4).sum()
        < -(2**52)
    )


def test_two_functions_that_differ_in_a_value_keep_their_own_sums(run):
    def above(code):
        return kx.sum_tiles(run[0], lambda tile: (tile.value > code).sum(), coords={})

    both = xr.Dataset({"low": above(100), "high": above(900)}).compute()
    assert [both.low, both.high] == [(run[1].time_series > code).sum() for code in (100, 900)]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda tile: np.bincount(tile.value), {}, "minlength"),
        (lambda tile: 1, {}, r"shape \(\)"),
        (lambda tile: None, {"coords": {}}, "returned object"),
        (lambda tile: 0.3 if tile.file == 2 else 1, {"coords": {}}, "Always return floats"),
        ("sum", {}, "needs a function"),
        (codes_by_pixel, {"coords": {"pixel": 1024}}, "labels of each dimension"),
        (codes_by_pixel, {"coords": ["pixel"]}, "labels of each dimension"),
        (codes_by_pixel, {"coords": {"a": range(10**7), "b": range(10**7)}}, "fewer bins"),
        (codes_by_pixel, {"max_lag": -1}, "max_lag"),
    ],
)
def test_mistakes_are_named(run, function, options, message):
    with pytest.raises(kx.KelpieError, match=message):
        kx.sum_tiles(run[0], function, **{"coords": PIXELS} | options).compute()


@pytest.mark.slow
def test_a_numba_function_runs_on_worker_processes(run):
    from distributed import Client

    @numba.njit(nogil=True)
    def count(pixel):
        hits = np.zeros(1024, np.int64)
        for each in pixel:
            hits[each] += 1
        return hits

    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with Client(n_workers=1, threads_per_worker=1, **local):
        found = kx.sum_tiles(run[0], lambda tile: count(tile.pixel), coords=PIXELS).values
    np.testing.assert_array_equal(found, (run[1].time_series > 0).sum("frame").values.ravel())


@kx.measurement(version=3)
def late_hits(ds, *, after: int = 600, dark: xr.Dataset | None = None):
    """Hits late in the period."""
    return xr.Dataset({"hits": kx.sum_tiles(ds, lambda tile: (tile.value > after).sum(), coords={})})


def test_a_measurement_records_its_run_and_options_and_is_saved(run, tmp_path):
    result = late_hits(run[0] + 0, after=700, dark=run[0])
    assert result.hits.chunks is not None
    assert result.hits == (run[1].time_series > 700).sum()
    assert (result.analysis, result.measurement_version) == ("late_hits", "3")
    assert result.options.startswith("after=700, dark=<")
    assert "derived" in result.notes
    assert '"dark"' in result.inputs
    assert (result.shutter_s, result.file_frames.values.tolist()) == (1e-6, [NFRAMES] * 3)
    assert late_hits.__doc__ == "Hits late in the period."
    kx.save(tmp_path / "own.h5", result)
    xr.testing.assert_identical(kx.load(tmp_path / "own.h5")["late_hits"].to_dataset(), result.compute())


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (3, "returned a int"),
        (xr.Dataset({"shutter_s": 1}), "another name"),
        (xr.Dataset({"x": ("file", [1])}), "each file"),
    ],
)
def test_a_measurement_that_returns_something_unfit_is_named(run, result, message):
    def mine(ds):
        return result

    with pytest.raises(kx.KelpieError, match=message):
        kx.measurement(mine)(run[0])


def test_a_measurement_needs_a_name_of_its_own():
    def dcr(ds):
        return ds

    for function, message in ((dcr, "built-in"), (lambda ds: ds, "has a name")):
        with pytest.raises(kx.KelpieError, match=message):
            kx.measurement(version=1)(function)
