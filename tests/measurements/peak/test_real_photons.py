"""The main job on real photons, through xarray's front door."""

import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._engine.frames import frames_of
from tests.support.real_photons import N_CROSSTALK, NEIGHBOURS, SIGMA_PS, write_linospad2


@pytest.fixture(scope="module")
def lino(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lino")
    reference = write_linospad2(folder)
    run = xr.open_dataset(folder, engine="kelpie", chunks={}, clock_period_s=500e-9).isel(row=slice(8))
    assert frames_of(run).is_compiled
    return run, reference


def test_the_peak_of_neighbours_has_the_count_and_width_of_daplis(lino):
    histogram = kx.coincidences(lino[0], *zip(*NEIGHBOURS, strict=True), pairing="one_to_one", window_s=20e-9)
    peak = kx.fit_peak(histogram)
    print(
        *(f"{name} {peak[name]:.1f} +- {peak[name + '_error']:.1f}" for name in ("n_coincidences", "sigma"))
    )
    assert abs(peak.n_coincidences - N_CROSSTALK) < peak.n_coincidences_error < 15
    assert abs(peak.sigma - SIGMA_PS) < peak.sigma_error < 20


@pytest.mark.parametrize("window_s", [None, 2e-9])
def test_the_pair_search_gives_the_crosstalk_of_daplis(lino, window_s):
    next_pixel = kx.find_pairs(lino[0], window_s=window_s).sel(row_offset=0, col_offset=1)
    print(f"{next_pixel.crosstalk:.4%} +- {next_pixel.crosstalk_error:.4%}")
    assert abs(next_pixel.crosstalk - lino[1]["crosstalk"]) < next_pixel.crosstalk_error < 1e-4
