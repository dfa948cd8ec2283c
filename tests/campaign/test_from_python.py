"""`kx.reprocess` does what the command does, and leaves the user's session as it found it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kelpiex as kx
from tests.support.campaigns import PAIR_FLAGS, add_run, assert_same_results


def test_keywords_and_a_dict_give_the_results_of_the_command(cli, raw, out, tmp_path):
    add_run(raw, "A_19V_ORT")
    cli("reprocess", raw, "--out", tmp_path / "command", *PAIR_FLAGS)
    rule = {"match": "A_*", "window": "20ns", "b": np.array([[20, 20], [21, 20]]), "scan": {"v": np.int8(19)}}
    runs = kx.reprocess(raw, out=out, recipe={"runs": (rule,)}, clock=100e-9, a=[(3, 4)], csv=out / "a.csv")
    assert_same_results(out, tmp_path / "command")
    pd.testing.assert_frame_equal(runs, kx.load_catalog(out))
    assert runs.v.tolist() == pd.read_csv(out / "a.csv").v.tolist() == [19]


def test_a_measurement_and_a_mask_are_taken_as_objects(raw, out):
    add_run(raw, "A_S0C")
    bad, factor = np.eye(32, dtype=bool), 2

    @kx.measurement
    def scaled(ds):
        return xr.Dataset({"n_masked": factor * ds.masked.sum()})

    assert kx.reprocess(raw, out=out, analyses=[scaled], mask=bad).scaled_n_masked.item() == 64
    assert kx.reprocess(raw, out=out, analyses=scaled, mask=bad, dry_run=True).action.item() == "skip"
    factor = 3
    assert kx.reprocess(raw, out=out, analyses=[scaled], mask=bad).scaled_n_masked.item() == 96


def test_a_failed_run_is_warned_of_and_does_not_stop_the_others(raw, out):
    add_run(raw, "A_S0C")
    (raw / "B_S0C1.bin").write_bytes(b"x" * 100)
    with pytest.warns(kx.KelpieWarning, match="1 of 2 runs failed.*\nB_S0C: "):
        runs = kx.reprocess(raw, out=out, analyses="dcr")
    assert runs.status.tolist() == ["done", "failed"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"find_pair": True}, "find_pair: unknown key. Did you mean find_pairs"),
        ({"recipe": {"clock": "10MHz"}}, r"clock: this key belongs under \[defaults\]"),
        ({"calibration": xr.Dataset()}, "calibration: Save it with kx.save"),
        ({"analyses": [kx.dcr]}, "Name an analysis in quotes"),
        ({"workers": 0}, "workers"),
        ({"workers": 2, "cluster": "slurm"}, "only one of workers, scheduler and cluster"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(raw, out, keywords, message):
    add_run(raw, "A_S0C")
    with pytest.raises(kx.KelpieError, match=message):
        kx.reprocess(raw, out=out, **keywords)
    assert not out.exists()
