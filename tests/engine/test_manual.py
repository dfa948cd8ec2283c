"""The manual's lines of plain xarray give the numbers of the built-in measurements."""

import matplotlib.pyplot as plt
import numpy as np

import kelpiex as kx
from tests.project.test_docs import ROOT, blocks


def test_the_blocks_of_the_page_equal_the_built_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {"nframes": 60, "tail": False}
    kx.simulate("demo/raw/dark", program="S0C", light=0.1, idle_frames=5, **small)
    for program, shutter_s in (("coincS0S1", 8e-6), ("ORS0S1", 2e-6)):
        kx.simulate(
            "demo/raw/crosstalk", program=program, shutter_s=shutter_s, light=0.02, crosstalk=0.1, **small
        )
    kx.simulate(
        "demo/raw/pairs", pairs_per_frame=1, efficiency=0.8, spot_a=[(8, 8)], spot_b=[(22, 22)], **small
    )
    page = {}
    for block in blocks(ROOT / "docs/own-measurements.md", "python"):
        exec(block, page)
    plt.close("all")

    np.testing.assert_allclose(page["dcr"], kx.dcr(page["dark"]).dcr_uncorrected, rtol=1e-12)
    assert not page["dark"].valid.all()
    crosstalk = kx.crosstalk(both=page["both"], either=page["either"]).crosstalk_uncorrected.compute()
    np.testing.assert_allclose(page["crosstalk"], crosstalk, rtol=1e-12)
    counts = kx.coincidences(page["pairs"], [(8, 8)], [(22, 22)], window_s=10e-9).counts.values[0, 0]
    np.testing.assert_array_equal(page["counts"], counts)
    assert min(counts.sum(), page["dcr"].max(), crosstalk.isnull().sum(), crosstalk.max()) > 0

    np.testing.assert_array_equal(page["frames"], kx.multiplicity(page["pairs"]).frames)
    np.testing.assert_array_equal(page["result"].frames, page["frames"])
    n = (page["pairs"].time_series > 0).sum(["row", "col"]).values.reshape(2, -1)
    assert page["product"] == (n[:, :-1] * n[:, 1:]).sum()

    np.testing.assert_array_equal(kx.hitmap(page["other"]).hits, page["recorded"].sum(-1))
    assert abs(kx.dcr(page["other"]).compute().mean_dcr - 1000) < 20
