"""Scans are compared with what `kx.load` reads from each file."""

import io
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx

DARK = {"program": "S0C", "n_files": 1, "nframes": 60, "tail": False, "shutter_s": 1e-4}
RECIPE = {"defaults": {"scan_from_name": "T{temperature_c}C_{bias_v}V"}}
BY = ["temperature_c", "bias_v"]


@kx.measurement
def brightness(run):
    total = run.photon_counts.sum()
    return xr.Dataset({"mean": total / run.sizes["frame"], "mean_error": total**0.5 / run.sizes["frame"]})


def take(folder, celsius, volts, prefix="", **options):
    settings = {"temperature_c": celsius, "bias_voltage_v": volts, "breakdown_voltage_v": 8}
    kx.simulate(folder, prefix=f"{prefix}T{celsius}C_{volts}V", **DARK | settings | options)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """There is no run at 20 °C and 9 V, and one at 20 °C and 10 V is repeated."""
    folder = tmp_path_factory.mktemp("scan")
    for celsius, volts in [(-5, 9), (-5, 10), (20, 10), (5, 9), (5, 10)]:
        take(folder / "raw", celsius, volts, median_dcr=3000)
    take(folder / "raw", 20, 10, "again_", nframes=120, median_dcr=3000)
    kx.reprocess(folder / "raw", out=folder / "out", recipe=RECIPE, analyses=["dcr", brightness])
    return folder / "out"


def stored(out, name, result="dcr"):
    return kx.load(out / f"{name}_S0C.h5")[result].to_dataset()


def test_points_are_sorted_gaps_are_nan_and_repeats_are_pooled(out):
    scan = kx.load_scan(out, "dcr", by=BY)
    assert scan.dcr.dims == (*BY, "row", "col")
    assert [scan[name].values.tolist() for name in BY] == [[-5, 5, 20], [9, 10]]
    np.testing.assert_array_equal(scan.dcr.sel(temperature_c=5, bias_v=9), stored(out, "T5C_9V").dcr)
    corner = {"row": [7, 3], "col": 30}
    np.testing.assert_array_equal(scan.dcr[0, 1].isel(corner), stored(out, "T-5C_10V").dcr.isel(corner))

    assert scan.dcr[2, 0].isnull().all()
    assert scan.hits[2, 0].isnull().all()
    assert "No run" in scan.nan_reason[2, 0].item()
    hits = stored(out, "T20C_10V").hits.values + stored(out, "again_T20C_10V").hits.values
    np.testing.assert_allclose(scan.dcr[2, 1], hits / (180 * 1e-4))
    assert scan.n_runs.values.tolist() == [[1, 1], [1, 1], [0, 2]]


def test_a_users_result_is_a_scan_too(out):
    scan = kx.load_scan(out, "brightness", by=BY)
    total = sum(int(stored(out, name).hits.sum()) for name in ("T20C_10V", "again_T20C_10V"))
    assert float(scan["mean"][2, 1]) == pytest.approx(total / 180)
    assert float(scan.mean_error[2, 1]) == pytest.approx(total**0.5 / 180)


def test_one_pixels_curve_reads_only_that_pixel(out):
    scan = kx.load_scan(out, "dcr", by=BY, match="T*")
    assert not scan.dcr.variable._in_memory
    scan.dcr[..., 0, 0].load()
    tracemalloc.start()
    scan.dcr[..., 1, 1].load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scan.dcr.nbytes + 90_000 + io.DEFAULT_BUFFER_SIZE  # an open file; 128 kB from Python 3.14
    assert not scan.dcr.variable._in_memory


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"by": "temperature_c"}, "bias_v is 10 in .* and 9 in"),
        ({"by": "power"}, "has a value of power. Choose from .*bias_v"),
        ({"by": BY, "match": "X*"}, "matches no run"),
        ({"by": BY, "result": "dark"}, "They hold .*dcr"),
    ],
)
def test_refusals_name_the_cause(out, arguments, cause):
    with pytest.raises(kx.KelpieError, match=cause):
        kx.load_scan(out, **{"result": "dcr"} | arguments)


def test_rows_of_the_catalogue_and_saved_files_are_sources_too(out, tmp_path):
    runs = kx.load_catalog(out).query("bias_v == 9")
    scan = kx.load_scan(runs.assign(t_k=runs.temperature_c + 273.15), "dcr", by="t_k", ignore="temperature_c")
    assert scan.t_k.values.tolist() == [268.15, 278.15]
    for volts in (9, 10):
        kx.save(tmp_path / f"{volts}.h5", stored(out, f"T5C_{volts}V"))
    scan = kx.load_scan(tmp_path, "dcr", by="bias_voltage_v")
    np.testing.assert_array_equal(scan.hits[1], stored(out, "T5C_10V").hits)


def test_a_scan_and_its_fit_are_saved_and_drawn(out, tmp_path):
    scan = kx.load_scan(out, "dcr", by=BY)
    fit = kx.fit_scan(scan, "dcr", "arrhenius", along="temperature_c")
    assert fit.activation_energy.dims == ("bias_v", "row", "col")
    kx.save(tmp_path / "both.h5", {"scan": scan, "fit": fit})
    loaded = kx.load(tmp_path / "both.h5")
    again = kx.fit_scan(loaded["scan"], "dcr", "arrhenius", along="temperature_c")
    np.testing.assert_array_equal(again.activation_energy, loaded["fit"].activation_energy)

    curves = kx.plot(loaded["scan"]).axes[0].containers
    np.testing.assert_array_equal(curves[1][0].get_ydata(), scan.median_dcr.sel(bias_v=10))
    image = kx.plot(fit.sel(bias_v=10)).axes[0].images[0].get_array()
    np.testing.assert_array_equal(image.filled(np.nan), fit.activation_energy.sel(bias_v=10))
    pixel = kx.plot(fit.isel(row=3, col=4)).axes[0]
    assert [each.get_label() for each in pixel.containers] == ["bias_v 9", "bias_v 10"]


def test_counts_of_runs_of_unequal_length_are_not_fitted(out):
    with pytest.raises(kx.KelpieError, match="from 60 to 180 frames"):
        kx.fit_scan(kx.load_scan(out, "dcr", by=BY), "hits", "arrhenius", along="temperature_c")


@pytest.mark.filterwarnings("ignore::kelpiex.KelpieWarning")
def test_failed_and_superseded_runs_give_no_value(tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    for celsius in (0, 10, 20, 30):
        take(raw, celsius, 10, median_dcr=3000)
    kx.reprocess(raw, out=out, recipe=RECIPE, analyses=["dcr"])
    opened = kx.load_scan(out, "dcr", by="temperature_c")
    shutil.rmtree(raw)
    for celsius in (0, 10, 20, 30):
        take(raw, celsius, 10, median_dcr=6000, seed=1)
    (raw / "T10C_10V_S0C1.bin").write_bytes(b"cut short")
    noise = np.random.default_rng(0).bytes(60 * 2048)
    (raw / "T20C_10V_S0C1.bin").write_bytes(noise)
    runs = kx.reprocess(raw, out=out, recipe=RECIPE, analyses=["dcr"])
    assert runs.result.str.contains(".earlier-").any()

    scan = kx.load_scan(out, "dcr", by="temperature_c")
    assert scan.n_runs.values.tolist() == [1, 0, 0, 1]
    assert scan.dcr.isnull().all(["row", "col"]).values.tolist() == [False, True, True, False]
    np.testing.assert_array_equal(scan.hits[0], stored(out, "T0C_10V").hits)
    assert kx.load_scan(runs, "dcr", by="temperature_c").n_runs.equals(scan.n_runs)
    assert "not processed" in scan.nan_reason[1].item()
    assert "failed the check" in scan.nan_reason[2].item()
    with pytest.raises(kx.KelpieError, match="has changed since"):
        opened.dcr.load()


def test_other_settings_are_refused_by_name_unless_they_are_scanned(tmp_path):
    for celsius, shutter_s in [(0, 1e-4), (10, 2e-4)]:
        take(tmp_path / "raw", celsius, 10, shutter_s=shutter_s, median_dcr=3000)
    kx.reprocess(tmp_path / "raw", out=tmp_path / "out", recipe=RECIPE, analyses=["dcr"])
    with pytest.raises(kx.KelpieError, match=r"shutter_s is 0.0001 in T0C.* and 0.0002 in T10C"):
        kx.load_scan(tmp_path / "out", "dcr", by="temperature_c")
    assert kx.load_scan(tmp_path / "out", "hitmap", by="shutter_s", ignore="temperature_c").hits.shape[0] == 2
    assert kx.load_scan(tmp_path / "out", "hitmap", by="temperature_c", ignore="shutter_s").hits.shape[0] == 2


@pytest.mark.filterwarnings("ignore::kelpiex.KelpieWarning")
def test_results_of_format_1_give_todays_values(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats" / "version-1.tar.xz") as archive:
        (tmp_path / "a.h5").write_bytes(archive.extractfile("campaign-v1/dark/a_S0T.h5").read())
    scan, whole = kx.load_scan(tmp_path, "dcr", by="shutter_s"), kx.load(tmp_path / "a.h5")["dcr"]
    assert (whole.dcr > whole.dcr_uncorrected).any()
    np.testing.assert_array_equal(scan.dcr[0], whole.dcr)


def test_a_mask_that_differs_is_refused_unless_the_result_is_a_map(tmp_path):
    for celsius in (0, 10):
        take(tmp_path / "raw", celsius, 10, median_dcr=3000)
    recipe = RECIPE | {"runs": [{"match": "T10C*", "mask": [[3, 4]]}]}
    kx.reprocess(tmp_path / "raw", out=tmp_path / "out", recipe=recipe, analyses=[brightness])
    with pytest.raises(kx.KelpieError, match=r"mask is not given in T0C.* and '3,4' in T10C"):
        kx.load_scan(tmp_path / "out", "brightness", by="temperature_c")
    scan = kx.load_scan(tmp_path / "out", "hitmap", by="temperature_c").chunk(temperature_c=1)
    assert scan.rate[:, 3, 4].isnull().values.tolist() == [False, True]
