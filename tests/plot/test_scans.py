from itertools import product

import numpy as np
import pandas as pd
import pytest

import kelpiex as kx
from tests.plot.axes import drawn, line

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def curves(ax):
    return {each.get_label(): each.lines[0].get_xydata().tolist() for each in ax.containers}


def test_a_scan_keeps_programs_apart_and_counts_the_runs_it_leaves_out():
    runs = pd.DataFrame(
        {
            "program": ["S0C", "S0C", "ORC", "S0C"],
            "bias_voltage_v": [21.0, 19.0, 20.0, 20.0],
            "median_dcr": [80.0, 40.0, 220.0, np.nan],
            "board": ["$D_0^$", 7.0, "D1", "D1"],
            "files": [["a"], ["b"], ["c"], ["d"]],
        }
    )
    ax = drawn(runs, x="bias_voltage_v")
    assert curves(ax) == {"ORC": [[20, 220]], "S0C": [[19, 40], [21, 80]]}
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("bias voltage [V]", "median dark count rate [1/s]")
    assert ax.texts[-1].get_text() == "3 runs; 1 more lack a value"
    assert drawn(runs).get_xlabel() == "board"
    assert len(drawn(runs, x="bias_voltage_v", by="board").containers) == 3
    assert drawn(runs[:0]).texts[0].get_text() == "no data"
    with pytest.raises(kx.KelpieError, match="Choose from program, bias_voltage_v, median_dcr, board"):
        kx.plot(runs, x="files")


def test_each_combination_of_the_other_variables_has_a_labelled_curve():
    settings = product(["D0", "D1"], [-10.0, 0.0, 10.0, 20.0, 30.0], [19.0, 20.0, 21.0, 22.0, 23.0])
    runs = pd.DataFrame(settings, columns=["board", "celsius", "bias_v"]).sample(frac=1, random_state=0)
    runs = runs.assign(program="S0C", bias_voltage_v=runs.bias_v, shift=range(50))
    runs["median_dcr"] = runs.bias_v + runs.celsius + 100 * (runs.board == "D1")
    ax = drawn(runs, x="bias_voltage_v")
    assert len(curves(ax)) == 10
    assert curves(ax)["board D1, celsius -10"] == [[volts, volts + 90] for volts in range(19, 24)]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(curves(ax))
    assert len({(each.lines[0].get_color(), each.lines[0].get_marker()) for each in ax.containers}) == 10
    assert list(curves(drawn(runs, x="celsius")))[:2] == ["board D0, bias_v 19", "board D0, bias_v 20"]


def test_a_run_without_one_of_the_variables_has_its_own_curve():
    runs = pd.DataFrame({"bias_voltage_v": [19, 20, 21], "celsius": [5, 5, np.nan], "median_dcr": [1, 2, 3]})
    assert curves(drawn(runs)) == {"celsius 5": [[19, 1], [20, 2]], "no celsius given": [[21, 3]]}


@pytest.mark.parametrize("log", [None, True])
def test_doubtful_points_are_marked_and_stay_off_the_line_and_the_scale(log):
    runs = pd.DataFrame(
        {
            "bias_voltage_v": [19, 20, 20, 21, 22, 23],
            "median_dcr": [40, 50, 60, 45, 110, 5e6],
            "verdict": pd.Categorical(["pass", "pass", None, "fail", "warn", "fail"]),
        }
    )
    ax = drawn(runs, log=log)
    assert ax.get_yscale() == ("log" if log else "linear")
    assert ax.get_ylim()[1] < 130
    assert ax.get_xlim()[1] > 23
    (joined,) = (each for each in ax.lines if each.get_linestyle() == "-")
    assert joined.get_xydata().tolist() == [[19, 40], [20, 55], [22, 110]]
    assert line(ax, "fails a check").T.tolist() == [[21, 45]]
    assert line(ax, "fails a check; above the scale").T.tolist() == [[23, ax.get_ylim()[1]]]
    (hollow,) = (each for each in ax.lines if each.get_markerfacecolor() == "white")
    assert hollow.get_xydata().tolist() == [[22, 110]]
    assert line(drawn(runs[-1:], log=log), "fails a check").T.tolist() == [[23, 5e6]]
