"""Only a pure selection takes the compiled path, and no chain of operations gives a wrong number."""

import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._engine import registry
from kelpiex._engine.frames import DERIVED, frames_of
from tests import naive
from tests.engine.operations import (
    CHANGES,
    DIMS,
    LAZY_SELECTIONS,
    NFRAMES,
    NO_EXPOSURES,
    OPERATIONS,
    SELECTIONS,
    SETTINGS,
    WAYS_IN,
    observed,
    write_twin,
)
from tests.support.marks import slow


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chains")
    twin = write_twin(folder)
    return lambda way: (WAYS_IN[way](folder), twin.copy(deep=True))


def applied(names, ds, twin):
    """Passes over what xarray itself cannot do, such as selecting along a dimension that is gone."""
    for name in names:
        try:
            with warnings.catch_warnings(action="ignore"):
                changed = OPERATIONS[name](twin).compute()
                ds, twin = OPERATIONS[name](ds), changed
        except Exception:
            if len(names) == 1:
                raise
    return ds, twin


def check_hitmap(ds, twin):
    values, rows, cols, _ = observed(twin)
    result = kx.hitmap(ds).compute()
    assert (result.row.values.tolist(), result.col.values.tolist()) == (rows, cols)
    np.testing.assert_array_equal(result.hits, (values > 0).sum(-1))
    np.testing.assert_array_equal(result.n_frames, (~np.isnan(values)).sum(-1))
    return result


def check(name, ds, twin):
    """An analysis that has no naive form here must give the same integers on both paths."""
    is_compiled = frames_of(ds).is_compiled
    values, rows, cols, named = observed(twin)
    a, b = (rows[0], cols[0]), (rows[-1], cols[-1])
    options = {"a": [a], "b": [b], "max_lag": 2, "window_s": 50e-9}
    options = {"coincidences": options, "g2": options, "conditional_image": {"pixels": [a]}}
    result = kx.analyse(ds, [name], options=options).compute()[name]
    assert (DERIVED in result.notes) != is_compiled
    fired = values > 0
    if name == "dcr":
        with np.errstate(invalid="ignore", divide="ignore"):
            occupancy = fired.sum(-1) / (~np.isnan(values)).sum(-1)
            photons = np.where(occupancy < 1, -np.log(1 - occupancy), np.nan)  # only the first is seen
        np.testing.assert_allclose(result.dcr_uncorrected, occupancy / 1e-6)
        np.testing.assert_allclose(result.dcr, photons / 1e-6)
    elif name == "drift":
        files = np.array([file for file, _ in named])
        by_file = [fired[..., files == file].sum(-1) for file in dict.fromkeys(files)]
        np.testing.assert_array_equal(result.hits, by_file)
    elif name == "code_histogram" and not result.outside.any():
        summed = (result.code_counts * result.code).sum("code")
        np.testing.assert_array_equal(summed, np.where(fired, values, 0).sum(-1))
    elif name == "coincidences":
        pair = ((0, 0), (-1, -1))
        counts, n_frames, _ = naive.coincidences(values, named, [pair], 2, result.sizes["delta"] // 2)
        np.testing.assert_array_equal(result.counts, counts)
        np.testing.assert_array_equal(result.n_frames, n_frames)
    elif is_compiled:
        loaded = kx.analyse(ds.compute(), [name], options=options).compute()[name]
        for key, variable in result.data_vars.items():
            if variable.dtype.kind == "i":
                np.testing.assert_array_equal(variable, loaded[key], err_msg=key)


@pytest.mark.parametrize("name", SELECTIONS | LAZY_SELECTIONS)
@pytest.mark.parametrize("way", ["open_run", "open_dataset", *slow("open_mfdataset")])
def test_a_selection_takes_the_compiled_path(start, way, name):
    ds, twin = applied([name], *start(way))
    assert frames_of(ds).is_compiled or (way == "open_dataset" and name in LAZY_SELECTIONS)
    check_hitmap(ds, twin)


@settings(max_examples=40)
@given(way=st.sampled_from(list(WAYS_IN)), data=st.data())
def test_a_chain_of_selections_takes_the_compiled_path(start, way, data):
    allowed = SELECTIONS if way == "open_dataset" else SELECTIONS | LAZY_SELECTIONS
    names = data.draw(st.lists(st.sampled_from(list(allowed)), min_size=2, max_size=4, unique=True))
    ds, twin = applied(names, *start(way))
    if twin.time_series.size:
        assert frames_of(ds).is_compiled
        assert DERIVED not in check_hitmap(ds, twin).notes


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("way", ["open_run", *slow("open_dataset")])
def test_a_change_takes_the_general_path_and_is_noted(start, way, name):
    ds, twin = applied([name], *start(way))
    assert not frames_of(ds).is_compiled
    assert DERIVED in check_hitmap(ds, twin).notes


@pytest.mark.parametrize("name", NO_EXPOSURES)
def test_what_cannot_be_single_exposures_is_refused(start, name):
    ds, _ = applied([name], *start("open_run"))
    with pytest.raises(kx.KelpieError):
        kx.dcr(ds).compute()


N_CHAINS = 8
CHAINS = st.lists(
    st.sampled_from([*SELECTIONS, *LAZY_SELECTIONS, *CHANGES] * 3 + [*NO_EXPOSURES]), min_size=1, max_size=4
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kelpiex.KelpieWarning")
@pytest.mark.parametrize(
    "name", [name for name, kind in registry.analyses().items() if not kind.choice.partner]
)
def test_any_chain_into_any_analysis_is_right_or_refused(start, name):
    answered = []

    @seed(name)
    @settings(max_examples=N_CHAINS)
    @given(way=st.sampled_from(list(WAYS_IN)), names=CHAINS)
    def run(way, names):
        ds, twin = applied(["region", *names], *start(way))
        with suppress(kx.KelpieError):
            frames_of(ds)  # the twin of what this refuses has no naive answer
            check_hitmap(ds, twin)
            check(name, ds, twin)
            answered.append(names)

    run()
    assert answered


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kelpiex.KelpieWarning")
def test_any_chain_into_crosstalk_is_right_or_refused(tmp_path):
    """It takes two runs of counts, so the operations on `time_series` are passed over."""
    twins, answered = {}, []
    for number, (role, program) in enumerate({"both": "coincS0S1", "either": "ORS0S1"}.items()):
        data = naive.write_run(tmp_path / role, f"x_{program}", (1, 2, 3), NFRAMES, seed=number)
        labels = kx.open_run(tmp_path / role, **SETTINGS).compute()
        twins[role] = labels.assign(photon_counts=(DIMS, naive.counts_of(data).astype(np.int16)))

    @settings(max_examples=2 * N_CHAINS)
    @given(way=st.sampled_from(list(WAYS_IN)), names=CHAINS)
    def run(way, names):
        runs = {
            role: applied(["region", *names], WAYS_IN[way](tmp_path / role), twin.copy(deep=True))
            for role, twin in twins.items()
        }
        with suppress(kx.KelpieError):
            result = kx.crosstalk(**{role: ds for role, (ds, _) in runs.items()}).compute()
            for role, (_, twin) in runs.items():
                values = observed(twin.rename(photon_counts="time_series"))[0]
                np.testing.assert_array_equal(result[f"{role}_hits"], np.nansum(values, axis=-1))
                np.testing.assert_array_equal(result[f"{role}_frames"], (~np.isnan(values)).sum(-1))
            answered.append(names)

    run()
    assert len(answered) >= N_CHAINS
