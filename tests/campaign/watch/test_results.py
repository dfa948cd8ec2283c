"""Which results a watch brings up to date, and when."""

import time

import kelpiex as kx
from kelpiex._camera.settings import Options
from kelpiex._campaign.campaign import opened
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._campaign.watch.results import Results
from kelpiex._hdf5 import publish
from tests import naive
from tests.support.camera import Acquisition
from tests.support.campaigns import add_run, held_open


def test_only_changed_runs_are_looked_at_and_one_that_was_in_use_is_tried_again(tmp_path, monkeypatch):
    raw, out, updated = tmp_path / "raw", tmp_path / "out", []
    add_run(raw / "old", "DCR_S0C")
    camera, data = Acquisition(raw / "new", 40, 2, stem="DCR_S0C"), naive.random_frames(40, counts=True)
    camera.write(data)
    monkeypatch.setattr(publish, "IN_USE_PATIENCE_S", 0)
    with opened(out, [], lambda text: None, keep_totals=True) as campaign:
        results, update = Results(campaign), campaign.update
        monkeypatch.setattr(campaign, "update", lambda job: updated.append(job.name) or update(job))

        def one_round():
            updated.clear()
            results.update(plan(raw, Recipe(), Choices(), Options(growing=True)))
            return updated

        assert one_round() == ["new/DCR_S0C", "old/DCR_S0C"]
        assert one_round() == []
        camera.write(data)
        camera.close()
        with held_open(out / "new/DCR_S0C.h5"):
            assert one_round() == ["new/DCR_S0C"]
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 6)
        assert results.is_due
        assert one_round() == ["new/DCR_S0C"]
        assert not results.is_due
    assert kx.load_catalog(out).n_frames.tolist() == [80, 40]
