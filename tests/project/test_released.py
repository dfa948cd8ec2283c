"""Programs written against a release keep working, and get the same numbers."""

import json

import numpy as np
import pytest

import kelpiex as kx
from tests import released

SURFACE = json.loads((released.FROZEN / "surface-0d69530.json").read_text("utf-8"))
# Estimates whose formula has been corrected since. The counts behind them are compared.
CORRECTED = {
    "find_pairs": {"accidentals", "excess", "excess_error", "significance", "crosstalk", "crosstalk_error"}
}


def test_every_name_is_still_there():
    assert set(SURFACE["names"]) <= set(kx.__all__)


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_a_function_takes_what_it_took(name):
    then, now = SURFACE["functions"][name], released.surface()["functions"][name]
    positional = [each for each in then if each["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    for each in then:
        assert each in now or each["kind"] == now[-1]["kind"] == "VAR_KEYWORD"
    assert all("_empty" not in each["default"] or each in then or "VAR" in each["kind"] for each in now)


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_a_command_takes_what_it_took(name):
    then, now = SURFACE["commands"][name], released.surface()["commands"][name]
    assert {flag: now.get(flag) for flag in then} == then
    assert not [flag for flag in now.keys() - then.keys() if now[flag]["required"]]


def test_the_numbers_are_those_of_the_release(tmp_path):
    frozen = kx.load(released.FROZEN / "numbers-0d69530.h5")
    for name, lazy in released.results(tmp_path).items():
        now = lazy.compute()
        for key, then in frozen[name].variables.items():
            assert (now[key].dims, now[key].dtype) == (then.dims, then.dtype), (name, key)
            assert now[key].attrs.get("units") == then.attrs.get("units")
            if then.dtype.kind == "f" and key not in CORRECTED.get(name, ()):
                np.testing.assert_allclose(now[key], then, rtol=1e-9, atol=1e-12, err_msg=f"{name}/{key}")
            elif then.dtype.kind != "f" and key != "file_path":
                np.testing.assert_array_equal(now[key], then, err_msg=f"{name}/{key}")
