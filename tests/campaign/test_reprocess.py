"""What `kelpiex reprocess` makes of a folder."""

import os
import sys
import threading

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._campaign.work import MemoryBudget
from tests import naive
from tests.support.campaigns import N_FRAMES, PAIR_FLAGS, add_run, identities, results_in, statuses


def test_each_run_gets_the_analyses_that_suit_it_with_the_naive_counts(cli, raw, out):
    dark = naive.counts_of(add_run(raw / "dark", "DCR_S0C", (1, 2)))
    both = naive.counts_of(add_run(raw, "CT_coincS0S1", seed=1))
    either = naive.counts_of(add_run(raw, "CT_ORS0S1", seed=2))
    codes = naive.codes_of(add_run(raw / "a" / "b", "SPDC_ORT", seed=3))
    done = cli("reprocess", raw, "--out", out, *PAIR_FLAGS)

    assert done.exit_code == 0
    assert statuses(done.stdout) == dict.fromkeys(results_in(out), "done")
    trees = {name: kx.load(out / name) for name in results_in(out)}
    assert {name: set(tree.children) - {"hitmap", "quality", "dcr"} for name, tree in trees.items()} == {
        "CT_ORS0S1.h5": set(),
        "CT_coincS0S1.h5": {"crosstalk"},
        "a/b/SPDC_ORT.h5": {"code_histogram", "coincidences", "fit_peak", "pair_statistics"},
        "dark/DCR_S0C.h5": {"drift"},
    }
    assert np.allclose(trees["dark/DCR_S0C.h5"]["dcr"].dcr, dark.sum(axis=-1) / (2 * N_FRAMES * 8e-6))
    assert np.array_equal(trees["dark/DCR_S0C.h5"]["drift"].hits[1], dark[..., N_FRAMES:].sum(axis=-1))
    assert np.array_equal(trees["CT_coincS0S1.h5"]["crosstalk"].both_hits, both.sum(axis=-1))
    assert np.array_equal(trees["CT_coincS0S1.h5"]["crosstalk"].either_hits, either.sum(axis=-1))
    pairs = trees["a/b/SPDC_ORT.h5"]
    assert np.array_equal(pairs["code_histogram"].code_counts.sum("code"), (codes > 0).sum(axis=-1))
    assert pairs["coincidences"].row_b.values.tolist() == [20, 21]


@pytest.mark.slow
def test_pixel_groups_are_found_and_the_peak_is_fitted(cli, raw, out):
    spots = {"spot_a": [(5, 5)], "spot_b": [(25, 20), (25, 21)]}
    truth = kx.simulate(
        raw, n_files=1, nframes=4000, tail=False, pairs_per_frame=0.2, efficiency=0.6, **spots
    )
    kx.simulate(raw, prefix="DARK", n_files=1, nframes=500, tail=False)
    done = cli("reprocess", raw, "--out", out, "--clock", "10MHz", "--find-pairs", "--wrap")

    assert done.exit_code == 0
    assert kx.load(out / "SIM_ORT.h5")["coincidences"].col_b.values.tolist() == [20, 21]
    dark, lit = kx.load_catalog(out).itertuples()
    assert lit.n_coincidences == pytest.approx(int(truth.pairs_recorded), rel=0.15)
    assert "find_pairs" in dark.analyses
    assert "Skipped coincidences" in dark.notes


def test_one_bad_run_does_not_stop_the_others(cli, raw, out):
    add_run(raw, "GOOD_S0C")
    add_run(raw, "CUT_S0C", (1, 2))
    (raw / "CUT_S0C2.bin").write_bytes(bytes(5000))
    (raw / "data1.bin").write_bytes(bytes(2048))
    done = cli("reprocess", raw, "--out", out)

    assert done.exit_code == 1
    assert statuses(done.stdout) == {"CUT_S0C.h5": "failed", "data.h5": "failed", "GOOD_S0C.h5": "done"}
    assert "CUT_S0C2.bin is cut short" in done.stderr
    assert "--program" in done.stderr
    assert results_in(out) == ["GOOD_S0C.h5"]

    salvaged = cli("reprocess", raw, "--out", out, "--salvage", "--program", "S0C", "--prefix", "cut")
    assert (salvaged.exit_code, statuses(salvaged.stdout)) == (0, {"CUT_S0C.h5": "done"})
    assert "The check file_sizes failed" in salvaged.stderr
    assert kx.load_catalog(out).set_index("result").verdict["CUT_S0C.h5"] == "fail"


@pytest.mark.slow
def test_a_missing_shutter_or_partner_skips_only_that_analysis_and_says_so(cli, raw, out):
    add_run(raw, "DCR_S0C", shutter_s=0)
    add_run(raw, "CT_coincS0S1")
    add_run(raw, "CT01_ORS0S1")
    add_run(raw, "CT_coincS0S2", bias_voltage_v=20)
    add_run(raw, "CT_ORS0S2", bias_voltage_v=21)
    done = cli("reprocess", raw, "--out", out)

    assert done.exit_code == 0
    for name, group, cause in [
        ("DCR_S0C.h5", "dcr", "shutter_s"),
        ("CT_coincS0S1.h5", "crosstalk", "no ORS0S1 run"),
        ("CT_coincS0S2.h5", "crosstalk", "different bias"),
    ]:
        tree = kx.load(out / name)
        assert group not in tree.children
        assert cause in tree["hitmap"].attrs["notes"]
        assert cause in done.stderr
        assert f"no {group}" in next(line for line in done.stdout.splitlines() if line.startswith(name))


def test_runs_under_one_name_get_their_first_index_and_their_own_partner(cli, raw, out):
    for first, volts in ((1, 20), (7, 21)):
        add_run(raw, "CT_coincS0S1", (first,), bias_voltage_v=volts)
        add_run(raw, "CT_ORS0S1", (first + 1,), bias_voltage_v=volts)
    assert cli("reprocess", raw, "--out", out, "--program", "coincS0S1").exit_code == 0
    assert results_in(out) == ["CT_coincS0S1_1.h5", "CT_coincS0S1_7.h5"]
    assert kx.load(out / "CT_coincS0S1_7.h5")["crosstalk"].file_path.values[1].endswith("CT_ORS0S18.bin")


def test_names_that_differ_only_in_case_stay_apart(cli, raw, out):
    add_run(raw / "day", "DCR_S0C")
    if (raw / "DAY").exists():
        pytest.skip("this file system ignores case")
    add_run(raw / "DAY", "dcr_S0C")
    cli("reprocess", raw, "--out", out)
    assert len({name.lower() for name in results_in(out)}) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_no_valid_text_is_processed_once_and_printed_harmlessly(cli, raw, out):
    naive.write_run(raw / "\x1b[31m", os.fsdecode(b"caf\xe9_S0C"), (1,))
    first, second = (cli("reprocess", raw, "--out", out) for _ in range(2))
    assert "1 done" in first.stdout
    assert "1 skipped" in second.stdout
    assert "\x1b" not in first.stdout + first.stderr
    assert len(kx.load_catalog(out)) == 1


def test_a_flag_that_overrules_the_record_is_noted(cli, raw, out):
    add_run(raw, "DCR_S0C")
    done = cli("reprocess", raw, "--out", out, "--shutter", "200ns")
    assert "metadata.json says 8e-06" in done.stderr
    assert kx.load(out / "DCR_S0C.h5")["dcr"].shutter_s == 200e-9


@pytest.mark.parametrize("inside", [".", "results"])
def test_an_output_folder_within_the_root_does_no_harm(cli, raw, inside):
    add_run(raw / "run[1] é", "DCR_S0C")
    before = {path: path.read_bytes() for path in raw.rglob("*") if path.is_file()}
    assert "1 done" in cli("reprocess", raw, "--out", raw / inside).stdout
    assert "0 done, 1 skipped" in cli("reprocess", raw, "--out", raw / inside).stdout
    assert before == {path: path.read_bytes() for path in before}


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, raw, out):
    add_run(raw, "A_S0C")
    assert statuses(cli("reprocess", raw, "--out", out, "--dry-run").stdout) == {"A_S0C.h5": "compute"}
    assert not out.exists()
    cli("reprocess", raw, "--out", out)
    add_run(raw, "B_S0C")
    before = identities(out)
    planned = cli("reprocess", raw, "--out", out, "--dry-run")
    assert statuses(planned.stdout) == {"A_S0C.h5": "skip", "B_S0C.h5": "compute"}
    assert identities(out) == before


def test_compression_shrinks_a_code_histogram(cli, raw, out):
    add_run(raw, "X_ORT")
    cli("reprocess", raw, "--out", out, "--clock", "10MHz", "--compress")
    assert (out / "X_ORT.h5").stat().st_size < kx.load(out / "X_ORT.h5").nbytes / 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shutter", "200"], "not a time"),
        (["--nframes", "0"], "--nframes"),
        (["--a", "1,2"], "both groups"),
        (["--a", "1,2", "--b", "1,2"], "Both a and b"),
        (["--a", "1,32", "--b", "3,3"], "no pixel"),
        (["--a", "9-8,1", "--b", "3,3"], "no pixel"),
        (["--analyses", "dcr,hitmaps"], "hitmaps"),
        (["--program", "S9C"], "no program"),
        (["--prefix", "other"], "none of the runs"),
        (["--workers", "2", "--cluster", "slurm"], "only one"),
        (["--scheduler", ""], "an address"),
        (["--jobs", "2"], "--cluster"),
    ],
)
def test_a_mistake_in_the_flags_is_named_before_any_work(cli, raw, out, flags, message):
    add_run(raw, "X_ORT")
    done = cli("reprocess", raw, "--out", out, *flags)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert not out.exists()


def test_the_live_views_scratch_files_are_no_runs(cli, raw, out):
    add_run(raw, "DCR_S0C")
    for path in (raw / "live.bin", raw / "live_S0C.bin", raw / "view" / "live.bin"):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(5000))
    done = cli("reprocess", raw, "--out", out)
    assert (done.exit_code, statuses(done.stdout)) == (0, {"DCR_S0C.h5": "done"})


def test_a_folder_without_runs_is_a_problem(cli, tmp_path, out):
    done = cli("reprocess", tmp_path, "--out", out)
    assert done.exit_code == 1
    assert "no raw .bin files" in done.stderr


def test_results_too_large_to_share_the_memory_take_turns():
    budget, entered = MemoryBudget(100), threading.Event()

    def oversized():
        with budget.share() as resize:
            resize(10**9)
            entered.set()

    thread = threading.Thread(target=oversized)
    with budget.share() as first, budget.share() as second:
        first(30)
        second(40)
        first(60)
        thread.start()
        assert not entered.wait(0.1)
    assert entered.wait(60)
    thread.join()
