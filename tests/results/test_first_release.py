"""The results of every measurement of the first release still open."""

from pathlib import Path

import h5py
import numpy as np

import kelpiex as kx

STORED = Path(__file__).parents[1] / "formats" / "numbers-0d69530.h5"


def test_each_group_has_its_stored_counts():
    tree = kx.load(STORED)
    with h5py.File(STORED) as file:
        assert set(tree.children) == set(file)
        for name in ("hitmap/hits", "dcr/hits", "crosstalk/both_hits", "coincidences/counts"):
            np.testing.assert_array_equal(tree[name], file[name])
