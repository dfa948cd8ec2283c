"""explain_peak against planted causes, and against real photons."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._engine import tally
from kelpiex._measurements.peak_causes import explain_peak, sample, views
from tests.measurements.peak_causes.planted import CODE_PS, plant
from tests.support import real_photons
from tests.support.marks import slow
from tests.support.photons import Pulsed, record
from tests.support.timing_data import reloaded

ALONE = {
    "laps": {"laps": 0.0117},
    "code_order": {"reordered": True},
    "delays": {"delays": 300},
    "drift": {"drift": 400},
    "quantisation": {"jitter": 14, "n_pairs": 6000},
    "jitter": {"jitter": 500 / 2**0.5},
}
ALL = {"laps": 0.0117, "reordered": True, "delays": 300, "drift": 200}
MIXED = {
    "all four": ALL,
    "tails and accidentals": ALL | {"tails": (0.3, 1000), "occupancy": 0.1},
    "delays above laps": ALL | {"laps": 0.003, "delays": 900},
    "drift above delays": {"delays": 150, "drift": 500, "drift_shape": "wave", "n_files": 1},
    "jitter above all": ALL | {"laps": 0.003, "jitter": 500, "n_pairs": 6000},
    "delays of many ns": ALL | {"delays": 8000},
    "a delayed arm": ALL | {"arm": 30e3},
    "a step at each file": {"drift": 300, "drift_shape": "steps", "n_files": 50, "reordered": True},
    "no clock stated": ALL | {"stated_clock": False, "occupancy": 0.1},
    "a slow clock": ALL | {"period": 500e3},
    "a locked laser": ALL | {"pulses": (12_500, 100), "occupancy": 0.1},
    "256 pairs of pixels": ALL | {"side": 16},
    "a peak of 4 ns": ALL | {"jitter": 2800, "reordered": False, "delays": 0, "drift": 2000, "laps": 0},
    "many accidentals": ALL | {"occupancy": 0.25},
}


def explained(planted, **options):
    return kx.explain_peak(planted.ds, planted.a, planted.b, **options)


def pulls_of(result, planted):
    true = [*planted.widening.values(), planted.floor]
    return (np.append(result.widening, result.floor) - true) / np.append(
        result.widening_error, result.floor_error
    )


def assert_explained(result, planted):
    sizes = planted.widening | {"jitter": planted.floor}
    assert result.main_cause == max(sizes, key=sizes.get)
    assert result.found.to_series().to_dict() == {name: size > 0 for name, size in planted.widening.items()}
    assert abs(pulls_of(result, planted)[:-1]).max() < 4
    assert result.floor.item() == pytest.approx(planted.floor, rel=0.1)


@pytest.mark.parametrize("cause", ALONE)
def test_each_cause_is_named_alone(cause):
    planted = plant(1, **ALONE[cause])
    result = explained(planted)
    assert result.main_cause == cause
    assert_explained(result, planted)
    true_sigma = np.linalg.norm([*planted.widening.values(), planted.floor])
    assert result.sigma.item() == pytest.approx(true_sigma, abs=4 * result.sigma_error.item())
    assert result.jitter_per_detector == result.floor / 2**0.5
    assert not result.nan_reason.item()


@pytest.mark.parametrize("scene", [*list(MIXED)[:2], *slow(*list(MIXED)[2:])])
def test_mixtures_are_taken_apart(scene):
    planted = plant(2, **MIXED[scene])
    assert_explained(explained(planted), planted)


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [40, 350])
def test_pulls_have_unit_width(jitter):
    pulls = []
    for seed in range(40):
        planted = plant(seed, **ALL | {"jitter": jitter, "occupancy": 0.05, "drift": 300})
        result = explained(planted)
        pulls.append(np.delete(pulls_of(result, planted), 4))  # the codes' width is not fitted
    print("laps, order, delays, drift, floor:", np.mean(pulls, 0).round(2), np.std(pulls, 0).round(2))
    assert abs(np.mean(pulls, axis=0)).max() < 0.55
    np.testing.assert_allclose(np.std(pulls, axis=0), 1, atol=0.35)


@pytest.mark.slow
def test_no_cause_is_found_in_jitter():
    """160 verdicts at 1 in 1,000. Their significances must not be wider than chance makes them."""
    scenes = [{"jitter": 354}, {"jitter": 354, "occupancy": 0.2, "n_pairs": 1500}, {"tails": (0.3, 1000)}]
    scenes.append({"jitter": 354, "side": 16, "n_pairs": 1500})
    results = [explained(plant(seed, **scenes[seed % 4])) for seed in range(40)]
    assert sum(result.found[:4].sum() for result in results) <= 1
    assert np.std([result.significance[[0, 2, 3]] for result in results]) < 1.1
    floors = [result.floor for seed, result in enumerate(results) if seed % 4 != 2]
    assert np.mean(floors) == pytest.approx(500, rel=0.02)


def test_tails_that_shape_the_top_count_towards_the_floor():
    """The difference of two exponential delays falls to half at their mean times ln 2."""
    result = explained(plant(1, jitter=20, tails=(1, 600), delays=300))
    assert 600 * 2 * np.log(2) / 2.355 < result.floor < 1.3 * 600 * 2 * np.log(2) / 2.355
    assert result.cause[result.found].values.tolist() == ["delays", "quantisation"]


def test_a_calibration_leaves_what_it_lacks(tmp_path):
    planted = plant(3, **ALL)
    taps = np.full((32, 32, 8), CODE_PS)
    taps[:2, :4] = planted.laps.reshape(2, 4, 1)
    np.save(tmp_path / "taps.npy", taps + [0.01, -0.01] * 4)  # eight equal taps would mark a dead pixel
    for order, gone in {"reference": ["laps"], "linear": ["laps", "code_order"]}.items():
        result = explained(planted, calibration=kx.load_calibration(tmp_path / "taps.npy", order=order))
        assert_explained(result, planted._replace(widening=planted.widening | dict.fromkeys(gone, 0)))
        assert result.calibration_order == order
        assert "calibrate_delays" in result.advice.item()


def test_the_advice_names_the_other_order_and_the_other_causes():
    advice = explained(plant(4, reordered=True, drift=100)).advice.item()
    assert "order='linear'" in advice
    assert "Also found: drift (" in advice


def test_cross_talk_needs_no_source():
    planted = plant(5, neighbours=True, side=6, laps=0.0117, delays=300, reordered=True, n_pairs=4000)
    whole = kx.explain_peak(planted.ds)
    assert_explained(whole, planted)
    assert whole.pairing == "neighbours"
    black, white = ([(r, c) for r, c in np.ndindex(6, 6) if (r + c) % 2 == odd] for odd in range(2))
    groups = kx.explain_peak(planted.ds, black, white)
    assert groups.n_pixel_pairs == 60
    assert groups.floor.item() == pytest.approx(planted.floor, rel=0.1)


@pytest.mark.slow
def test_raw_files_with_real_taps_and_reversed_time(tmp_path):
    spots = {"a": [(0, 0), (0, 2)], "b": [(2, 0), (2, 2)], "shape": (3, 3), "efficiency": (0.8, 0.8)}
    sensor = {"uneven_taps": True, "delay_s": 300e-12, "time_reversed": True, "jitter_s": 50e-12}
    made = record(n_frames=8000, n_files=2, pairs=0.5, dark=0.02, **spots, **sensor)
    run = kx.open_run(made.write(tmp_path / "raw"), clock_period_s=100e-9, time_reversed=True)
    result = kx.explain_peak(run, made.a, made.b)
    assert result.found.values.tolist() == [True, False, True, False, True]
    assert result.jitter_per_detector.item() == pytest.approx(50, rel=0.1)
    assert result.n_pairs.item() == pytest.approx(made.pairs_recorded, rel=0.03)


def test_one_pulse_cannot_tell_laps_from_delays():
    planted = plant(6, pulses=(100e3, 20), delays=300, occupancy=0.05)
    result = explained(planted)
    assert np.isnan(result.widening.sel(cause="laps"))
    assert result.nan_reason.item().startswith("one_pulse")
    assert result.cause[result.found].values.tolist() == ["delays", "quantisation"]
    assert result.floor.item() == pytest.approx(planted.floor, rel=0.1)


WITHOUT_PAIRS = {
    "steady": lambda: plant(7, n_pairs=0, occupancy=0.1).ds,
    "pulsed": lambda: record(Pulsed(25e-9), shape=(2, 2), photons=0.2).ds,  # accidentals that peak
    "empty": lambda: plant(7, n_pairs=0, occupancy=0).ds,
}


@pytest.mark.parametrize("light", WITHOUT_PAIRS)
def test_without_a_peak_nothing_is_blamed(light, tmp_path):
    ds = WITHOUT_PAIRS[light]()
    result = reloaded(
        kx.explain_peak(ds.assign_coords(valid=True), [(0, 0)], [(1, 1)]), tmp_path
    ).to_dataset()
    assert (result.main_cause, result.found.any()) == ("undecided", False)
    assert np.isnan([*result.widening, result.floor]).all()
    assert result.nan_reason.item().startswith("no_peak")
    assert views.table(result)["What to do"].tolist() == [result.advice]
    for view in ("narrowing", "causes"):
        plt.close(kx.plot(result, view=view))


def test_too_few_pairs_give_only_a_bound():
    planted = plant(8, neighbours=True, side=12, n_pairs=100, jitter=100, occupancy=0.002)
    result = kx.explain_peak(planted.ds)
    assert (result.main_cause, result.found[:4].any()) == ("undecided", False)
    assert np.isnan(result.floor)
    assert planted.floor < result.floor_upper < 2 * planted.floor
    assert result.nan_reason.item().startswith("few_pairs")


def test_stuck_neighbours_are_no_peak():
    planted = plant(9, neighbours=True, side=6, jitter=100)
    planted.ds.time_series[0, :2] = 700
    result = kx.explain_peak(planted.ds)
    assert result.n_stuck_pixels == 2
    assert result.floor.item() == pytest.approx(planted.floor, rel=0.1)


def test_a_long_run_gives_the_same_bounded_sample_however_it_is_read(monkeypatch):
    for module in (tally, sample, explain_peak):
        monkeypatch.setattr(module, "MOST_SAMPLED", 2000)
    planted = plant(10, drift=400, n_pairs=8000)
    result = explained(planted)
    assert 0.05 < result.share_used < 0.25
    assert result.n_pairs.item() == pytest.approx(8000 * 0.9 * result.share_used.item(), rel=0.15)
    assert_explained(result, planted)  # a sample of the run's start would miss the drift
    xr.testing.assert_equal(explained(planted._replace(ds=planted.ds.chunk(frame=777))), result)


def test_the_plot_narrows_and_the_table_advises(tmp_path):
    result = reloaded(explained(plant(2, **ALL)), tmp_path).to_dataset()
    figure = kx.plot(result)
    lines = figure.axes[0].lines
    assert [line.get_label().partition(" (")[0] for line in lines] == [
        "as measured",
        *(f"less {name}" for name in ("unequal laps", "pixel delays", "code order", "drift")),
    ]
    assert (np.diff([line.get_ydata().max() for line in lines]) > 0).all()
    plt.close(figure)
    table = views.table(result).set_index("Cause")
    assert "calibrate_tdc" in table.loc["Unequal laps", "What to do"]
    assert float(table.loc["Jitter", "Sigma [ps]"].split()[0]) == pytest.approx(result.floor.item(), abs=0.1)


def test_bad_groups_are_refused():
    planted = plant(n_pairs=10, n_frames=80)
    with pytest.raises(kx.KelpieError, match="both a and b, or neither"):
        kx.explain_peak(planted.ds, planted.a)
    with pytest.raises(kx.KelpieError, match="is in both a and b"):
        kx.explain_peak(planted.ds, planted.a, planted.a)
    with pytest.raises(kx.KelpieError, match="not masked"):
        kx.explain_peak(kx.mask_pixels(planted.ds, planted.a), planted.a, planted.b)


@pytest.mark.slow
@pytest.mark.parametrize("offsets", [False, True])
def test_real_photons_are_too_few_to_blame_anything(tmp_path, offsets):
    """About 104 pairs lie in 248 pairs of pixels, whose delays differ by 3.6 ns rms without the offsets."""
    real_photons.write_linospad2(tmp_path, offsets)
    a, b = zip(*real_photons.NEIGHBOURS, strict=True)
    result = kx.explain_peak(kx.open_run(tmp_path), a, b, pairing="one_to_one")
    assert (result.main_cause, result.found[:4].any()) == ("undecided", False)
    assert np.isnan(result.floor)
    if offsets:
        assert result.sigma.item() == pytest.approx(real_photons.SIGMA_PS, abs=2 * result.sigma_error.item())
        assert result.n_pairs.item() == pytest.approx(real_photons.N_CROSSTALK, abs=25)


def test_a_contradicted_clock_leaves_no_verdict():
    planted = plant(11, **ALL)
    result = explained(planted._replace(ds=planted.ds.assign_coords(clock_period_s=20e-9)))
    assert (result.main_cause, result.found.any(), result.widening.count()) == ("undecided", False, 0)
    assert result.nan_reason.item().startswith("clock")


@pytest.mark.parametrize("seed", [3, *slow(8)])
def test_delays_of_many_ns_take_nothing_from_the_laps(seed):
    planted = plant(seed, laps=0.0117, delays=8000, reordered=True, drift=300)
    laps = explained(planted).sel(cause="laps")
    assert abs(laps.widening - planted.widening["laps"]) < 2.5 * laps.widening_error
