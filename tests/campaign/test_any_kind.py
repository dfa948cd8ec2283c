"""Every analysis of the registry runs from a recipe, and resumes to the result of a fresh start."""

import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._camera.settings import Options
from kelpiex._campaign import reprocess
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._engine import registry
from kelpiex._parallel import workers
from kelpiex._schema.provenance import Provenance
from tests.support.campaigns import add_run, assert_same_results

RECIPE = """
[defaults]
clock = "10MHz"
nframes = 1500
shutter = "800ns"
wrap = true
a = [[5, 5]]
b = [[25, 20]]

[[runs]]
match = "DARK_*"
skip = true

[[runs]]
match = "SPDC_*"
analyses = {analyses}
options.pair_statistics.dark = "DARK_*"
options.joint_distribution.crosstalk = "DARK_*"
options.conditional_image.pixels = [[5, 5]]
"""
SPOTS = {"spot_a": [(5, 5)], "spot_b": [(25, 20)], "pairs_per_frame": 0.3, "efficiency": 0.6}


@pytest.mark.slow
def test_every_analysis_reads_a_file_once_and_resumes_exactly(cli, cook, reads, raw, out, tmp_path):
    small = {"nframes": 1500, "tail": False, "shutter_s": 800e-9}
    kx.simulate(raw, prefix="SPDC", n_files=3, light=0.01, bursts=2, **small, **SPOTS)
    kx.simulate(raw, prefix="DARK", n_files=1, seed=1, **small)
    (raw / "metadata.json").unlink()
    analyses = [name for name, kind in registry.analyses().items() if not kind.choice.partner]
    for name in ("blinking", "explain_peak"):
        analyses.remove(name)  # they follow the run in time, so a late first file has them read it again
    text = RECIPE.format(analyses=analyses)

    late = (raw / "SPDC_ORT1.bin").rename(tmp_path / "late")
    assert cook(text).exit_code == 0
    assert reads() == ["DARK_ORT1", "SPDC_ORT2", "SPDC_ORT3"]
    late.rename(raw / "SPDC_ORT1.bin")
    done = cook(text)
    assert (done.exit_code, reads()) == (0, ["SPDC_ORT1"])
    assert kx.load_catalog(out).analyses[0].split() == sorted(analyses), done.stderr

    cli("reprocess", raw, "--out", tmp_path / "fresh", "--recipe", tmp_path / "recipes" / "recipe.toml")
    assert_same_results(out, tmp_path / "fresh")
    stated = {"nframes": 1500, "shutter_s": 800e-9, "clock_period_s": 1e-7}
    run, dark = (kx.open_run(raw, prefix=prefix, **stated) for prefix in ("SPDC", "DARK"))
    stored = kx.load(out / "SPDC_ORT.h5")["pair_statistics"].to_dataset()
    alone = kx.pair_statistics(run, [(5, 5)], [(25, 20)], dark=dark).compute()
    # The recipe wraps the differences, which hides the image that tells one delay from another.
    assert alone.gain_error_sum <= stored.gain_error_sum < 1.02 * alone.gain_error_sum
    xr.testing.assert_allclose(stored.drop_vars("gain_error_sum"), alone.drop_vars("gain_error_sum"))
    assert "crosstalk" in [
        each.role for each in Provenance.of(kx.load(out / "SPDC_ORT.h5")["sum_projection"]).inputs
    ]
    assert "dark" in [each.role for each in Provenance.of(stored).inputs]


@pytest.mark.slow
def test_a_peak_is_explained_as_by_a_fresh_start_after_a_late_first_file(cli, cook, raw, out, tmp_path):
    kx.simulate(raw, prefix="SPDC", n_files=3, nframes=1500, tail=False, shutter_s=800e-9, **SPOTS)
    (raw / "metadata.json").unlink()
    text = RECIPE.partition("[[runs]]")[0] + 'analyses = ["explain_peak"]'
    late = (raw / "SPDC_ORT1.bin").rename(tmp_path / "late")
    assert cook(text).exit_code == 0
    late.rename(raw / "SPDC_ORT1.bin")
    assert cook(text).exit_code == 0

    cli("reprocess", raw, "--out", tmp_path / "fresh", "--recipe", tmp_path / "recipes" / "recipe.toml")
    assert_same_results(out, tmp_path / "fresh")
    assert kx.load(out / "SPDC_ORT.h5")["explain_peak"].sigma > 0


def test_a_dark_run_keeps_its_idle_frames_when_the_lit_run_drops_them(raw):
    for stem in ("SPDC_ORT", "DARK_ORT"):
        add_run(raw, stem)
    lit = {"match": "SPDC*", "drop_idle": True, "a": [[1, 1]], "b": [[9, 9]]}
    recipe = Recipe.model_validate({"runs": [lit | {"options": {"pair_statistics": {"dark": "DARK*"}}}]})
    (dark,) = plan(raw, recipe, Choices(), Options.of())[1].others
    assert dark.wanted["dcr"].options == {"drop_idle": False}


def test_the_progress_bar_counts_every_frame_once(cli, raw, out, monkeypatch):
    kx.simulate(raw, program="S0C", n_files=2, nframes=100, tail=False)
    seen = []

    class Bar:
        disable, n = False, 0

        def __init__(self, title, total, unit, iterable=(), **options):
            self.iterable = iterable

        def __enter__(self):
            return self.iterable or self

        def __exit__(self, *error):
            pass

        def update(self, frames):
            self.n += frames
            seen.append(self.n)

    monkeypatch.setattr(reprocess, "progress_bar", Bar)
    monkeypatch.setattr(workers, "TICK_S", 0.002)
    assert cli("reprocess", raw, "--out", out).exit_code == 0
    assert seen[-2:] == [200, 200]  # once read, and again once published
