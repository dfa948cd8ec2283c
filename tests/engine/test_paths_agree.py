"""The accelerator, the xarray path and naive NumPy give the same integers."""

import pickle
from unittest import mock

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._camera import blocks
from kelpiex._engine import graph
from kelpiex._engine.frames import frames_of
from kelpiex._engine.tally import Tally, as_dataset, merge, packed
from tests import naive

NFRAMES, N_FILES = 23, 3
TOTAL = NFRAMES * N_FILES
FRAMES = [(file, number) for file in range(N_FILES) for number in range(NFRAMES)]
IDLE = [0, 1, 30]
PIXEL = st.tuples(st.integers(0, 31), st.integers(0, 31))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Random bytes reach every code and count; half of the pixels are empty."""
    folder = tmp_path_factory.mktemp("runs")
    rng = np.random.default_rng(5)
    pixels = rng.integers(0, 2**14, (32, 32, TOTAL)) * (rng.random((32, 32, TOTAL)) < 0.5)
    pixels[..., IDLE] = 0
    words = np.frombuffer(naive.bytes_of(pixels), ">u4").reshape(TOTAL, 512).copy()
    words[IDLE[1]] = 0x00038007
    words[:, 1:] |= rng.integers(0, 16, (TOTAL, 511), np.uint32) << 28
    for program in ("ORT", "ORC"):
        for file, part in enumerate(np.split(words, N_FILES)):
            (folder / f"x_{program}{file + 1}.bin").write_bytes(part.tobytes())
    options = {"nframes": NFRAMES, "shutter_s": 1e-6, "clock_period_s": 612e-9}
    values = {"ORT": naive.codes_of(words.tobytes()), "ORC": naive.counts_of(words.tobytes())}
    return {program: (kx.open_run(folder, program=program, **options), values[program]) for program in values}


@pytest.mark.parametrize("program", ["ORT", "ORC"])
def test_every_value_on_either_side_of_a_word_and_a_long_saturation(tmp_path, program):
    every = np.arange(2**14).reshape(32, 32, 16)
    one_hit = np.zeros((32, 32, 1024), int)
    one_hit.reshape(1024, 1024)[np.diag_indices(1024)] = 1  # too small for a photon, but not idle
    pixels = np.concatenate([every, every[:, ::-1], np.full((32, 32, 70), 2**14 - 1), one_hit], axis=-1)
    (tmp_path / f"x_{program}1.bin").write_bytes(data := naive.bytes_of(pixels))
    run = kx.open_run(tmp_path, nframes=pixels.shape[-1]).assign_coords(valid=True)
    values = naive.codes_of(data) if program == "ORT" else naive.counts_of(data)
    hitmap, events = kx.hitmap(run).compute(), kx.events(run).compute()
    np.testing.assert_array_equal(hitmap.hits, (values > 0 if program == "ORT" else values).sum(-1))
    assert hitmap.idle_frames == 0
    listed = np.zeros_like(values)
    listed[events.row, events.col, events.frame] = events["code" if program == "ORT" else "count"]
    np.testing.assert_array_equal(listed, np.maximum(values, 0))


def expect_maps(ds, values, masked, is_idle, files, drop_idle):
    values = np.where(masked[..., None] | (is_idle & drop_idle), np.nan, values)
    timestamps = "time_series" in ds
    per_frame = (values > 0) if timestamps else np.nan_to_num(values)
    names = ["hitmap", "dcr", "drift", *(["code_histogram"] if timestamps and not drop_idle else [])]
    results = kx.analyse(ds, names, drop_idle=drop_idle).compute()
    for name in ("hitmap", "dcr"):
        np.testing.assert_array_equal(results[name].hits, per_frame.sum(-1).astype(np.int64), strict=True)
        np.testing.assert_array_equal(results[name].n_frames, (~np.isnan(values)).sum(-1))
        assert results[name].idle_frames == is_idle.sum()
    by_file = [per_frame[..., files == file].sum(-1) for file in dict.fromkeys(files)]
    np.testing.assert_array_equal(results["drift"].hits, by_file)
    np.testing.assert_array_equal(results["drift"].n_frames.sum("file"), results["hitmap"].n_frames)
    np.testing.assert_array_equal(
        results["hitmap"].file_frames, [(files == f).sum() for f in dict.fromkeys(files)]
    )
    if not timestamps:
        np.testing.assert_array_equal(results["hitmap"].saturated_frames, (values == 511).sum(-1))
    if "code_histogram" in results:
        rows, cols, frames = np.nonzero(values > 0)
        counts = results["code_histogram"].code_counts.values
        np.subtract.at(counts, (rows, cols, values[rows, cols, frames].astype(int)), 1)
        assert not counts.any()


def expect_coincidences(ds, values, frames, a, b, options, position=lambda pixel: pixel):
    result = kx.coincidences(ds, a, b, bin_s=101 * 74.9e-12, **options).compute()
    pairs = (
        list(zip(a, b, strict=False))
        if options["pairing"] == "one_to_one"
        else [(p, q) for p in a for q in b]
    )
    expected = naive.coincidences(
        values,
        frames,
        [(position(p), position(q)) for p, q in pairs],
        options["max_lag"],
        result.sizes["delta"] // 2,
        width=101,
        period=612e3 / 74.9 if options["wrap"] else None,
    )
    for name, counts in zip(("counts", "n_frames", "outside"), expected, strict=True):
        np.testing.assert_array_equal(result[name], counts, strict=True)
    assert list(zip(result.row_b.values, result.col_b.values, strict=True)) == [q for _, q in pairs]


def mask_of(pixels):
    masked = np.zeros((32, 32), bool)
    for pixel in pixels:
        masked[pixel] = True
    return masked


COINCIDENCE_OPTIONS = st.fixed_dictionaries(
    {
        "pairing": st.sampled_from(["all", "one_to_one"]),
        "max_lag": st.sampled_from([0, 1, 3, 8, 25]),
        "wrap": st.booleans(),
        "window_s": st.sampled_from([None, 100e-9]),
    }
)


@settings(max_examples=25)
@given(
    program=st.sampled_from(["ORT", "ORT", "ORC"]),
    tile=st.integers(1, 30),
    task=st.integers(8, 80),
    workers=st.integers(1, 4),
    pixels=st.lists(PIXEL, min_size=6, max_size=6, unique=True),
    n_masked=st.integers(0, 3),
    drop_idle=st.booleans(),
    options=COINCIDENCE_OPTIONS,
)
def test_the_accelerator(runs, program, tile, task, workers, pixels, n_masked, drop_idle, options):
    ds, values = runs[program]
    masked = mask_of(pixels[6 - n_masked :])
    ds = kx.mask_pixels(ds, masked)
    assert frames_of(ds).is_compiled
    sizes = {"MIN_TASK_FRAMES": 1, "MAX_TASK_FRAMES": task}
    with (
        mock.patch.multiple(graph, **sizes),
        mock.patch.object(blocks, "TILE", tile),
        dask.config.set(num_workers=workers),
    ):
        expect_maps(ds, values, masked, np.isin(range(TOTAL), IDLE), np.arange(TOTAL) // NFRAMES, drop_idle)
        if program == "ORT":
            observed = np.where(masked[..., None], np.nan, values)
            expect_coincidences(ds, observed, FRAMES, pixels[:2], pixels[2:4], options)


def selections(size, min_size):
    lists = st.lists(st.integers(0, size - 1), min_size=min_size, max_size=40, unique=True)
    return st.slices(size).filter(lambda s: len(range(size)[s]) >= min_size) | lists | lists.map(sorted)


@settings(max_examples=40)
@given(
    program=st.sampled_from(["ORT", "ORT", "ORC"]),
    rows=selections(32, 2),
    cols=selections(32, 2),
    frames=selections(TOTAL, 1),
    chunks=st.none() | st.fixed_dictionaries({"frame": st.integers(3, 40), "row": st.sampled_from([17, 32])}),
    hide=st.booleans(),
    mask=st.booleans(),
    drop_idle=st.booleans(),
    workers=st.integers(1, 3),
    options=COINCIDENCE_OPTIONS,
)
def test_the_xarray_path(runs, program, rows, cols, frames, chunks, hide, mask, drop_idle, workers, options):
    ds, values = runs[program]
    if hide:
        seen = np.random.default_rng(0).random(values.shape) < 0.8
        ds, values = (
            ds.where(xr.DataArray(seen, dims=("row", "col", "frame"))),
            np.where(seen, values, np.nan),
        )
    kept_rows, kept_cols, kept = np.arange(32)[rows], np.arange(32)[cols], np.arange(TOTAL)[frames]
    corners = [(int(row), int(col)) for row in kept_rows[[0, -1]] for col in kept_cols[[0, -1]]]
    masked = mask_of(corners[:mask])
    ds = kx.mask_pixels(ds, masked).isel(row=rows, col=cols, frame=frames)
    ds = ds.chunk(chunks) if chunks else ds.compute().transpose("frame", "col", "row")
    values, masked = values[np.ix_(kept_rows, kept_cols, kept)], masked[np.ix_(kept_rows, kept_cols)]

    def position(pixel):
        return kept_rows.tolist().index(pixel[0]), kept_cols.tolist().index(pixel[1])

    with dask.config.set(num_workers=workers):
        expect_maps(ds, values, masked, np.isin(kept, IDLE), kept // NFRAMES, drop_idle)
        if program == "ORT":
            observed = np.where(masked[..., None], np.nan, values)
            expect_coincidences(
                ds, observed, [FRAMES[i] for i in kept], corners[:2], corners[2:], options, position
            )


def set_one_value(ds):
    ds = ds.copy(deep=True)
    ds.time_series[0, 0, IDLE[0]] = 5
    return ds


CHANGES = {
    "swapped dims": lambda ds: ds.rename(row="col", col="row"),
    "relabelled dims": lambda ds: ds.assign(time_series=(("col", "row", "frame"), ds.time_series.data)),
    "rolled": lambda ds: ds.roll(col=3),
    "gated": lambda ds: ds.assign(time_series=ds.time_series.where(ds.time_series < 500, 0)),
    "copied with other data": lambda ds: ds.copy(data={"time_series": ds.time_series.data // 2 - 100}),
    "assigned in place": set_one_value,
    "other file ids": lambda ds: ds.assign_coords(file_id=ds.file_id // 2),
    "persisted": lambda ds: ds.persist(),
    "loaded": lambda ds: ds.compute(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_dataset_never_takes_the_accelerator(runs, change):
    ds = CHANGES[change](runs["ORT"][0])
    assert not frames_of(ds).is_compiled
    expected = (ds.time_series > 0).sum("frame").transpose("row", "col")
    np.testing.assert_array_equal(kx.hitmap(ds).hits, expected)


def test_another_field_under_the_name_never_takes_the_accelerator(tmp_path):
    data = naive.write_run(tmp_path, occupancy=0.5)
    ds = kx.open_run(tmp_path, nframes=40, raw_fields=True)
    fine = ds.drop_vars("time_series").rename(fine="time_series")
    np.testing.assert_array_equal(kx.hitmap(fine).hits, (naive.pixels_of(data) % 16 > 0).sum(-1))


def test_harmless_changes_keep_the_accelerator(runs):
    ds = runs["ORT"][0]
    for same in (
        ds.copy(deep=True),
        ds.assign_coords(shutter_s=2e-6),
        ds[["time_series"]],
        ds.assign_attrs(a=1),
    ):
        assert frames_of(same).is_compiled


def test_lags_cross_a_concat_within_a_file_and_never_between_runs(runs, tmp_path):
    ds, values = runs["ORT"]
    other = naive.codes_of(naive.write_run(tmp_path, "x_ORT", [1], NFRAMES, 0.5))
    second = kx.open_run(tmp_path, nframes=NFRAMES, shutter_s=1e-6, clock_period_s=612e-9)
    joined = xr.concat([ds.isel(frame=slice(10, 23)), second, ds.isel(frame=slice(0, 10))], "frame")
    expected = np.concatenate([values[..., 10:23], other, values[..., :10]], axis=-1)
    frames = FRAMES[10:23] + [(9, number) for number in range(NFRAMES)] + FRAMES[:10]
    expect_coincidences(
        joined, expected, frames, [(0, 0)], [(5, 5)], {"pairing": "all", "max_lag": 8, "wrap": False}
    )
    assert [path.rsplit("/", 2)[1] for path in kx.hitmap(joined).file_path.values][1] == tmp_path.name


def test_a_single_row_column_or_frame(runs):
    ds, values = runs["ORC"]
    np.testing.assert_array_equal(kx.hitmap(ds.isel(frame=7)).hits, values[..., 7])
    result = kx.hitmap(kx.mask_pixels(ds, [(3, 4)]).sel(row=3))
    np.testing.assert_array_equal(result.hits.sel(row=3), values[3].sum(-1) * (np.arange(32) != 4))


@pytest.mark.parametrize("side", [1, 2**14])
def test_the_accelerator_knows_of_every_pixel_value_whether_it_fired(tmp_path, side):
    words = (np.arange(2**14) * side).astype(">u4").tobytes()
    (tmp_path / "all_ORT1.bin").write_bytes(words)
    hits = kx.hitmap(kx.open_run(tmp_path, nframes=32)).hits
    np.testing.assert_array_equal(hits, (naive.codes_of(words) > 0).sum(-1))


@pytest.mark.slow
def test_sums_are_exact_past_32_bits():
    counts = dask.array.full((1, 1, 9_000_000), 511, np.int16, chunks=(1, 1, 3_000_000))
    ds = xr.Dataset({"photon_counts": (("row", "col", "frame"), counts)})
    assert kx.hitmap(ds.where(ds.photon_counts > 0)).hits.values.item() == 511 * 9_000_000


def test_a_task_does_not_carry_the_whole_file_list(tmp_path):
    (tmp_path / "a_ORT0.bin").write_bytes(bytes(2048))
    sizes = []
    for n_files in (200, 2000):
        for number in range(1, n_files):
            (tmp_path / f"a_ORT{number}.bin").write_bytes(bytes(2048))
        with mock.patch.multiple(graph, MIN_TASK_FRAMES=20, MAX_TASK_FRAMES=20):
            tasks = dict(kx.hitmap(kx.open_run(tmp_path, nframes=1)).hits.data.dask)
        sizes.append(max(len(pickle.dumps(task)) for key, task in tasks.items() if key[0].startswith("sum-")))
    assert sizes[1] < 1.1 * sizes[0] < 6000


def test_counts_carry_past_a_byte(tmp_path):
    pixels = np.zeros((32, 32, 3000), int)
    pixels[1, 1], pixels[2, 2] = 16 * 10 + 4, 16 * 11 + 4  # codes 76 and 84 in every frame
    (tmp_path / "steady_ORT1.bin").write_bytes(naive.bytes_of(pixels))
    whole = kx.open_run(tmp_path, nframes=3000)
    for ds in (whole, whole.chunk(frame=700)):
        results = kx.analyse(ds, a=[(1, 1)], b=[(2, 2)], max_lag=1, window_s=1e-9).compute()
        assert results["code_histogram"].code_counts.values[1, 1, 76] == 3000
        assert results["coincidences"].counts.values[:, 0, 13 + 8].tolist() == [3000, 2999]


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 34)), max_size=4), min_size=1, max_size=5)
)
def test_tallies_widen_their_counters_as_counts_grow(parts):
    expected, tallies = np.zeros(4, np.int64), []
    for part in parts:
        tally = Tally({"cell": 4})
        for cell, bits in part:
            tally.add(np.array([2**bits - 1]), cell).count(np.full(300, cell))
            expected[cell] += 2**bits + 299
        tallies.append(packed({"counts": tally}))
    total = as_dataset(merge(*tallies)).counts
    assert total.dtype == np.int64
    assert total.values.tolist() == expected.tolist()
