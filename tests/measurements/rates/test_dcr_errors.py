"""The errors of rates and of on-chip cross-talk, against the scatter of simulated runs."""

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._engine.registry import KINDS
from tests.support.timing_data import run_of

N_FRAMES, SHUTTER_S = 10_000, 1e-4  # a second of live time


def measured(hits):
    maps = {"hits": hits, "n_frames": np.full_like(hits, N_FRAMES), "saturated_frames": 0 * hits}
    sums = xr.Dataset({name: (("row", "col"), values) for name, values in maps.items()})
    return KINDS["dcr"].computation.derive(
        sums.assign(idle_frames=0).assign_coords(shutter_s=SHUTTER_S, drop_idle=False)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hits", "spread", "side"),
    [
        (0.4, 0.5, 32),
        (1.5, 0.5, 32),
        (10, 0.5, 32),
        (100, 0.5, 32),
        (1e4, 0.5, 32),
        (1e4, 0, 32),
        (1e6, 1, 8),
        (100, 0, 1),
    ],
)
def test_the_errors_are_the_scatter_around_the_sensors_own_rates(hits, spread, side):
    rng, pulls = np.random.default_rng(0), []
    for _ in range(60):
        rates = hits * rng.uniform(0.6, 1.4) * rng.lognormal(0, spread, (side, side))
        result = measured(rng.poisson(rates))
        truths = {"median_dcr": np.median(rates), "mean_dcr": rates.mean()}
        pulls.append(
            [
                (result[name].item() - truths[name]) / result[f"{name}_statistical_error"].item()
                for name in truths
            ]
        )
    assert np.sqrt(np.mean(np.square(pulls), axis=0)) == pytest.approx([1, 1], abs=0.3)


def test_no_hit_is_no_certain_zero():
    result = measured(np.zeros((32, 32), int))
    assert result.mean_dcr == result.hot_fraction == 0
    assert np.isnan(result.median_dcr)
    assert "too few hits" in result.nan_reason.item()
    assert min(result.median_dcr_upper, result.mean_dcr_error, result.hot_fraction_error) > 0


def assert_unit_pulls(values, errors, truth):
    pulls = np.ravel((values - truth) / errors)
    assert abs(pulls.mean()) < 0.3
    assert 0.8 < pulls.std() < 1.25


def counts_run(counts, program):
    return run_of(counts, program=program).rename(time_series="photon_counts")


def test_the_pulls_of_each_pixels_rate():
    photons = np.random.default_rng(0).poisson(0.4, (10, 10, 4000))
    for run in (counts_run(photons, "S0C"), run_of(100 * (photons > 0))):
        result = kx.dcr(run).compute()
        assert_unit_pulls(result.dcr, result.dcr_error, 0.4 / 8e-6)


def test_the_pulls_of_crosstalk_where_accidentals_are_rare():
    rng, results = np.random.default_rng(0), []
    both, either = (
        kx.hitmap(counts_run(np.zeros((4, 4, 10), int), program)).compute()
        for program in ("coincS0S1", "ORS0S1")
    )
    hitmaps = {
        role: each.assign(hits=each.hits + mean, n_frames=each.n_frames * 10**6)
        for role, each, mean in (("both", both, 400), ("either", either, 4000))
    }
    sums = kx.crosstalk(**hitmaps).compute().reset_coords()
    for _ in range(60):
        drawn = {name: sums[name].copy(data=rng.poisson(sums[name])) for name in ("both_hits", "either_hits")}
        results.append(KINDS["crosstalk"].computation.derive(sums.assign(drawn)))
    for name in ("crosstalk", "pooled_crosstalk"):
        assert_unit_pulls(*(np.array([r[key] for r in results]) for key in (name, f"{name}_error")), 0.1)
