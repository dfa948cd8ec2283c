"""A user's module and recipe, for campaigns on every kind of worker."""

import numpy as np

import kelpiex as kx
from tests import naive
from tests.support.campaigns import add_run

MODULE = """
import numpy as np
import xarray as xr

import kelpiex as kx
from labtools import doubled


def per_frame(tile):
    return np.bincount(np.diff(tile.starts[: tile.n_own + 1]), minlength=1025)


@kx.measurement(version=1)
def brightness(ds, *, above: int = 30):
    frames = kx.sum_tiles(ds, per_frame, coords={"n": range(1025)})
    return xr.Dataset({"frames": frames, "bright": frames.sel(n=slice(above, None)).sum()})


@kx.measurement(version=1)
def signal(ds, *, dark: xr.Dataset | None = None, gate_s: float = 0.0):
    counts = xr.apply_ufunc(doubled, ds.photon_counts.astype("int64"), dask="parallelized").sum()
    return xr.Dataset({"net": counts - (0 if dark is None else kx.hitmap(dark).hits.sum()), "gate": gate_s})


@kx.measurement(version=1)
def impatient(ds):
    frames = kx.sum_tiles(ds, per_frame, coords={"n": range(1025)}).values
    first = kx.hitmap(ds.isel(frame=slice(10))).hits.sum().compute()
    return xr.Dataset({"frames": frames.sum(), "first": first.variable})


@kx.measurement(version=1)
def raises(ds):
    return 1 / 0


@kx.measurement(version=1)
def raises_in_a_tile(ds):
    return xr.Dataset({"x": kx.sum_tiles(ds, lambda tile: tile.nothing, coords={"n": range(2)})})


@kx.measurement(version=1)
def cannot_be_saved(ds):
    return xr.Dataset({"x": ("n", np.array([{}, []], object))})
"""
SIGNAL = """
[defaults]
analyses = ["mylab:signal", "mylab:brightness"]
[defaults.options.signal]
dark = "dark/DCR_*"
gate_s = "20ns"
"""


def write_module(folder, *, compiled=False):
    """It imports a second one that lies beside it."""
    folder.mkdir(exist_ok=True)
    start = "import numba\n\n@numba.njit\n" if compiled else ""
    (folder / "labtools.py").write_text(f"{start}def doubled(values):\n    return 2 * values\n")
    (folder / "mylab.py").write_text(MODULE)
    return folder / "mylab.py"


def n_lit(data):
    return (naive.counts_of(data) > 0).sum(axis=(0, 1))


def assert_workers_run_the_module(cli, folder, *flags, cluster=""):
    data = add_run(folder / "raw", "LED_S0C")
    dark = naive.counts_of(add_run(folder / "raw" / "dark", "DCR_S0C", seed=1)).sum()
    recipe = write_module(folder / "recipes", compiled=True).with_name("recipe.toml")
    recipe.write_text(SIGNAL + cluster)
    done = cli("reprocess", folder / "raw", "--out", folder / "out", "--recipe", recipe, *flags)
    assert done.exit_code == 0, done.stderr
    tree = kx.load(folder / "out" / "LED_S0C.h5")
    assert tree["signal"].net == 2 * naive.counts_of(data).sum() - dark
    assert np.array_equal(tree["brightness"].frames, np.bincount(n_lit(data), minlength=1025))
