"""A group that plain xarray opened is a result like any other."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._schema.labelled import as_result, labelled
from kelpiex._schema.spec import Field, Layout
from tests.support.marks import slow

RELEASED = Path(__file__).parents[1] / "formats" / "results-v1.h5"


@pytest.fixture(scope="module")
def loaded():
    return kx.load(RELEASED)


@pytest.fixture(scope="module", params=["new file", *slow("released file", "new file, to_dataset")])
def opened(request, loaded, tmp_path_factory):
    path = RELEASED
    if request.param != "released file":
        kx.save(path := tmp_path_factory.mktemp("opened") / "new.h5", loaded)
    with xr.open_datatree(
        path, engine="h5netcdf", chunks={} if request.param == "new file" else None
    ) as tree:
        as_given = xr.DataTree.to_dataset if "to_dataset" in request.param else lambda node: node
        yield {name: as_given(node) for name, node in tree.children.items()}


def test_every_kind_is_what_load_gives(loaded, opened, tmp_path):
    kx.save(tmp_path / "again.h5", opened)
    again = kx.load(tmp_path / "again.h5")
    for name, group in opened.items():
        xr.testing.assert_equal(as_result(group), loaded[name].to_dataset())
        xr.testing.assert_identical(again[name].to_dataset(), loaded[name].to_dataset())


def test_the_functions_that_take_a_result_agree(loaded, opened, tmp_path):
    kx.simulate(tmp_path, program="ORT", nframes=50, light=0.5, tail=False)
    run, calibration = kx.open_run(tmp_path), loaded["calibrate_tdc"]
    a, b = ((int(calibration.row[n]), int(calibration.col[n])) for n in (0, -1))
    for call in (
        lambda tree: kx.coincidences(run, [a], [b], calibration=tree["calibrate_tdc"]).compute(),
        lambda tree: kx.rebin(tree["coincidences"], bin_s=3 * float(loaded["coincidences"].bin_s)),
        lambda tree: kx.fit_peak(tree["coincidences"]),
        lambda tree: kx.pool([tree["dcr"]]),
    ):
        xr.testing.assert_identical(call(opened), call(loaded))
    assert kx.plot(opened["quality"], ax=Figure().add_subplot()).axes[0].texts


def test_lost_parameters_are_named(loaded):
    with xr.open_datatree(RELEASED, engine="h5netcdf") as tree:
        for name, node in tree.children.items():
            for function in (kx.fit_peak, kx.plot):
                with pytest.raises(kx.KelpieError, match=r"lost its settings.*kx\.load"):
                    function(node.to_dataset())
            joined = node.to_dataset().merge(node["parameters"].to_dataset(inherit=False))
            xr.testing.assert_equal(
                as_result(joined).reset_coords(), loaded[name].to_dataset().reset_coords()
            )


def test_variables_made_from_one_array_do_not_share_it():
    ones = np.ones(3)
    result = labelled(
        Layout("two", dict.fromkeys("ab", Field("float64", ("x",), ""))), {"a": ones, "b": ones}, {}
    )
    result["a"] *= 2
    assert result.b.values.tolist() == [1, 1, 1]
