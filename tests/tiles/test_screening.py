"""Frames that are no data reach no sum, on any path, and frames of light or of true darkness all do."""

from unittest import mock

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._camera import blocks
from kelpiex._engine.frames import frames_of
from kelpiex._physics.sensor.bursts import surplus_idle
from tests.support import recordings
from tests.support.archives import archived

N, LEADING, TRAILING, GARBAGE = 600, 40, 130, [40, 233, 234, 469]
IS_DATA = np.isin(np.arange(N), np.arange(LEADING, N - TRAILING)) & ~np.isin(np.arange(N), GARBAGE)


def opened(folder, program, *files, **options):
    return kx.open_run(recordings.write(folder, program, *files, **options))


def left_out(result):
    return int(result.idle_frames_left_out), int(result.garbage_frames)


@pytest.fixture(scope="module", params=["ORT", "ORC"])
def spoilt(request, tmp_path_factory):
    rng, folder = np.random.default_rng(1), tmp_path_factory.mktemp("spoilt")
    draw, value = (recordings.codes, 3) if request.param == "ORT" else (recordings.counts, 43)
    files = [recordings.spoil(rng, draw(rng, N, 0.02), GARBAGE, value) for _ in range(2)]
    for values in files:
        values[:LEADING] = values[-TRAILING:] = 0
    run = opened(folder / "raw", request.param, *files, idle=range(LEADING))
    archived(folder / "raw", folder / "archive")
    values = np.concatenate(files).reshape(-1, 32, 32)
    return run, kx.open_run(folder / "archive"), values > 0 if request.param == "ORT" else values


WAYS = {
    "raw": lambda run, archive: run,
    "archive": lambda run, archive: archive,
    "loaded": lambda run, archive: run.compute(),
    "loaded from the archive": lambda run, archive: archive.compute(),
    "changed": lambda run, archive: run.where(run.row >= 0).chunk(frame=77),
    "without valid": lambda run, archive: run.drop_vars("valid"),
    "loaded without valid": lambda run, archive: run.compute().drop_vars("valid").chunk(frame=250),
    "loaded without idle": lambda run, archive: run.compute().drop_vars("idle"),
    "loaded without either": lambda run, archive: run.compute().drop_vars(["idle", "valid"]).chunk(frame=77),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_path_leaves_out_the_same_frames(spoilt, way):
    run, archive, values = spoilt
    ds = WAYS[way](run, archive)
    with mock.patch.object(blocks, "TILE", 100):
        result = kx.hitmap(ds).compute()
        pairs = kx.sum_tiles(ds, lambda t: min(t.n_own, len(t.starts) - 2), coords={}, max_lag=1)
        assert pairs == 2 * (IS_DATA[1:] & IS_DATA[:-1]).sum()
    np.testing.assert_array_equal(result.hits, values[np.tile(IS_DATA, 2)].sum(axis=0))
    assert (result.n_frames == 2 * IS_DATA.sum()).all()
    assert left_out(result) == (2 * (LEADING + TRAILING), 2 * len(GARBAGE))


def test_frames_are_screened_while_a_few_pixels_are_listed(spoilt):
    run, _, values = spoilt
    with mock.patch.object(blocks, "TILE", 100):
        n_hits = kx.sum_tiles(run.isel(row=[8, 20]), lambda t: t.starts[t.n_own], coords={}).compute()
        without_bursts = kx.hitmap(kx.drop_bursts(run, max_hits=10**5)).compute()
    assert n_hits == np.count_nonzero(values[np.tile(IS_DATA, 2)][:, [8, 20]])
    assert left_out(without_bursts) == (2 * (LEADING + TRAILING), 2 * len(GARBAGE))
    assert without_bursts.idle_frames == 0


def test_a_selection_is_judged_by_the_whole_sensor_and_file(spoilt):
    run, archive, _ = spoilt
    np.testing.assert_array_equal(run.valid, np.tile(IS_DATA, 2))
    chosen = {"row": [8], "col": [8, 9], "frame": slice(30, 45)}
    for ds in (run.isel(chosen), archive.isel(chosen), run.isel(chosen).compute()):
        result = kx.hitmap(ds).compute()
        assert left_out(result) == (10, 1)
        assert (result.n_frames == 4).all()
    nothing = kx.dcr(run.isel(frame=slice(30))).compute()
    assert np.isnan(nothing.mean_dcr)
    assert nothing.nan_reason.item().startswith("no_data")


def test_the_choice_can_be_overridden_and_the_result_says_so(spoilt):
    run, _, values = spoilt
    everything = run.assign_coords(valid=True)
    assert frames_of(everything).is_compiled
    for ds in (everything, everything.compute()):
        result = kx.hitmap(ds).compute()
        np.testing.assert_array_equal(result.hits, values.sum(axis=0))
        assert left_out(result) == (0, 0)
        assert "valid is True" in result.attrs["notes"]
    own = run.assign_coords(valid=("frame", np.arange(2 * N) < 100))
    assert (kx.hitmap(own).n_frames == 100).all()
    with pytest.raises(kx.KelpieError, match="valid must be True or False"):
        kx.hitmap(run.assign_coords(valid="yes"))


@pytest.mark.slow
def test_a_recipe_can_keep_all_frames(spoilt, cli, tmp_path):
    raw = kx.hitmap(spoilt[0]).file_path.values[0].rpartition("a_OR")[0]
    for keeps, n_frames in (("false", 2 * IS_DATA.sum()), ("true", 2 * N)):
        (tmp_path / "recipe.toml").write_text(f"[defaults]\nkeep_all_frames = {keeps}\n")
        cli("reprocess", raw, "--out", tmp_path / "out", "--recipe", tmp_path / "recipe.toml")
        assert (kx.load(next(tmp_path.glob("out/a_OR?.h5")))["dcr"].n_frames == n_frames).all()


def test_the_record_is_saved_and_pooled(spoilt, tmp_path):
    parts = [kx.dcr(spoilt[0].isel(frame=frames)) for frames in (slice(30), slice(30, None))]
    kx.save(tmp_path / "part.h5", parts[0])
    pooled = kx.pool([kx.load(tmp_path / "part.h5")["dcr"], parts[1]])
    assert left_out(pooled) == (2 * (LEADING + TRAILING), 2 * len(GARBAGE))
    assert pooled.nan_reason.item() == ""


def test_a_dark_run_keeps_its_empty_frames_and_files(tmp_path):
    rng = np.random.default_rng(2)
    for name, empty in (("short shutter", 0.96), ("very short", 0.999)):
        files = [recordings.counts(rng, 500, -np.log(empty) / 1024) for _ in range(8)]
        assert (kx.hitmap(opened(tmp_path / name, "S0C", *files)).n_frames == 4000).all()


@pytest.mark.parametrize("place", [0, 2])
def test_an_unwritten_file_of_a_bright_run_is_no_live_time(tmp_path, place):
    files = [recordings.counts(np.random.default_rng(seed), 100, 0.01) for seed in range(2)]
    files.insert(place, 0 * files[0])
    run = opened(tmp_path, "S0C", *files)
    for ds in (run, run.compute()):
        assert kx.hitmap(ds, by_file=True).n_frames.max(["row", "col"]).values.tolist() == [
            100 * each.any() for each in files
        ]


@pytest.mark.parametrize("empty", [0.01, 0.5, 0.9, 0.99])
def test_chance_is_not_taken_for_an_idle_stretch_and_a_real_one_leaves_no_bias(empty):
    rng = np.random.default_rng(3)
    idle = rng.random((400, 3000)) < empty
    assert np.count_nonzero([surplus_idle(each) for each in idle]) <= 1
    found = [surplus_idle(np.append(np.ones(5000, bool), each)) for each in idle]
    assert np.mean(found) == pytest.approx(5000, abs=0.5 + 0.2 / (1 - empty))


def test_reading_only_as_far_as_needed_gives_the_same_answer():
    rng = np.random.default_rng(4)
    for _ in range(300):
        idle = np.append(
            np.ones(rng.integers(0, 40), bool), rng.random(1500) < rng.choice([0, 0.01, 0.5, 0.9])
        )
        early = (surplus_idle(idle[:stop], complete=False) for stop in (0, 10, 64, 192, 576))
        assert set(early) <= {None, surplus_idle(idle)}


def flash(rng, kind):
    """A frame of bright light."""
    lit = rng.random(1024) < 0.6
    return {
        "a laser pulse": lit * (rng.normal(20e-9, 40e-12, 1024) // recordings.CODE_S + 1),
        "a long flash": recordings.codes(rng, 1, 2)[0],
        "a flash in counts": rng.poisson(3, 1024),
        "a pulse in counts": lit * 1,
        "a blinding flash in counts": np.full(1024, 511),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    ["a laser pulse", "a long flash", "a flash in counts", "a pulse in counts", "a blinding flash in counts"],
)
def test_a_burst_of_light_stays(tmp_path, kind):
    rng, in_counts = np.random.default_rng(5), "counts" in kind
    values = (recordings.counts if in_counts else recordings.codes)(rng, 300, 0.004)
    values[[0, 100, 101, 299]] = [flash(rng, kind) for _ in range(4)]
    result = kx.hitmap(opened(tmp_path, "ORC" if in_counts else "ORT", values)).compute()
    assert left_out(result) == (0, 0)
    assert "program" not in result.nan_reason.item()


def test_a_value_that_most_frames_have_is_no_garbage(tmp_path):
    run = opened(tmp_path, "ORC", np.full((40, 1024), 7))
    for ds in (run, xr.Dataset({"photon_counts": (("row", "col", "frame"), run.photon_counts.values)})):
        assert (kx.hitmap(ds).hits == 280).all()


@pytest.mark.parametrize("occupancy", [0.001, 0.05, 0.4])
def test_garbage_is_found_at_any_code_and_in_bright_light(tmp_path, occupancy):
    rng = np.random.default_rng(6)
    values = recordings.codes(rng, 200, occupancy)
    for frame, code in enumerate([*range(1, 18), 700, 1335, 8180]):
        recordings.spoil(rng, values, [10 * frame + 1], code)
    assert np.flatnonzero(~opened(tmp_path, "ORT", values).valid).tolist() == list(range(1, 200, 10))


def write_over(folder, frame, data):
    with next(folder.glob("*.bin")).open("r+b") as file:
        file.seek(2048 * frame)
        file.write(data)


@pytest.fixture(scope="module", params=["ORT", "ORC"])
def damaged_inside(request, tmp_path_factory):
    rng, folder = np.random.default_rng(7), tmp_path_factory.mktemp("inside")
    values = (recordings.codes if request.param == "ORT" else recordings.counts)(rng, 800, 0.02)
    values[197:349] = values[598:640] = 0
    values[50, :128] = values[51, -64:] = 43
    recordings.write(folder / "raw", request.param, values, idle=range(598, 640))
    write_over(folder / "raw", 57, rng.bytes(2048))  # a reference frame
    write_over(folder / "raw", 500, rng.bytes(512))
    archived(folder / "raw", folder / "archive")
    is_data = ~np.isin(np.arange(800), np.r_[50, 51, 57, 197:349, 500, 598:640])
    values = values > 0 if request.param == "ORT" else values
    return kx.open_run(folder / "raw"), kx.open_run(folder / "archive"), values * is_data[:, None]


@pytest.mark.parametrize("way", WAYS)
def test_dropouts_random_bytes_and_garbage_in_any_rows_are_left_out(damaged_inside, way):
    run, archive, values = damaged_inside
    with mock.patch.object(blocks, "TILE", 100):
        result = kx.dcr(WAYS[way](run, archive)).compute()
    np.testing.assert_array_equal(result.hits.values.ravel(), values.sum(axis=0))
    assert left_out(result) == (152 + 42, 4)
    assert result.nan_reason.item() == ""


def test_a_dropout_is_found_however_the_run_is_cut(damaged_inside):
    for ds in damaged_inside[:2]:
        for frames, n_idle in ((slice(190, 199), 2), (slice(347, 360), 2), (slice(610, 613), 3)):
            assert left_out(kx.hitmap(ds.isel(frame=frames)).compute()) == (n_idle, 0)


def test_a_dropout_does_not_lower_the_dark_count_rate(tmp_path):
    values = recordings.counts(np.random.default_rng(8), 800, 117 * 8e-6)
    values[300:452] = 0
    result = kx.dcr(opened(tmp_path, "S0C", values)).compute()
    assert result.idle_frames_left_out == pytest.approx(152, abs=4)
    assert result.mean_dcr == pytest.approx(117, abs=2.5 * float(result.mean_dcr_error))
    assert result.mean_dcr_error < 6


@pytest.mark.parametrize("dark", [0, 4e-5, 1e-3])
@pytest.mark.parametrize("half_period", [10, 100, 400])
def test_chopped_light_stays_and_the_error_of_dcr_covers_lost_frames(tmp_path, half_period, dark):
    rng, is_on = np.random.default_rng(9), np.arange(2000) // half_period % 2 == 0
    is_on[-1] = True
    values = recordings.counts(rng, 2000, 0.01) * is_on[:, None] + recordings.counts(rng, 2000, dark)
    result = kx.dcr(opened(tmp_path, "S0C", values)).compute()
    assert left_out(result) == (0, 0)
    assert result.mean_dcr == pytest.approx(values.mean() / 8e-6)
    assert dark or abs(result.mean_dcr - 0.01 / 8e-6) < 1.1 * result.mean_dcr_error


@pytest.mark.parametrize("kind", ["even", "ramp", "spot", "speckle"])
def test_a_bright_flash_stays_and_the_error_of_dcr_covers_it(tmp_path, kind):
    rng, (row, col) = np.random.default_rng(10), np.divmod(np.arange(1024), 32)
    image = {
        "even": rng.normal(200, 20, 1024),
        "ramp": 16.0 * col,
        "spot": 480 * np.exp(-((row - 16) ** 2 + (col - 16) ** 2) / 20),
        "speckle": rng.exponential(150, 1024),
    }[kind]
    values = recordings.counts(rng, 3000, 117 * 8e-6)
    values[700] = np.minimum(rng.poisson(image), 510)
    result = kx.dcr(opened(tmp_path, "S0C", values)).compute()
    assert left_out(result) == (0, 0)
    assert abs(result.mean_dcr - 117) < 1.1 * result.mean_dcr_error
    assert "unsteady" in result.nan_reason.item()


def test_a_flash_under_a_slow_clock_is_no_random_bytes(tmp_path):
    rng = np.random.default_rng(11)
    values = rng.integers(1, 8181, (200, 1024)) * (rng.random((200, 1024)) < 0.003)
    values[77] = rng.integers(1, 8181, 1024)
    assert opened(tmp_path, "ORT", values).valid.all()
