"""Every public function takes times and pixels as people type them."""

import inspect
from datetime import timedelta

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._util.units import format_pixels, parse_pixels
from tests.support.campaigns import add_run, identities

A, B = [(8, 8), (8, 9)], [(20, 21), (21, 21)]
GROUPS = {"a": A, "spot_a": A, "pixels": A, "bad": A, "b": B, "spot_b": B}
TEXTS = {tuple(A): "8, 8-9", tuple(B): "20,21; 21,21"}
TIMES = {
    "clock_period_s": ("50MHz", 20e-9),
    "frame_period_s": ("100 kHz", 1e-5),
    "period_s": ("100MHz", 10e-9),
    "pulse_period_s": ("50 mhz", 20e-9),
    "shutter_s": ("0.2 µs", 200e-9),
    "window_s": ("3NS", 3e-9),
    "start_s": ("-2ns", -2e-9),
    "stop_s": (" 5 ns ", 5e-9),
    "centre_s": ("\N{MINUS SIGN}100ps", -100e-12),
}
OTHER_TIME = ("250ps", 250e-12)


def typed_parameters(name):
    function = getattr(kx, name)
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return [each for each in parameters if each.endswith("_s") or each in GROUPS]


def as_map(pixels):
    flags = np.zeros((32, 32), bool)
    flags[tuple(np.transpose(pixels))] = True
    return flags


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    pairs = {"spot_a": A, "spot_b": B, "pairs_per_frame": 0.5, "efficiency": 0.8, "light": 0.08}
    kx.simulate(folder, n_files=1, nframes=1500, tail=False, clock_period_s=20e-9, shutter_s=2e-7, **pairs)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return kx.open_run(folder, clock_period_s=20e-9)


def outcome(name, arguments, run, folder, scratch):
    """What the function gives, in a form that can be compared. Its other arguments are found by name."""
    function = getattr(kx, name)
    others = {
        "ds": lambda: run,
        "data": lambda: run,
        "run": lambda: run,
        "source": lambda: folder,
        "folder": lambda: scratch,
        "path": lambda: scratch,
        "coincidences": lambda: kx.coincidences(run, A, B),
        "result": lambda: kx.coincidences(run, A, B),
        "joint": lambda: kx.joint_distribution(run),
    }
    parameters = inspect.signature(function).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and each.name not in arguments]
    arguments = arguments | {key: others[key]() for key in required}
    if name == "simulate":
        arguments |= {"n_files": 1, "nframes": 20, "tail": False, "light": 0.1}
        del arguments["coherence_s"], arguments["dead_time_s"]  # these do not go with a laser
    if name == "load_calibration":
        arguments["path"] = scratch.with_suffix(".npy")
        np.save(arguments["path"], np.broadcast_to(np.arange(268) * 20_000 / 267, (32, 32, 268)))
    if name == "plot":
        return function(**arguments, ax=Figure().add_subplot()).axes[0].lines[0].get_xydata().tolist()
    result = function(**arguments)
    if name == "explore":
        result.close()
        return result.code
    return scratch.read_text("utf-8") if result is None else result.compute()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kelpiex.KelpieWarning")
@pytest.mark.parametrize("name", [name for name in kx.__all__ if typed_parameters(name)])
def test_text_gives_what_numbers_and_lists_give(name, run, folder, tmp_path):
    keys = typed_parameters(name)
    plain = {key: GROUPS.get(key) or TIMES.get(key, OTHER_TIME)[1] for key in keys}
    text = {
        key: TEXTS[tuple(GROUPS[key])] if key in GROUPS else TIMES.get(key, OTHER_TIME)[0] for key in keys
    }
    maps = plain | {key: as_map(GROUPS[key]) for key in keys if key in GROUPS}
    forms = [plain, text, *[maps] * any(key in GROUPS for key in keys)]
    expected, *found = (
        outcome(name, each, run, folder, tmp_path / f"form{n}") for n, each in enumerate(forms)
    )
    for each in found:
        if not isinstance(expected, xr.Dataset):
            assert each == expected
        elif name in ("simulate", "load_calibration"):  # they record where their files are
            xr.testing.assert_equal(*(ds.drop_dims("file", errors="ignore") for ds in (each, expected)))
        else:
            xr.testing.assert_identical(each, expected)


def test_a_labelled_map_may_be_transposed_or_a_part(run):
    flags = xr.DataArray(as_map(B), {"row": range(32), "col": range(32)}).T.sel(row=[21, 20, 3])
    result = kx.coincidences(run, "8,8", flags)
    assert list(zip(result.row_b.values, result.col_b.values, strict=True)) == B


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": "8-9"}, "a: '8-9' is no pixel"),
        ({"a": "9-8,3"}, "a: '9-8,3' is no pixel"),
        ({"a": "(8, 8)"}, "Write ROW,COL as 8,9"),
        ({"b": "31-32,0"}, r"b holds \(32, 0\), which is no pixel"),
        ({"a": np.ones((8, 8), bool)}, r"a has the shape \(8, 8\)"),
        ({"a": np.zeros((32, 32), bool)}, "at least one pixel"),
        ({"window_s": "5"}, "window_s: '5' is not a time"),
        ({"window_s": "10MHz"}, "window_s: '10MHz' is not a time"),
        ({"bin_s": "-5ns"}, "bin_s is .*Give a time in seconds from"),
    ],
)
def test_what_is_mistyped_is_refused_by_name(run, arguments, message):
    with pytest.raises(kx.KelpieError, match=message):
        kx.coincidences(run, **{"a": A, "b": B} | arguments)


def test_a_function_of_ones_own_gets_seconds(run):
    @kx.measurement
    def late(ds, after_s, a="8,8"):
        return xr.Dataset({"after": after_s, "a": a})

    for time in ("2us", timedelta(microseconds=2), 2e-6):
        result = late(run, time)
        assert (float(result.after), result.a.item()) == (2e-6, "8,8")
        assert result.attrs["options"] == "after_s=2e-06, a='8,8'"


@given(st.sets(st.tuples(st.integers(28, 31), st.integers(0, 3))))
def test_pixels_are_written_as_they_are_read(pixels):
    assert parse_pixels(format_pixels(list(pixels))) == sorted(pixels)


@pytest.mark.slow
def test_a_recipe_typed_another_way_redoes_nothing(cli, tmp_path):
    raw, out, recipe = (tmp_path / name for name in ("raw", "out", "recipe.toml"))
    add_run(raw, "X_ORT")
    forms = [
        ("[[3, 4]]", "[[20, 20], [21, 20]]", "[[0, 0], [0, 1]]", "2e-8"),
        ('"3,4"', '"20-21, 20"', '"0,0-1"', '"20 ns"'),
    ]
    seen = []
    for a, b, mask, window in forms:
        recipe.write_text(
            f'[defaults]\nanalyses = ["coincidences"]\na = {a}\nb = "0,5"\nmask = {mask}\n'
            f"[defaults.options.coincidences]\nb = {b}\nwindow_s = {window}\n",
            encoding="utf-8",
        )
        cli("reprocess", raw, "--out", out, "--recipe", recipe)
        seen.append(identities(out))
    assert seen[0] == seen[1]
    stored = kx.load(out / "X_ORT.h5")
    assert stored["coincidences"].row_b.values.tolist() == [20, 21]
    assert int(stored["hitmap"].masked.sum()) == 2
