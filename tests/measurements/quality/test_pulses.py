"""Light that is locked to the clock is told from a stuck TDC and from a wrong clock."""

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._physics.timing.clock import clock_contradiction
from kelpiex._physics.timing.pulses import locked_pulses, stuck_pixels
from tests.support.marks import slow
from tests.support.photons import Pulsed, Steady, record

LASERS = {
    "10 MHz": Pulsed(100e-9, phase_s=83e-9),
    "early": Pulsed(100e-9, phase_s=2e-9),
    "on the edge": Pulsed(100e-9, phase_s=0),
    "20 MHz": Pulsed(50e-9),
    "80 MHz": Pulsed(12.5e-9),
    "decay": Pulsed(100e-9, decay_s=3e-9, phase_s=0.5e-9),
    "80 MHz decay": Pulsed(12.5e-9, decay_s=2e-9),
}
REAL = {"delay_s": 300e-12, "uneven_taps": True}


def lit(light, **options):
    return record(light, **{"shape": (4, 4), "n_frames": 10_000, "photons": 0.08, "dark": 0.003} | options).ds


def findings(ds):
    quality = kx.analyse(ds, ["quality"]).compute()["quality"]
    return {
        c: f"{v}: {m}"
        for c, v, m in zip(quality.check.values, quality.verdict.values, quality.message.values, strict=True)
    }


def problems(ds):
    return {check: text for check, text in findings(ds).items() if text.startswith(("warn", "fail"))}


@pytest.mark.parametrize("sensor", [REAL, *slow({})], ids=["real", "ideal"])
@pytest.mark.parametrize("laser", LASERS)
def test_a_sound_laser_run_is_called_pulsed_and_passes(laser, sensor):
    found = findings(lit(LASERS[laser], dark=0.006, **sensor))  # only dark counts can confirm the clock
    assert not [text for text in found.values() if text.startswith(("warn", "fail"))]
    assert "The light is pulsed" in found["pulsed"]
    assert found["clock"].startswith("pass")
    assert laser != "80 MHz" or "every 12." in found["pulsed"]


@pytest.mark.parametrize("dark", [0, 0.003])
@pytest.mark.parametrize("laser", LASERS)
def test_a_laser_run_wraps_with_its_clock(laser, dark):
    ds = lit(LASERS[laser], shape=(1, 2), dark=dark)
    assert kx.coincidences(ds, [(0, 0)], [(0, 1)], wrap=True).compute().counts.sum() > 0


@pytest.mark.parametrize("stated_s", [20e-9, 500e-9])
@pytest.mark.parametrize("laser", LASERS)
def test_a_wrong_clock_is_caught_under_a_laser(laser, stated_s):
    ds = lit(LASERS[laser], **REAL).assign_coords(clock_period_s=stated_s)
    assert list(problems(ds)) == ["clock"]


def test_a_train_of_pulses_shows_a_wrong_clock_without_dark_counts():
    ds = lit(LASERS["80 MHz"], dark=0).assign_coords(clock_period_s=500e-9)
    with pytest.raises(kx.KelpieError, match="contradicts"):
        kx.coincidences(ds, [(0, 0)], [(0, 1)], wrap=True).compute()


@pytest.mark.parametrize("light", [Steady(), LASERS["10 MHz"], LASERS["decay"]])
@pytest.mark.parametrize("handful", [[700], [700, 701, 702, 703], [8173, 8176]])
def test_a_stuck_pixel_is_caught_in_any_light(light, handful):
    ds = lit(light, **REAL)
    ds.time_series[1, 2, ::12] = 1
    ds["time_series"][1, 2] = np.where(
        ds.time_series[1, 2] > 0, np.resize(handful * 3 + handful[:1], 10_000), 0
    )
    assert "1 of 16 pixels: (1, 2)" in problems(ds)["tdc_stuck"]


@pytest.mark.parametrize("own_codes", [False, True])
def test_a_stuck_run_is_no_laser(own_codes):
    ds, rng = lit(Steady()), np.random.default_rng(0)
    codes = 700 + (
        rng.normal(0, 3, (4, 4, 1)).astype(int) if own_codes else rng.integers(0, 4, ds.time_series.shape)
    )
    ds["time_series"] = (ds.time_series > 0) * codes
    assert "of the run" in problems(ds)["tdc_stuck"]
    assert "is pulsed" not in findings(ds)["pulsed"]


def test_a_pulse_without_any_dark_count_is_in_doubt():
    assert problems(lit(LASERS["10 MHz"], dark=0))["tdc_stuck"].startswith("warn")


@pytest.mark.parametrize("shutter_s", [30e-9, 110e-9, 150e-9, 800e-9])
def test_steps_and_pile_up_are_no_pulses(shutter_s):
    assert "no light that is locked" in findings(lit(Steady(), photons=0.7, shutter_s=shutter_s))["pulsed"]


@pytest.mark.slow
def test_no_sound_laser_of_many_is_stuck_or_has_a_wrong_clock():
    rng = np.random.default_rng(0)
    for seed in range(150):
        clock_s, dark = rng.choice([20e-9, 100e-9, 500e-9]), rng.choice([0, 1e-4, 0.01])
        laser = Pulsed(
            clock_s / rng.choice([1, 2]), phase_s=rng.uniform(0, clock_s), decay_s=rng.choice([0, 3e-9])
        )
        options = {"shape": (1, rng.choice([1, 2, 13])), "jitter_s": 40e-12, "shutter_s": 1e-6, "seed": seed}
        ds = lit(laser, clock_period_s=clock_s, dark=dark, **REAL, **options)
        codes = np.array([np.bincount(each, minlength=8181) for each in ds.time_series.values[0]])
        codes[:, 0] = 0
        pooled = codes.sum(axis=0)
        case = f"{laser}, clock {clock_s}, dark {dark}, {options}"
        assert not stuck_pixels(codes).any(), case
        assert not clock_contradiction(pooled, clock_s, 1e-6), case
        assert locked_pulses(pooled) or laser.period_s < 6 * laser.decay_s, case
        assert dark < 0.01 or clock_contradiction(pooled, clock_s / 2, 1e-6)


def test_the_real_code_density_is_steady_light_at_10_mhz(real_code_density):
    codes = np.load(real_code_density)["counts"].reshape(1024, -1)
    assert not stuck_pixels(codes).any()
    assert not locked_pulses(codes.sum(axis=0))
    assert not clock_contradiction(codes.sum(axis=0), 100e-9, None)
