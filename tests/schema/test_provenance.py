"""The provenance record, and the attributes that are made from it."""

import json

import numpy as np
import xarray as xr

import kelpiex as kx
from kelpiex._schema.provenance import Input, Provenance, attrs_from

FAILED = Input("run", "flat", "fail", ("pile_up",))


def test_the_attributes_have_their_documented_form_and_give_the_record_back():
    record = Provenance(run="raw/a", run_ids=("x", "y"), inputs=(FAILED,)).noting("One.\nTwo.", "", "One.")
    record = record.noting("How.", kind="method").noting("Found.", kind="derived")
    record = record.filtered("Gated.", is_gate=True)
    attrs = record.attrs({"sample": 3, "notes": "stale"})
    assert (attrs["run"], attrs["run_id"], attrs["sample"]) == ("raw/a", "x y", 3)
    assert attrs["notes"] == "One.\nTwo.\nHow.\nFound.\nGated."
    assert json.loads(attrs["inputs"]) == [
        {"role": "run", "run": "flat", "verdict": "fail", "checks": ["pile_up"]}
    ]
    assert Provenance.of(attrs) == record
    assert record.without_derived_notes().cautions == ["One.", "Two.", "Gated."]


def test_an_option_hands_on_its_verdict_under_its_keyword():
    flat = xr.Dataset(attrs=Provenance(run="flat", inputs=(FAILED,)).attrs())
    result, dark = (xr.Dataset(attrs={"run": name}) for name in ("lit", "night"))
    record = Provenance.of(attrs_from(result, calibration=flat, dark=dark, window_s=1e-9))
    assert record.inputs == (FAILED._replace(role="calibration"), Input("dark", "night"))
    assert (record.run, record.verdict) == ("lit", "fail")


def test_pooling_keeps_the_attributes_on_which_the_results_agree(tmp_path):
    kx.simulate(tmp_path, program="S0C", nframes=20, n_files=1, tail=False)
    run = kx.open_run(tmp_path)
    parts = [
        kx.hitmap(run.isel(frame=slice(start, start + 10))).assign_attrs(
            region=np.arange(3), span=np.array([start, 1])
        )
        for start in (0, 10)
    ]
    attrs = kx.pool(parts).attrs
    assert (attrs["region"].tolist(), "span" in attrs) == ([0, 1, 2], False)
