"""What every analysis must do, from every source. A new analysis needs a case here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, permutations

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._engine import registry
from kelpiex._engine.frames import frames_of
from kelpiex._report import images
from tests import naive
from tests.report.pages import runs_of
from tests.support.archives import archived
from tests.support.marks import slow

NFRAMES, SHUTTER_S = 400, 800e-9
FRAMES = [(file, number) for file in range(2) for number in range(NFRAMES)]
A, B = (5, 5), (25, 20)
CLOCK = {"clock_period_s": 100e-9}
WINDOW_S, WINDOW_CODES = 20e-9, 267
CLOSE_S, CLOSE_CODES = 2e-9, 26
RUNS = {
    "spots": {
        "program": "ORT",
        "light": 0.02,
        "pairs_per_frame": 0.5,
        "efficiency": 0.7,
        "spot_a": [A],
        "spot_b": [B],
    },
    "dye": {"program": "ORT", "light": 0.5 * np.eye(32), "pulse_period_s": 100e-9, "decay_s": 2e-9},
    "beam": {"program": "ORT", "pair_field": "far", "pairs_per_frame": 8, "efficiency": 0.6},
    "dark": {"program": "S0C", "light": np.where(np.eye(32), 4, 0.25)},
    "flat": {"program": "S1C", "light": 0.5, "gain_spread": 0.1},
    "counts/both": {"program": "coincS0S1", "light": 0.3, "crosstalk": 0.05},
    "counts/either": {"program": "ORS0S1", "light": 0.3, "crosstalk": 0.05},
}
FOLDER = {run: run.partition("/")[0] for run in RUNS}


def hits(values):
    return (values > 0).sum(-1)


def differences(codes):
    return naive.coincidences(codes, FRAMES, [(A, B)], 2, WINDOW_CODES)


def close_pairs(codes, period=None):
    """(row, col, row, col): the frames in which two pixels fired within the window."""
    counts = np.zeros((32,) * 4, np.int64)
    for frame in np.moveaxis(codes, -1, 0):
        for one, other in permutations(map(tuple, np.argwhere(frame > 0)), 2):
            apart = abs(frame[one] - frame[other])
            counts[one + other] += min(apart, abs((period or np.inf) - apart)) <= CLOSE_S * 1e12 / 74.9
    return counts


def check_hitmap(result, codes, **_):
    equal(result, hits=hits(codes), n_frames=len(FRAMES), occupancy=hits(codes) / len(FRAMES))


def check_drift(result, codes, **_):
    equal(result, hits=[hits(file) for file in np.split(codes, 2, -1)], n_frames=NFRAMES)


def check_dcr(result, counts, **_):
    rate = counts.sum(-1) / len(FRAMES) / SHUTTER_S
    equal(result, dcr=rate, median_dcr=np.median(rate), mean_dcr=rate.mean())


def check_crosstalk(result, both, values, **_):
    either = values["counts/either"]
    ratios = {"crosstalk": both.sum(-1) / either.sum(-1), "pooled_crosstalk": both.sum() / either.sum()}
    equal(result, **{f"{name}_uncorrected": ratio for name, ratio in ratios.items()})
    assert abs(result.pooled_crosstalk - 0.05) < 1.2 * result.pooled_crosstalk_error


def check_afterpulsing(result, counts, **_):
    equal(result.isel(separation=0), own_products=(counts * (counts - 1)).sum(-1), hits=counts.sum(-1))
    assert abs(result.pooled_probability) < 3 * result.pooled_probability_error < 0.1


def check_blinking(result, counts, **_):
    equal(result, hits=counts.sum(-1), blinks=False, blinking_fraction=0)


def check_flat_field(result, counts, **_):
    equal(result, gain=counts.sum(-1) / counts.sum(-1).mean())
    assert float(result.prnu) == pytest.approx(0.1, rel=0.1)


def check_quality(result, counts, **_):
    dispersion = np.median(counts.var(-1, ddof=1) / counts.mean(-1))
    poisson = result.sel(check="poisson")
    assert poisson.verdict == "pass"
    assert float(poisson.message.item().split(" is ")[1][:4]) == pytest.approx(dispersion, abs=0.007)


def check_code_histogram(result, codes, **_):
    counts = np.zeros(result.code_counts.shape, np.int64)
    np.add.at(counts, (*np.nonzero(codes > 0)[:2], codes[codes > 0]), 1)
    equal(result, code_counts=counts, outside=0)


def check_arrivals(result, codes, **_):
    equal(result.sum("time"), counts=hits(codes))
    below = result.counts.sel(time=slice(50e3)).sum()
    assert (
        hits(codes * (codes < 667)).sum() <= below <= hits(codes * (codes < 670)).sum() + (codes > 1334).sum()
    )


def check_lifetimes(result, codes, **_):
    """Against the simulated truth, since pile-up shortens the decay of the codes themselves."""
    assert float(result.mean_lifetime) == pytest.approx(RUNS["dye"]["decay_s"] * 1e12, rel=0.04)


def check_multiplicity(result, codes, **_):
    n = (codes > 0).sum((0, 1))
    equal(result, frames=np.bincount(n, minlength=1025), mean_hits=n.mean(), fano=n.var() / n.mean())


def check_coincidences(result, codes, **_):
    equal(result, **dict(zip(("counts", "n_frames", "outside"), differences(codes), strict=True)))


def check_g2(result, codes, **_):
    period = 100e3 / 74.9 if result.get("wrap", False) else None
    counts, n_frames, _ = naive.coincidences(codes, FRAMES, [(A, B)], 2, WINDOW_CODES, period=period)
    equal(result, counts=counts[:, 0], n_frames=n_frames[:, 0])


def check_fit(result, codes, **_):
    counts = differences(codes)[0][0, 0]
    near = np.arange(-8, 9) + counts.argmax()
    delta = np.repeat(74.9 * (near - WINDOW_CODES), counts[near])
    assert float(result.n_coincidences) == pytest.approx(len(delta), rel=0.1)
    assert float(result.sigma) == pytest.approx(delta.std(), rel=0.35)


def check_explanation(result, codes, **_):
    """One pair of pixels has only its laps to widen the peak: a straight line against the code."""
    close = (codes[A] > 0) & (codes[B] > 0) & (abs(codes[A] - codes[B]) <= CLOSE_CODES)
    code, delta = codes[A][close], 74.9 * (codes[B] - codes[A])[close]
    line = np.polyval(np.polyfit(code, delta, 1), code)
    assert float(result.sigma) == pytest.approx(delta.std(), rel=0.35)
    assert float(result.widening.sel(cause="laps")) == pytest.approx(line.std(), rel=0.15)


def check_pair_statistics(result, codes, **_):
    both = ((codes[A] > 0) & (codes[B] > 0)).sum()
    equal(result, hits_a=hits(codes)[A], hits_b=hits(codes)[B], both=both, n_frames=len(FRAMES))
    assert float(result.efficiency_a_lower) == pytest.approx(0.7, abs=0.15)


def check_found_pairs(result, codes, **_):
    close = (codes[A] > 0) & (codes[B] > 0) & (abs(codes[A] - codes[B]) <= CLOSE_CODES)
    equal(result, row_a=[A[0]], col_a=[A[1]], row_b=[B[0]], col_b=[B[1]], counts=[close.sum()])


def check_joint(result, codes, **_):
    equal(result, counts=close_pairs(codes, period=100e3 / 74.9), hits=hits(codes))


def check_projection(sign):
    def check(result, codes, results):
        excess = np.nan_to_num(results["joint_distribution"].excess.values)
        row_a, col_a, row_b, col_b = np.indices(excess.shape)
        cells = row_b + sign * row_a - result.row.values[0], col_b + sign * col_a - result.col.values[0]
        expected = np.zeros(result.excess.shape)
        np.add.at(expected, cells, excess)
        np.testing.assert_allclose(result.excess.fillna(0), expected, atol=1e-6)

    return lambda result, codes, results, **_: check(result, codes, results)


def check_conditional(result, codes, results, **_):
    equal(result, excess=results["joint_distribution"].excess.values[14, 14], hits=hits(codes))


def equal(result, **expected):
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, rtol=1e-9, err_msg=name)


@dataclass(frozen=True)
class Case:
    run: str
    check: Callable  # against naive NumPy
    options: dict = field(default_factory=dict)
    # By the catalogue's column: its variable, and its heading in the report.
    headlines: dict = field(default_factory=dict)
    pools: str = "exactly"  # or "closely", where each part is fitted by itself, or "never"


GROUPS = {"a": [list(A)], "b": [list(B)], "max_lag": 2, "window_s": WINDOW_S}
CASES = {
    "hitmap": Case("spots", check_hitmap),
    "drift": Case("spots", check_drift),
    "dcr": Case(
        "dark",
        check_dcr,
        headlines={
            "median_dcr": ("median_dcr", "Median DCR [1/s]"),
            "mean_dcr": ("mean_dcr", "Mean DCR [1/s]"),
            "hot_fraction": ("hot_fraction", "Hot pixels [%]"),
        },
    ),
    "crosstalk": Case(
        "counts/both", check_crosstalk, {}, {"crosstalk": ("pooled_crosstalk", "Cross-talk [%]")}
    ),
    "afterpulsing": Case(
        "flat", check_afterpulsing, {}, {"afterpulsing": ("pooled_probability", "Afterpulsing [%]")}
    ),
    "blinking": Case(
        "flat",
        check_blinking,
        headlines={"blinking_fraction": ("blinking_fraction", "Blinking pixels [%]")},
        pools="never",
    ),
    "flat_field": Case("flat", check_flat_field, {}, {"prnu": ("prnu", "PRNU [%]")}, pools="closely"),
    "quality": Case("dark", check_quality, pools="never"),
    "code_histogram": Case("spots", check_code_histogram),
    "arrival_histogram": Case("dye", check_arrivals, {"bin_s": 1e-10}, pools="closely"),
    "fit_arrivals": Case(
        "dye",
        check_lifetimes,
        {"model": "decay"},
        {
            "mean_lifetime": ("mean_lifetime", "Mean lifetime [ps]"),
            "response_fwhm": ("mean_fwhm", "Response FWHM [ps]"),
            "delay_spread": ("delay_spread", "Delay spread [ps]"),
        },
        pools="never",
    ),
    "multiplicity": Case("spots", check_multiplicity, {}, {"fano": ("fano", "Fano factor")}),
    "coincidences": Case("spots", check_coincidences, GROUPS),
    "g2": Case("spots", check_g2, GROUPS, {"g2_zero": ("g2_zero", "g2(0)")}),
    "fit_peak": Case(
        "spots",
        check_fit,
        headlines={
            "n_coincidences": ("n_coincidences", "Coincidences"),
            "peak_sigma": ("sigma", "Peak sigma [ps]"),
            "peak_fwhm": ("fwhm", "Peak FWHM [ps]"),
            "car": ("car", "CAR"),
            "shutter_periods": ("shutter_periods", "M"),
        },
        pools="never",
    ),
    "explain_peak": Case(
        "spots",
        check_explanation,
        {"a": GROUPS["a"], "b": GROUPS["b"]},
        {"main_cause": ("main_cause", "Main cause"), "peak_floor": ("floor", "Peak floor [ps]")},
        pools="never",
    ),
    "pair_statistics": Case(
        "spots",
        check_pair_statistics,
        headlines={
            "pair_rate": ("pair_rate", "Pair rate [1/s]"),
            "efficiency_a": ("efficiency_a", "Efficiency A [%]"),
            "efficiency_b": ("efficiency_b", "Efficiency B [%]"),
        },
        pools="closely",
    ),
    "find_pairs": Case("spots", check_found_pairs, {"window_s": CLOSE_S}),
    "joint_distribution": Case("beam", check_joint, {"window_s": CLOSE_S}),
    "sum_projection": Case(
        "beam",
        check_projection(1),
        headlines={
            "sum_pairs": ("n_pairs", "Pairs in the sum peak"),
            "sum_width_row": ("width_row", "Sum width in rows [pixel]"),
            "sum_width_col": ("width_col", "Sum width in columns [pixel]"),
        },
        pools="never",
    ),
    "minus_projection": Case(
        "beam",
        check_projection(-1),
        headlines={
            "minus_pairs": ("n_pairs", "Pairs in the minus peak"),
            "minus_width_row": ("width_row", "Minus width in rows [pixel]"),
            "minus_width_col": ("width_col", "Minus width in columns [pixel]"),
        },
        pools="never",
    ),
    "conditional_image": Case("beam", check_conditional, {"pixels": [[14, 14]]}, pools="never"),
}


def files_of(folder, program):
    return sorted(folder.glob(f"*_{program}?.bin"))


def sliced_and_joined(run):
    return xr.concat([run.isel(frame=part) for part in np.s_[:123, 123:555, 555:]], "frame")


def through_xarray(folder, program, **options):
    return xr.open_dataset(folder, engine="kelpie", program=program, **CLOCK, **options)


def opened(folder, program):
    return kx.open_run(folder, program=program, **CLOCK)


# A tenth of the sensor each, and a few pixels in common. Both leave A and B.
MASKS = [np.isin(np.arange(32), [13, 16, 29]) & np.ones((32, 1), bool), np.zeros((32, 32), bool)]
MASKS[1][[9, 17, 18]] = True
SOURCES = {
    "open_run": opened,
    "open_dataset": through_xarray,
    "chunks": lambda *run: through_xarray(*run, chunks={"frame": 150}),
    "open_mfdataset": lambda *run: xr.open_mfdataset(
        files_of(*run), engine="kelpie", combine="nested", concat_dim="frame", **CLOCK
    ),
    "concat": lambda *run: sliced_and_joined(opened(*run)),
    "loaded": lambda *run: opened(*run).compute(),
    "archive": lambda folder, program: opened(folder.parents[1] / "archive" / folder.name, program),
    "file 1": lambda *run: kx.open_run(files_of(*run)[0], **CLOCK),
    "file 2": lambda *run: kx.open_run(files_of(*run)[1], **CLOCK),
    "file 1, masked": lambda *run: kx.mask_pixels(SOURCES["file 1"](*run), MASKS[0]),
    "file 2, masked": lambda *run: kx.mask_pixels(SOURCES["file 2"](*run), MASKS[1]),
}
WHOLE = [name for name in SOURCES if not name.startswith("file")]


class Bench:
    def __init__(self, root):
        self.raw, self.values = root / "raw", {}
        small = {"n_files": 2, "nframes": NFRAMES, "tail": False, "shutter_s": SHUTTER_S, "hot_fraction": 0}
        for seed, (run, scene) in enumerate(RUNS.items()):
            kx.simulate(self.raw / FOLDER[run], seed=seed, **small, **scene)
            data = b"".join(path.read_bytes() for path in files_of(self.raw / FOLDER[run], scene["program"]))
            self.values[run] = (naive.codes_of if scene["program"] == "ORT" else naive.counts_of)(data)
        archived(self.raw, root / "archive")
        self.results = cache(self._results)

    def _results(self, source, run):
        """All the analyses of one run, from one read."""
        ds, either = (
            SOURCES[source](self.raw / FOLDER[r], RUNS[r]["program"]) for r in (run, "counts/either")
        )
        assert frames_of(ds).is_compiled == (source != "loaded")
        options = {name: case.options for name, case in CASES.items() if case.run == run}
        options |= {"crosstalk": {"either": either}} if "crosstalk" in options else {}
        tree = kx.analyse(ds, list(options), options=options).compute()
        return {name: node.to_dataset() for name, node in tree.children.items()}

    def result(self, name, source="open_run"):
        return self.results(source, CASES[name].run)[name]

    def check(self, name, result):
        run = CASES[name].run
        CASES[name].check(result, self.values[run], values=self.values, results=self.results("open_run", run))


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("contract"))


def assert_same_numbers(one, other):
    xr.testing.assert_allclose(*(each.drop_vars(["file_path", "start_time"]) for each in (one, other)))


def test_every_analysis_and_headline_has_a_case():
    kinds = registry.analyses()
    assert set(CASES) == set(kinds)
    stated = {column for case in CASES.values() for column in case.headlines}
    assert stated == {column for kind in kinds.values() for column in kind.display.headlines}
    assert [
        name for name in CASES if bool(kinds[name].computation.derive) == (CASES[name].pools == "never")
    ] == []


@pytest.mark.parametrize("name", CASES)
def test_it_equals_naive_numpy(bench, name):
    bench.check(name, bench.result(name))


@pytest.mark.parametrize("source", slow(*WHOLE[1:]))
def test_every_source_gives_the_same(bench, source):
    for name in CASES:
        result = bench.result(name, source)
        assert_same_numbers(result, bench.result(name))
        assert ("derived" in result.notes) == (source == "loaded")
        assert all(result.file_path.values)


@pytest.mark.parametrize("name", CASES)
def test_no_two_variables_share_memory(bench, name):
    arrays = {key: each.values for key, each in bench.result(name).variables.items()}
    assert not [(a, b) for a, b in combinations(arrays, 2) if np.shares_memory(arrays[a], arrays[b])]
    assert all(arrays[key].flags.writeable for key in bench.result(name).data_vars)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_is_saved_loaded_and_plotted(bench, tmp_path, name):
    kx.save(tmp_path / "result.h5", {name: bench.result(name)})
    loaded = kx.load(tmp_path / "result.h5")[name]
    xr.testing.assert_identical(loaded.to_dataset(), bench.result(name))
    figure = kx.plot(loaded)
    assert any(ax.has_data() or ax.texts or ax.tables for ax in figure.axes)
    plt.close(figure)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_pooled_files_equal_the_whole(bench, name):
    parts = [bench.result(name, source) for source in ("file 1", "file 2")]
    if CASES[name].pools == "never":
        with pytest.raises(kx.KelpieError, match="Expected a result of"):
            kx.pool(parts)
        return
    pooled = kx.pool(parts)
    bench.check(name, pooled)
    if CASES[name].pools == "exactly":
        assert_same_numbers(pooled, bench.result(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.pools != "never"])
def test_files_with_different_masks_pool(bench, name):
    parts = [bench.result(name, f"file {number}, masked") for number in (1, 2)]
    pooled, whole = kx.pool(parts), bench.result(name)
    if "masked" in pooled.coords:
        np.testing.assert_array_equal(pooled.masked, MASKS[0] & MASKS[1])
    # What a pixel has in one part only must not be spread over the frames of both.
    values = [key for key, each in pooled.data_vars.items() if f"{key}_error" in pooled]
    for key in set(values) - {"mean_hits"}:  # that of the pixels which each frame had
        found, expected, error = xr.align(pooled[key], whole[key], pooled[f"{key}_error"])
        if not found.ndim:
            assert np.isnan(expected) or abs(found - expected) <= 3 * error, key
        elif (pulls := ((found - expected) / error.where(error > 0)).values)[np.isfinite(pulls)].size:
            assert abs(np.nanmean(pulls)) < 0.25, key
            assert np.nanmean(abs(pulls) > 4) < 0.01, key


def recipe():
    lines = ["[defaults]", 'clock = "10MHz"']
    for run, scene in RUNS.items():
        cases = {name: case for name, case in CASES.items() if case.run == run}
        lines += [
            "[[runs]]",
            f'match = "{FOLDER[run]}/*_{scene["program"]}"',
            f"analyses = {list(cases) or ['hitmap']}",
        ]
        lines += [
            f"options.{name}.{key} = {value!r}"
            for name in cases
            for key, value in cases[name].options.items()
        ]
    return "\n".join(lines)


def shown(text):
    """The number that a cell of the report starts with, and half the step of its last digit."""
    number = text.split()[0].replace(",", "")
    digits, _, exponent = number.partition("e")
    step = (
        10.0 ** -len(digits.partition(".")[2])
        if "." in digits
        else 10 ** (len(digits) - len(digits.rstrip("0")))
    )
    return float(number), 0.51 * (step if float(number) else 0) * 10.0 ** int(exponent or 0)


@pytest.mark.slow
def test_reprocess_stores_it_and_catalogue_and_report_quote_it(bench, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "drawn", lambda caption, draw, **size: images.Picture(caption, "data:,"))
    (tmp_path / "recipe.toml").write_text(recipe(), encoding="utf-8")
    out = tmp_path / "out"
    done = cli("reprocess", bench.raw, "--out", out, "--recipe", tmp_path / "recipe.toml")
    assert done.exit_code == 0, done.output
    catalogue, report = kx.load_catalog(out).set_index("result"), runs_of(kx.report(out))
    load = cache(kx.load)
    for name, case in CASES.items():
        run = f"{FOLDER[case.run]}/SIM_{RUNS[case.run]['program']}"
        result = bench.result(name)
        assert_same_numbers(load(out / f"{run}.h5")[name].to_dataset(), result)
        row = catalogue.loc[f"{run}.h5"]
        for column, (variable, heading) in case.headlines.items():
            if not result.get("peak_found", True):
                assert name == "minus_projection"  # of a far field
                assert np.isnan(row.get(column, np.nan))
                continue
            if f"{variable}_lower" in result and result[variable].isnull():  # without a dark run
                assert row[f"{column}_lower"] == pytest.approx(float(result[f"{variable}_lower"]), rel=1e-6)
                continue
            if result[variable].dtype == object:
                assert row[column] == result[variable].item() == report[run][heading].split()[0]
                continue
            assert row[column] == pytest.approx(float(result[variable]), rel=1e-6), column
            if f"{variable}_error" in result:
                assert row[f"{column}_error"] == pytest.approx(float(result[f"{variable}_error"]), rel=1e-6)
            number, rounding = shown(report[run][heading])
            expected = float(result[variable]) * (100 if "%" in heading else 1)
            assert number == pytest.approx(expected, abs=rounding), heading
