"""Fits of curves that are drawn here, from the equations of the manual and Poisson noise."""

import numpy as np
import pytest
import xarray as xr
from scipy import optimize

import kelpiex as kx

N = 1024
K = 8.617333e-5


def counted(mean, name, x, exposure=1.0, seed=0):
    """A user's own rate, with the usual error."""
    counts = np.random.default_rng(seed).poisson(np.broadcast_to(mean, (N, len(x))))
    dims = "curve", name
    return xr.Dataset({"y": (dims, counts / exposure), "y_error": (dims, counts**0.5 / exposure)}, {name: x})


def arrhenius(level):
    x = np.linspace(-30, 30, 25)
    mean = level * np.exp(-0.6 / K * (1 / (x + 273.15) - 1 / 303.15))
    return counted(mean, "t_c", x, 0.7), {"activation_energy": 0.6}


def breakdown(level):
    x, volts = np.linspace(17, 23, 25), np.linspace(18, 19, N)
    return counted(level / 4 * np.maximum(x - volts[:, None], 0), "v", x, 0.7), {"breakdown_voltage": volts}


def fringe(level):
    x = np.linspace(0, 360, 25)
    mean = level / 2 * (1 + 0.97 * np.cos(2 * np.pi * (x - 40) / 180))
    return counted(mean, "angle", x, 0.7), {"visibility": 0.97, "phase": 40, "period": 180}


def dip(level):
    x = np.linspace(-6, 6, 25)
    mean = level * (1 - 0.95 * np.exp(-((x - 0.4) ** 2) / 2 / 1.2**2))
    return counted(mean, "delay", x, 0.7), {"visibility": 0.95, "centre": 0.4, "width": 1.2}


@pytest.mark.parametrize("level", [40, 4000])
@pytest.mark.parametrize("make", [arrhenius, breakdown, fringe, dip])
def test_pulls_have_unit_width_and_no_bias_down_to_zero_counts(make, level):
    scan, truth = make(level)
    fit = kx.fit_scan(scan, "y", make.__name__, along=scan.y.dims[1])
    assert float(fit.reduced_chi2.mean()) == pytest.approx(1, abs=0.06)
    for name, value in truth.items():
        pulls = (fit[name] - value) / fit[f"{name}_error"]
        assert pulls.count() > 0.98 * N
        # The mean pull is skewed where a point has a count or two, since the error then follows the value.
        assert abs((fit[name] - value).mean()) < 0.17 * (fit[name] - value).std(), name
        assert abs(pulls.mean()) < (0.4 if level < 100 else 0.1), name
        least = 0.7 if make is breakdown and level < 100 else 0.92  # a sparse threshold's error errs high
        assert least < pulls.std() < (1.12 if level < 100 else 1.08), name


def test_a_function_agrees_with_scipy():
    def decay(x, top=1.0, time=1.0):
        return top * np.exp(-x / time)

    x, error = np.linspace(0, 8, 12), np.linspace(0.5, 1, 12)
    y = decay(x, 50, 2.5) + np.random.default_rng(1).normal(0, error)
    fit = kx.fit_scan(xr.Dataset({"y": ("x", y), "y_error": ("x", error)}, {"x": x}), "y", decay, along="x")
    best, covariance = optimize.curve_fit(decay, x, y, (40, 2), error, absolute_sigma=True)
    np.testing.assert_allclose([fit.top, fit.time], best, 1e-4)
    np.testing.assert_allclose([fit.top_error, fit.time_error], np.diag(covariance) ** 0.5, 1e-3)

    bare = kx.fit_scan(xr.Dataset({"y": ("x", y)}, {"x": x}), "y", decay, along="x")
    best, covariance = optimize.curve_fit(decay, x, y, (40, 2))
    np.testing.assert_allclose([bare.time, bare.time_error], [best[1], covariance[1, 1] ** 0.5], 1e-3)


@pytest.mark.parametrize(
    ("model", "mean", "topic"),
    [
        ("fringe", 100, "fringe"),
        ("dip", 100, "dip"),
        ("breakdown", 100, "slope"),
        ("arrhenius", 0.1, "counts"),
        ("arrhenius", 500 * (np.arange(25) == 24), "signal"),
        ("arrhenius", 500 + 400 * np.cos(np.arange(25)), "model"),
    ],
)
def test_what_the_data_does_not_determine_is_nan_with_the_cause(model, mean, topic):
    fit = kx.fit_scan(counted(mean, "x_c", np.arange(25.0)).isel(curve=slice(100)), "y", model, along="x_c")
    assert fit[fit.attrs["fit_parameters"].split()[0]].isnull().all()
    assert {text.partition(":")[0] for text in fit.nan_reason.values} == {topic}


def test_points_that_scatter_too_much_widen_the_errors():
    x = np.linspace(0, 360, 25)
    power = np.random.default_rng(2).normal(1, 0.05, (N, 25))
    scan = counted(4000 * (1 + 0.5 * np.cos(np.radians(2 * x - 80))) * power, "x", x)
    fit = kx.fit_scan(scan, "y", "fringe", along="x", fixed={"period": 180})
    assert fit.error_scale.median() > 2.5
    assert float(((fit.visibility - 0.5) / fit.visibility_error).std()) == pytest.approx(1, abs=0.2)


def test_a_short_scan_with_an_outlier_keeps_its_value_with_a_wider_error():
    scan = xr.Dataset({"y": ("t_c", [38, 96, 318, 1204])}, {"t_c": [-10, 5, 20, 35]})
    fit = kx.fit_scan(scan, "y", "arrhenius", along="t_c")
    assert float(fit.error_scale) == pytest.approx(float(fit.reduced_chi2) ** 0.5)
    assert 0.5 < fit.activation_energy < 0.7


def test_kelvin_celsius_gaps_and_order_give_one_energy():
    scan = arrhenius(400)[0].isel(curve=0)
    expected = kx.fit_scan(scan.drop_isel(t_c=3), "y", "arrhenius", along="t_c")
    scan = scan.where(scan.t_c != scan.t_c[3]).isel(t_c=slice(None, None, -1))
    fit = kx.fit_scan(scan.assign_coords(t_k=scan.t_c + 273.15), "y", "arrhenius", along="t_k")
    assert float(fit.activation_energy) == pytest.approx(float(expected.activation_energy), 1e-4)
    assert "1 points have no value" in fit.attrs["notes"]
    with pytest.raises(kx.KelpieError, match="unit of temperature"):
        kx.fit_scan(scan.rename(t_c="t"), "y", "arrhenius", along="t")


def test_a_fit_is_saved_loaded_and_drawn(tmp_path):
    fit = kx.fit_scan(fringe(400)[0].isel(curve=[0, 1]), "y", "fringe", along="angle")
    kx.save(tmp_path / "fit.h5", fit)
    loaded = kx.load(tmp_path / "fit.h5")["scan_fit"]
    xr.testing.assert_equal(loaded.to_dataset(), fit)
    ax, below = kx.plot(loaded).axes
    np.testing.assert_array_equal([each[0].get_ydata() for each in ax.containers], fit["data"])
    np.testing.assert_array_equal(below.lines[1].get_ydata(), fit.residual[1])
    assert max(ax.lines[-1].get_ydata()) == pytest.approx(
        float((fit["mean"] * (1 + fit.visibility))[1]), 1e-3
    )
    one = kx.plot(fit.isel(curve=0)).axes[0]
    assert f"visibility {float(fit.visibility[0]):.2f}"[:-1] in one.texts[-1].get_text()
