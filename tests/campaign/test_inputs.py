"""A result carries the verdicts of its inputs, and an analysis that cannot be done is skipped alone."""

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._schema.provenance import Input, Provenance
from tests import naive
from tests.support.campaigns import N_FRAMES, PAIR_FLAGS, add_run, statuses


def saturate(path):
    path.write_bytes(naive.bytes_of(np.full((32, 32, N_FRAMES), 511 * 32, np.int64)))


@pytest.fixture
def saturated_partner(cli, raw, out):
    for stem in ("CT_coincS0S1", "CT_ORS0S1"):
        add_run(raw, stem)
    saturate(raw / "CT_ORS0S11.bin")
    return cli("reprocess", raw, "--out", out)


def test_crosstalk_carries_the_verdict_of_its_partner(saturated_partner, raw, out):
    row = kx.load_catalog(out).set_index("result").loc["CT_coincS0S1.h5"]
    assert row.verdict == "fail"
    assert f"crosstalk rests on either: {raw / 'CT_ORS0S1'}, which failed" in row.notes
    tree = kx.load(out / "CT_coincS0S1.h5")
    (partner,) = [each for each in Provenance.of(tree["crosstalk"]).inputs if each.role == "either"]
    assert (partner.verdict, "saturation" in partner.checks) == ("fail", True)
    assert "either" not in [each.role for each in Provenance.of(tree["dcr"]).inputs]


@pytest.mark.slow
def test_the_verdict_follows_into_what_is_made_in_python(saturated_partner, raw, out):
    both, either = (kx.load(out / f"CT_{name}S0S1.h5") for name in ("coinc", "OR"))
    checked = kx.analyse(kx.open_run(raw, program="ORS0S1")).compute()
    add_run(raw / "more", "CT_ORS0S1", seed=4)
    clean = kx.dcr(kx.open_run(raw / "more"))
    made = [
        kx.crosstalk(both=both["hitmap"].to_dataset(), either=either["hitmap"].to_dataset()),
        kx.crosstalk(both=kx.open_run(raw, program="coincS0S1"), either=checked["hitmap"]),
        kx.full_sensor([both["crosstalk"]]),
        kx.pool([clean, either["dcr"]]),
    ]
    assert [Provenance.of(result).verdict for result in made] == ["fail"] * 4
    assert Provenance.of(clean).verdict == ""


@pytest.mark.slow
def test_the_verdict_of_a_calibration_follows_into_the_fit(cli, raw, out, tmp_path):
    add_run(raw, "SPDC_ORT")
    np.save(tmp_path / "taps.npy", np.full((32, 32, 8), 75.0))
    failed = Input("run", "flat_ORT", "fail", ("pile_up",))
    calibration = kx.load_calibration(tmp_path / "taps.npy").assign_attrs(
        Provenance(inputs=(failed,)).attrs()
    )
    kx.save(tmp_path / "calibration.h5", calibration)
    cli("reprocess", raw, "--out", out, *PAIR_FLAGS, "--calibration", tmp_path / "calibration.h5")
    assert "fit_peak and pair_statistics rest on calibration: flat_ORT" in kx.load_catalog(out).notes[0]

    fresh = kx.coincidences(kx.open_run(raw), [(3, 4)], [(20, 20)], calibration=calibration)
    for result in (fresh, kx.fit_peak(fresh), kx.rebin(fresh, bin_s=30e-12)):
        assert Provenance.of(result).inputs == (failed._replace(role="calibration"),)


@pytest.mark.slow
def test_a_histogram_too_large_for_the_memory_is_skipped_alone(cli, raw, out):
    add_run(raw, "SPDC_ORT")
    flags = ("--clock", "10MHz", "--a", "0-15,0-31", "--b", "16-31,0-31", "--window", "1ms")
    for status in ("done", "skipped"):
        done = cli("reprocess", raw, "--out", out, *flags)
        assert (done.exit_code, statuses(done.stdout)) == (0, {"SPDC_ORT.h5": status})
        assert "Skipped coincidences: A histogram of 262,144 pairs" in done.stderr
        assert "no coincidences" in done.stdout
    assert set(kx.load(out / "SPDC_ORT.h5").children) == {"hitmap", "dcr", "code_histogram", "quality"}


def test_a_refusal_after_the_read_is_skipped_alone(cook, raw, out):
    add_run(raw, "SPDC_ORT")
    done = cook("", "--clock", "50MHz", "--wrap", "--a", "0-15,0-3", "--b", "16-31,0-3", "--bin", "1ns")
    assert done.exit_code == 0
    assert "Skipped coincidences" in done.stderr
    assert "hitmap" in kx.load(out / "SPDC_ORT.h5").children
