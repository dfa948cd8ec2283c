"""dapkel's tables, pixel by pixel."""

import numpy as np
import pytest

import kelpiex as kx

PERIOD_PS = 20_000


def dense():
    """Each pixel has its own number of equal codes in the period, and idle ones after them."""
    n_codes = np.random.default_rng(0).integers(260, 274, (32, 32, 1))
    codes = np.arange(280)
    widths = np.where((codes > 0) & (codes <= n_codes), PERIOD_PS / n_codes, 0)
    return widths.cumsum(-1) - widths / 2, codes > n_codes + 1


def loaded(tmp_path, table, **options):
    np.save(tmp_path / "table.npy", table)
    return kx.load_calibration(tmp_path / "table.npy", **options)


FAULTS = {
    "in ns": lambda pixel: pixel / 1000,
    "in fs": lambda pixel: pixel * 1000,
    "negative": lambda pixel: -pixel,
    "one missing": lambda pixel: np.where(np.arange(len(pixel)) == 4, np.nan, pixel),
    "stuck": lambda pixel: (
        600 * (np.arange(8) == 3) if len(pixel) == 8 else PERIOD_PS * (np.arange(len(pixel)) > 130)
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("model", ["taps", "dense"])
def test_a_pixel_that_cannot_be_right_is_left_out(tmp_path, model, fault):
    table = dense()[0] if model == "dense" else np.full((32, 32, 8), 75.0)
    clean = loaded(tmp_path, table)
    table[3, 4] = FAULTS[fault](table[3, 4])
    with pytest.warns(kx.KelpieWarning, match=r"of \(3, 4\) are left out"):
        found = loaded(tmp_path, table)
    assert np.argwhere(found.dead.values).tolist() == [[3, 4]]
    np.testing.assert_array_equal(found.code_time, clean.code_time.where(~found.dead))
    np.testing.assert_array_equal(found.clock_period_s, clean.clock_period_s)


@pytest.mark.parametrize("order", ["reference", "linear"])
@pytest.mark.parametrize("padding", [np.nan, 0])
def test_padding_changes_no_time(tmp_path, padding, order):
    table, past_the_end = dense()
    clean = loaded(tmp_path, table, order=order)
    table[past_the_end] = table[..., 0] = padding
    found = loaded(tmp_path, np.pad(table, [(0, 0), (0, 0), (0, 50)], constant_values=padding), order=order)
    np.testing.assert_allclose(found.code_time, clean.code_time.sel(code=found.code), atol=1e-6)
    assert (found.clock_period_s, found.sizes["code"]) == (20e-9, 275)


def test_equal_taps_among_measured_ones_are_no_measurement(tmp_path):
    table = np.full((32, 32, 8), 71.58)
    assert not loaded(tmp_path, table).dead.any()
    table[:3] = np.random.default_rng(0).normal(75, 3, (3, 32, 8))
    calibration = loaded(tmp_path, table)
    assert calibration.dead[3:].all()
    assert not calibration.dead[:3].any()
    assert "928 pixels have eight equal taps" in calibration.notes
