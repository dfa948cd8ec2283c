"""`fit_peak` and `pair_statistics` of one histogram share a fit, but never one that is out of date."""

import gc
from unittest import mock

import xarray as xr

import kelpiex as kx
from kelpiex._measurements.peak import fitter
from kelpiex._measurements.peak.pair_statistics import PAIR_STATISTICS


def test_one_fit_serves_both_until_the_counts_change_and_goes_with_its_histogram(tmp_path):
    a, b = [(8, 8)], [(20, 20)]
    kx.simulate(tmp_path, n_files=1, nframes=1000, tail=False, pairs_per_frame=1, spot_a=a, spot_b=b)
    histogram = kx.coincidences(kx.open_run(tmp_path), a, b).compute()
    statistics_of, describe = PAIR_STATISTICS.computation.make, fitter.Fitter.describe
    alone = statistics_of(histogram.copy(deep=True))
    with mock.patch.object(fitter.Fitter, "describe", autospec=True, side_effect=describe) as fits:
        before = kx.fit_peak(histogram).counts.sum()
        xr.testing.assert_identical(statistics_of(histogram), alone)
        assert fits.call_count == 1
    histogram.counts.values[0, 0, histogram.sizes["delta"] // 2] += 1
    assert kx.fit_peak(histogram).counts.sum() == before + 1
    place = id(histogram)
    del histogram
    gc.collect()
    assert place not in fitter._LAST_FOUND
