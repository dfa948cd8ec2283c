"""A campaign reads each file once, and still gives the integers of a fresh start."""

import os
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._camera.settings import Options
from kelpiex._campaign import campaign, stored_sums
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._engine import registry
from tests import naive
from tests.campaign.own_module import write_module
from tests.support.archives import archived
from tests.support.campaigns import (
    N_FRAMES,
    PAIR_FLAGS,
    add_run,
    assert_same_results,
    identities,
    process,
    statuses,
)
from tests.support.marks import slow


def add_files(folder, stem, numbers):
    """Without a record, so that the run is whatever files there are."""
    return {n: naive.write_run(folder, stem, (n,), N_FRAMES, seed=n) for n in numbers}


@pytest.fixture
def run(cli, raw, out):
    def reprocess(*flags, root=raw, to=out):
        done = cli("reprocess", root, "--out", to, "--nframes", N_FRAMES, "--shutter", "8us", *flags)
        assert done.exit_code == 0, done.stderr
        return done

    return reprocess


@pytest.mark.slow
@pytest.mark.parametrize(("first", "gained"), [((1, 2), (3, 4)), ((2, 4), (1, 3))])
def test_a_run_that_gains_files_reads_only_those(run, reads, raw, out, tmp_path, first, gained):
    stems = ("CT_ORS0S1", "CT_coincS0S1", "SPDC_ORT")
    for numbers in (first, gained):
        for stem in stems:
            add_files(raw, stem, numbers)
        run(*PAIR_FLAGS)
        assert reads() == [f"{stem}{n}" for stem in stems for n in numbers]
    run(*PAIR_FLAGS, to=tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")
    counts = [naive.counts_of((raw / f"CT_ORS0S1{n}.bin").read_bytes()).sum(axis=-1) for n in range(1, 5)]
    assert np.array_equal(kx.load(out / "CT_ORS0S1.h5")["drift"].hits, counts)


@pytest.mark.slow
def test_another_process_finds_the_totals(run, reads, raw, out, tmp_path):
    add_files(raw, "SPDC_ORT", (1,))
    np.save(tmp_path / "taps.npy", np.full((32, 32, 8), 75.0))
    kx.save_mask(tmp_path / "mask.json", [(1, 2)])
    write_module(tmp_path / "recipes").with_name("recipe.toml").write_text("[defaults]\ndrop_bursts = true")
    flags = [*PAIR_FLAGS, "--shutter", "8us", "--calibration", tmp_path / "taps.npy"]
    flags += ["--mask", tmp_path / "mask.json", "--recipe", tmp_path / "recipes" / "recipe.toml"]
    flags += ["--analyses", "find_pairs,coincidences,g2,mylab:brightness"]
    with process("reprocess", raw, "--out", out, "--nframes", N_FRAMES, *flags) as command:
        _, said = command.communicate(timeout=300)
    assert command.returncode == 0, said
    add_files(raw, "SPDC_ORT", (2,))
    run(*flags)
    assert reads() == ["SPDC_ORT1", "SPDC_ORT2"]  # a few frames of the first show the type of the user's sum


@pytest.mark.slow
def test_a_setting_that_changes_no_sum_costs_no_read_and_a_mask_or_force_does(run, reads, raw, out, tmp_path):
    add_files(raw, "A_S0C", (1,))
    run()
    reads()
    assert statuses(run("--frame-period", "20us").stdout) == {"A_S0C.h5": "done"}
    assert (reads(), kx.load(out / "A_S0C.h5")["hitmap"].frame_period_s) == ([], 20e-6)
    kx.save_mask(tmp_path / "mask.json", [(1, 2)])
    for flags in (["--force"], ["--mask", tmp_path / "mask.json"], ["--read-as", "ORT", "--clock", "10MHz"]):
        run(*flags)
        assert reads() == ["A_S0C1"]


def _rewrite_unnoticed(path):
    """Other frames of the same size and time, as from a second camera."""
    status = path.stat()
    path.unlink()
    path.write_bytes(naive.random_frames(N_FRAMES, seed=77, counts=True))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize("change", [os.remove, _rewrite_unnoticed])
def test_totals_that_hold_a_changed_or_missing_file_are_not_used(run, raw, out, tmp_path, change):
    add_files(raw, "A_S0C", (1, 2, 3))
    run()
    other = shutil.copytree(raw, tmp_path / "other")
    change(other / "A_S0C3.bin")
    run(root=other)
    counts = sum(naive.counts_of(path.read_bytes()).sum(axis=-1) for path in other.glob("*.bin"))
    assert np.array_equal(kx.load(out / "A_S0C.h5")["hitmap"].hits, counts)


def _flip_a_bit(path):
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda info: info.compress_size)
    content = bytearray(path.read_bytes())
    content[largest.header_offset + largest.compress_size // 2 + 60] ^= 4
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [_flip_a_bit, *slow(lambda path: os.truncate(path, 300), os.remove)])
def test_damaged_totals_are_read_again(run, reads, raw, out, damage):
    data = add_files(raw, "A_S0C", (1, 2))
    run()
    (path,) = out.rglob("*.npz")
    damage(path)
    data |= add_files(raw, "A_S0C", (3,))
    reads()
    run()
    assert reads() == ["A_S0C1", "A_S0C2", "A_S0C3"]
    expected = naive.counts_of(b"".join(data.values())).sum(axis=-1)
    assert np.array_equal(kx.load(out / "A_S0C.h5")["hitmap"].hits, expected)


def test_a_long_run_goes_on_from_its_last_checkpoint(cli, run, reads, raw, out, tmp_path, monkeypatch):
    add_files(raw, "A_S0C", range(1, 6))
    with monkeypatch.context() as patch:
        patch.setattr(stored_sums, "FIRST_BATCH_FRAMES", 2 * N_FRAMES)
        patch.setattr(stored_sums, "CHECKPOINT_S", 0)
        read = stored_sums.StoredSums._read

        def killed_at_the_fourth_file(self, requests, numbers, batch):
            if 3 in numbers:
                self._unsaved = False  # a killed process writes nothing more
                raise KeyboardInterrupt
            read(self, requests, numbers, batch)

        patch.setattr(stored_sums.StoredSums, "_read", killed_at_the_fourth_file)
        assert cli("reprocess", raw, "--out", out, "--nframes", N_FRAMES).exit_code == 130
    assert reads() == ["A_S0C1", "A_S0C2", "A_S0C3"]
    run()
    assert reads() == ["A_S0C4", "A_S0C5"]
    run(to=tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")


def test_a_tree_that_was_moved_or_renamed_is_up_to_date(run, reads, raw, out, tmp_path):
    for stem in ("CT_ORS0S1", "CT_coincS0S1"):
        add_files(raw / "day", stem, (1, 3))  # the gap makes a note that names the folder
    run()
    before = identities(out)
    moved = shutil.copytree(raw, tmp_path / "mounted" / "elsewhere")
    shutil.rmtree(raw)
    reads()
    done = run(root=moved)
    assert (set(statuses(done.stdout).values()), identities(out)) == ({"skipped"}, before)
    assert kx.load_catalog(out).files[0][0] == str(moved / "day" / "CT_ORS0S11.bin")

    (moved / "day").rename(moved / "monday")
    done = run(root=moved)
    assert statuses(done.stdout) == {"monday/CT_ORS0S1.h5": "skipped", "monday/CT_coincS0S1.h5": "skipped"}
    assert "gone" not in done.stderr
    assert kx.load_catalog(out).folder.tolist() == ["monday"] * 2
    add_files(moved / "monday", "CT_ORS0S1", (2,))
    run(root=moved)
    assert reads() == ["CT_ORS0S12"]


@pytest.mark.slow
@pytest.mark.parametrize("step_ns", [2_000_000_000, 10_000_000], ids=["FAT", "exFAT"])
def test_a_campaign_that_was_copied_to_a_disk_with_coarse_times_is_up_to_date(
    run, reads, raw, out, tmp_path, step_ns
):
    add_run(raw / "dark", "A_S0C", (1, 2))
    run()
    copies = [shutil.copytree(folder, tmp_path / "stick" / folder.name) for folder in (raw, out)]
    for path in (tmp_path / "stick").rglob("*"):
        os.utime(path, ns=(-(-path.stat().st_mtime_ns // step_ns) * step_ns,) * 2)
    reads()
    done = run(root=copies[0], to=copies[1])
    assert (statuses(done.stdout), reads()) == ({"dark/A_S0C.h5": "skipped"}, [])


@pytest.mark.slow
def test_a_run_that_was_archived_is_up_to_date(cli, raw, out):
    add_run(raw / "dark", "A_S0C", (1, 2))
    cli("reprocess", raw, "--out", out)
    archived(raw, out)
    shutil.rmtree(raw)
    done = cli("reprocess", out, "--out", out)
    assert statuses(done.stdout) == {"dark/A_S0C.h5": "skipped"}
    assert kx.load_catalog(out).result.tolist() == ["dark/A_S0C.h5"]


@pytest.mark.slow
def test_an_upgrade_redoes_only_the_runs_with_a_corrected_kind(run, reads, raw, monkeypatch):
    add_files(raw, "A_S0C", (1,))
    add_files(raw, "B_ORT", (1,))
    run("--clock", "10MHz")
    reads()
    for module in (kx, stored_sums):
        monkeypatch.setattr(module, "__version__", "99.0")
    assert set(statuses(run("--clock", "10MHz").stdout).values()) == {"skipped"}
    monkeypatch.undo()

    kinds = registry.analyses()
    kinds["code_histogram"] = replace(
        kinds["code_histogram"], computation=replace(kinds["code_histogram"].computation, version=99)
    )
    monkeypatch.setattr(registry, "analyses", kinds.copy)
    assert statuses(run("--clock", "10MHz").stdout) == {"A_S0C.h5": "skipped", "B_ORT.h5": "done"}


def test_the_totals_of_a_corrected_kind_are_not_trusted(run, reads, raw, monkeypatch):
    add_files(raw, "A_S0C", (1,))
    run()
    kinds = registry.analyses()
    kinds["dcr"] = replace(kinds["dcr"], computation=replace(kinds["dcr"].computation, version=99))
    monkeypatch.setattr(registry, "analyses", kinds.copy)
    run()
    assert reads() == ["A_S0C1"] * 2


def test_a_result_that_is_known_to_be_up_to_date_is_not_opened(run, raw, monkeypatch):
    add_files(raw, "CT_coincS0S1", (1,))
    first = run()
    monkeypatch.setattr(campaign, "examine", None)
    second = run()
    assert "no crosstalk" in second.stdout
    assert second.stderr == first.stderr


def test_totals_that_are_held_in_memory_are_stored_at_the_end(reads, raw, out):
    data = {}
    for gains in ([(1, 2), (3,)], [(4,)]):
        with campaign.opened(out, [], lambda text: None, keep_totals=True) as held:
            for numbers in gains:
                data |= add_files(raw, "A_S0C", numbers)
                (job,) = plan(raw, Recipe(), Choices(nframes=N_FRAMES), Options.of())
                assert held.update(job).row["hits"] == naive.counts_of(b"".join(data.values())).sum()
                assert reads() == [f"A_S0C{n}" for n in numbers]


def test_the_stored_totals_are_smaller_than_the_result(run, raw, out):
    add_run(raw, "SPDC_ORT")
    run(*PAIR_FLAGS)
    (path,) = out.rglob("*.npz")
    assert path.stat().st_size < (out / "SPDC_ORT.h5").stat().st_size / 50
