"""Over 100 seeded runs of each kind of light, errors mean what they say and no pairs give no peak."""

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._measurements.peak.pair_statistics import PAIR_STATISTICS
from tests.measurements.peak.test_pulls import SEEDS, assert_standard
from tests.support.photons import Flickering, Pulsed, SinglePhotons, Steady, Thermal, record

pytestmark = pytest.mark.slow

LIGHTS = {
    "steady": Steady(),
    "one_tooth": Pulsed(),
    "locked": Pulsed(12.5e-9, decay_s=1e-9),
    "free_running": Pulsed(12.5e-9, locked=False),
    "flickering": Flickering(),
    "thermal": Thermal(),
}
N_FRAMES = 10_000
APART = {"shape": (1, 3), "b": [(0, 2)]}  # neighbours could be talking


def histograms(light, **options):
    """One read serves all seeds: each is a row of the sensor, in four sensors of 25 rows."""
    for seeds in np.reshape(SEEDS, (4, -1)):
        runs = [record(light, n_frames=N_FRAMES, seed=seed, **APART, **options).ds for seed in seeds]
        codes = np.concatenate([run.time_series for run in runs])
        rows = runs[0].drop_vars(["time_series", "row"]).assign_coords(row=np.arange(len(runs)))
        a, b = ([(row, col) for row in range(len(runs))] for col in (0, 2))
        sensor = rows.assign(time_series=(("row", "col", "frame"), codes))
        result = kx.coincidences(sensor, a, b, pairing="one_to_one", wrap=True).compute()
        yield from (result.isel(pair=[row]) for row in range(len(runs)))


@pytest.mark.parametrize("name", LIGHTS)
def test_pulls_of_count_rate_and_efficiency(name):
    pairs, efficiency = 1.0, (0.2, 0.25)
    arrived = pairs * efficiency[0] * efficiency[1]
    # What one very long run of the same light records.
    long_run = record(LIGHTS[name], pairs=pairs, efficiency=efficiency, n_frames=100 * N_FRAMES, seed=1000)
    truth = {
        "count": long_run.pairs_recorded / 100,
        "pair_rate": arrived / 800e-9,
        "efficiency_a": efficiency[0],
    }
    pulls = {key: [] for key in truth}
    no_dark = record(n_frames=100 * N_FRAMES, **APART).ds
    no_dark = kx.dcr(no_dark).compute().isel(row=[0] * 25).assign_coords(row=np.arange(25))
    for histogram in histograms(LIGHTS[name], pairs=pairs, efficiency=efficiency):
        fit, source = kx.fit_peak(histogram), PAIR_STATISTICS.computation.make(histogram, dark=no_dark)
        pulls["count"].append(float((fit.n_coincidences - truth["count"]) / fit.n_coincidences_error))
        for key in ("pair_rate", "efficiency_a"):
            pulls[key].append((float(source[key]) - truth[key]) / float(source[f"{key}_error"]))
    assert_standard(pulls)


@pytest.mark.parametrize(
    "light",
    [*LIGHTS.values(), SinglePhotons(25e-9), Pulsed(1 / 76e6, locked=False)],
    ids=[*LIGHTS, "single", "76MHz"],
)
def test_light_without_pairs_gives_no_false_peaks(light):
    """At 2 sigmas, `min_significance` promises at most 2.3 in 100."""
    fits = [kx.fit_peak(each, min_significance=2) for each in histograms(light, photons=0.2, dark=0.01)]
    found = [fit.light.item() for fit in fits if fit.peak_found]
    print(found)
    assert len(found) <= 4
