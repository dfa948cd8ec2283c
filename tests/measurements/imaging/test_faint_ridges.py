"""Ridges that are too faint or too wide to show in any one cell: behind delays, or like common light."""

import numpy as np
import pytest

import kelpiex as kx
from tests.support import beams
from tests.support.photons import Flickering, Steady, Thermal

SENSOR = {"side": 16, "n_frames": 8000}


@pytest.fixture(scope="module")
def dark():
    return kx.joint_distribution(beams.record("near", pairs=0, dark=0.02, seed=999, **SENSOR).ds).compute()


def measured(field, light=Steady(), *, crosstalk=None, **scene):  # noqa: B008
    beam = beams.record(field, light, **SENSOR | scene)
    joint = kx.joint_distribution(beam.ds, crosstalk=crosstalk).compute()
    return beam, joint, kx.project(joint, "minus" if field == "near" else "sum")


def pull(peak, truth, name="n_pairs"):
    return abs(float((peak[name] - truth) / peak[f"{name}_error"]))


def test_pairs_that_show_outside_the_window_are_counted():
    beam, joint, peak = measured("far", pairs=1, stray=15, width=1, pixel_delay_s=4e-9, seed=1)
    assert not joint.whole_frames
    assert "any time difference" in peak.notes
    assert pull(peak, beam.pairs()) < 3
    assert peak.n_pairs_error < 0.2 * beam.pairs()
    image = kx.conditional_image(joint, [(row, col) for row in range(8) for col in range(16)])
    across = ((beam.pair_pixels[0] < 128) != (beam.pair_pixels[1] < 128)).sum()
    lower = image.sel(row=slice(8, None))
    assert abs(lower.excess.sum() - across) < 3 * np.sqrt((lower.excess_error**2).sum())


@pytest.mark.parametrize(("delay_s", "has_peak"), [(3e-9, True), (7e-9, False)])
def test_the_error_covers_pairs_that_can_be_neither_seen_nor_excluded(delay_s, has_peak):
    beam, _, peak = measured("far", pairs=1, stray=15, width=2, pixel_delay_s=delay_s)
    assert peak.peak_found == has_peak
    assert pull(peak, beam.pairs()) < 3


def test_a_near_field_behind_faint_delays_is_a_bound(dark):
    beam, _, peak = measured("near", crosstalk=dark, pairs=0.3, stray=2, width=1.6, pixel_delay_s=24e-9)
    assert np.isnan(peak.n_pairs)
    assert "delays" in peak.nan_reason.item()
    assert peak.n_pairs_upper == pytest.approx(beam.pairs(), rel=0.5)


def test_a_near_field_with_a_late_arm_is_counted(dark):
    beam, _, peak = measured("near", crosstalk=dark, pairs=3, stray=4, width=1, arm_delay_s=50e-9)
    assert pull(peak, beam.pairs()) < 3
    assert pull(peak, 1, "width_row") < 3


def test_without_delays_the_error_stays_that_of_the_window():
    ratios = []
    for seed, (field, light) in enumerate([("far", Steady()), ("far", Flickering(0.5)), ("spots", Steady())]):
        beam, _, peak = measured(field, light, pairs=1, stray=4, seed=seed)
        stated = kx.project(kx.joint_distribution(beam.ds, window_s=5e-9), "sum")
        assert peak.n_pairs == pytest.approx(float(stated.n_pairs), rel=1e-3)
        ratios.append(peak.n_pairs_error / stated.n_pairs_error)
    assert np.median(ratios) < 1.1


@pytest.mark.parametrize(("field", "width"), [("near", 2.7), ("far", 2.7), ("far", 4)])
def test_a_faint_wide_peak_is_no_common_light(dark, field, width):
    beam, joint, peak = measured(field, crosstalk=dark, pairs=1, stray=4, width=width)
    assert joint.common_light == 0
    assert pull(peak, beam.pairs()) < 3
    assert pull(peak, width, "width_row") < 3


def test_pairs_at_unrelated_places_are_within_the_error_under_steady_light():
    beam, joint, peak = measured("far", pairs=1, stray=2, width=16 / 3)  # as wide as two independent photons
    assert joint.common_light > 0
    assert pull(peak, beam.pairs()) < 3


@pytest.mark.parametrize(("light", "counts"), [(Flickering(0.5), True), (Thermal(30e-9), False)])
def test_common_light_under_a_wide_peak_is_not_counted_as_pairs(light, counts):
    beam, _, peak = measured("far", light, pairs=1, stray=15 - 11 * counts, width=2.7, counts=counts, seed=1)
    assert pull(peak, beam.pairs()) < 3 or peak.nan_reason.item().startswith("common_light")
