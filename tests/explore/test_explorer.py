import io
import re
import shutil
import threading

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.backend_bases import CloseEvent
from matplotlib.backends.backend_agg import FigureCanvasAgg

import kelpiex as kx
from kelpiex._engine import graph
from kelpiex._explore import answers
from tests.support.archives import archived
from tests.support.mouse import HandTimer, axes, click, drag, send, text

A, B = [(8, 8), (8, 9)], [(20, 21), (21, 21)]
N, SHUTTER_S, CLOCK_S = 1000, 200e-9, 20e-9


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    """Rendering after each event would take most of the time."""
    monkeypatch.setattr(FigureCanvasAgg, "draw_idle", lambda self: None)
    yield
    pyplot.close("all")


@pytest.fixture
def live(monkeypatch):
    monkeypatch.setattr(FigureCanvasAgg, "_timer_cls", HandTimer, raising=False)
    monkeypatch.setattr(answers, "QUICK_FRAMES", 500)
    monkeypatch.setattr(answers, "_REST_S", 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explore") / "it's $raw"
    scene = {"spot_a": A, "spot_b": B, "pairs_per_frame": 0.3, "efficiency": 0.7, "light": 0.01}
    times = {"shutter_s": SHUTTER_S, "clock_period_s": CLOCK_S}
    kx.simulate(folder, n_files=4, nframes=N, tail=False, **scene, **times)
    kx.simulate(folder, program="S0C", n_files=3, nframes=200, tail=False, light=0.5)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return kx.open_run(folder, program="ORT", clock_period_s=CLOCK_S)


def made_by(code, **names):
    exec(code, names)
    return names


def stated(explorer, words):
    """The value and error on show after these words."""
    value, error = re.search(rf"{words} ?(-?[\d,.]+) ± ([\d,.]+)", text(explorer)).groups()
    return float(value.replace(",", "")), float(error.replace(",", ""))


def assert_code_gives_what_is_on_show(explorer, **names):
    made = made_by(explorer.code, **names)
    for words, result, name in (
        ("pair rate", "pair_statistics", "pair_rate"),
        ("\N{GREEK SMALL LETTER SIGMA} =", "fit_peak", "sigma"),
        (r"accidentals\)", "fit_peak", "car"),
    ):
        value, error = stated(explorer, words)
        assert float(made[result][name]) == pytest.approx(value, abs=0.051 * error)
        assert float(made[result][f"{name}_error"]) == pytest.approx(error, rel=0.051)
    shown, rate = axes(explorer, "map").images[0].get_array(), made["hitmap"].rate.values
    np.testing.assert_array_equal(shown[rate > 0], rate[rate > 0])
    photons = made["arrivals"].photons.compute()
    of_b = sum(photons.sel(row=row, col=col) for row, col in explorer.b)
    np.testing.assert_allclose(axes(explorer, "arrivals").lines[2].get_ydata(), of_b)
    if "by_file" in made:
        of_sensor = made["by_file"].rate.mean(["row", "col"])
        np.testing.assert_allclose(axes(explorer, "files").lines[0].get_ydata(), of_sensor, rtol=1e-5)
    return made


def threads():
    return [each for each in threading.enumerate() if each.name == "kelpiex-explore"]


def test_the_mouse_selects_and_the_code_gives_the_numbers_on_show(run, capsys):
    explorer = kx.explore(run)
    assert "kelpiex[explore]" in capsys.readouterr().err
    assert "kelpiex[explore]" in text(explorer)
    assert not threads()
    drag(explorer, "map", (9.2, 8.3), (7.7, 7.8))
    drag(explorer, "map", (21, 20), (21.3, 21))
    assert (explorer.a, explorer.b) == (A, B)
    value, error = stated(explorer, "pair rate")
    assert value == pytest.approx(0.3 * 0.7**2 / SHUTTER_S, abs=4 * error)

    drag(explorer, "files", (0.8, 0.5), (2.2, 0.5))
    drag(explorer, "arrivals", (4, 0.5), (15, 0.5))
    assert explorer.frames == slice(N, 3 * N)
    assert explorer.gate == pytest.approx((4e-9, 15e-9), abs=0.06e-9)
    assert "frames 1,000 to 2,999, gate" in text(explorer)
    made = assert_code_gives_what_is_on_show(explorer)
    by_hand = kx.gate(run.isel(frame=slice(N, 3 * N)), *explorer.gate)
    for selection in (made["selection"], explorer.selection):
        xr.testing.assert_identical(selection.time_series[8, 8], by_hand.time_series[8, 8])
    assert float(made["pair_statistics"].pair_rate) == float(kx.pair_statistics(by_hand, A, B).pair_rate)
    explorer.figure.canvas.draw()

    click(explorer, "arrivals", (10, 0.5))
    click(explorer, "files", (1, 0.5))
    assert (explorer.gate, explorer.frames) == (None, slice(0, 4 * N))


def test_a_region_follows_the_mouse_and_stays_on_the_sensor(folder):
    explorer = kx.explore(kx.open_run(folder, program="S0C"), a=A, b="0,0")
    send(explorer, "press", "map", (9, 8))
    send(explorer, "move", "map", (12, 10))
    assert explorer.a == [(10, 11), (10, 12)]
    send(explorer, "release", "map", (40, 10))
    assert (explorer.a, explorer.b) == ([(10, 30), (10, 31)], [(0, 0)])
    click(explorer, "Draw B")
    drag(explorer, "map", (29, 10), (30, 10))
    assert explorer.b == [(10, 29)]
    click(explorer, "Reset")
    assert (explorer.a, explorer.b) == ([], [])


def test_counts_have_rates_and_hovering_gives_a_pixel(folder):
    counts = kx.mask_pixels(kx.open_run(folder, program="S0C"), "3,4").sel(row=slice(2, 9))
    explorer = kx.explore(counts, a="3,4-6")
    per_frame = counts.photon_counts.sel(row=3).mean("frame").values
    send(explorer, "hover", "map", (5.2, 2.9))
    value, error = stated(explorer, "row 3, column 5:")
    assert value == pytest.approx(float(kx.hitmap(counts).rate.sel(row=3, col=5)), abs=0.051 * error)
    assert stated(explorer, "A")[0] / value == pytest.approx(per_frame[5:7].sum() / per_frame[5], rel=0.02)
    send(explorer, "hover", "map", (4, 3))
    assert "row 3, column 4: not observed" in text(explorer)
    made = made_by(explorer.code)
    xr.testing.assert_equal(made["hitmap"], kx.hitmap(counts))
    assert "coincidences" not in made
    with pytest.raises(kx.KelpieError, match="needs timestamps"):
        explorer.gate = "1ns", "2ns"


@pytest.mark.slow
def test_a_button_finds_the_pairs(run):
    explorer = kx.explore(run)
    click(explorer, "Find pairs")
    found = kx.pair_groups(kx.find_pairs(run))
    assert (explorer.a, explorer.b) == found
    assert set(A) <= set(explorer.a)
    assert "Found pairs in 4,000 frames" in text(explorer)
    explorer.frames = slice(5)
    explorer.find_pairs()
    assert (explorer.a, explorer.b) == found
    assert "no significant pair" in text(explorer)


@pytest.mark.slow
def test_it_sharpens_in_the_background_and_says_what_it_covers(run, live, monkeypatch):
    reading_on, answer = threading.Event(), answers.Subject.answer

    def held_back(self, question, before, *arguments, **keywords):
        assert not before or reading_on.wait(60)
        return answer(self, question, before, *arguments, **keywords)

    monkeypatch.setattr(answers.Subject, "answer", held_back)
    explorer = kx.explore(run, a=A, b=B)
    assert axes(explorer, "map").images
    assert "slice(0, 500)" in explorer.code
    assert text(explorer).count("frames 0 to 499 (12 % read)") == 3
    assert_code_gives_what_is_on_show(explorer)
    reading_on.set()
    explorer.wait()
    assert text(explorer).count("all 4,000 frames") == 3
    assert "isel" not in explorer.code
    assert_code_gives_what_is_on_show(explorer)
    explorer.close()


def test_a_drag_cancels_the_old_read_and_closing_ends_the_threads(run, live, monkeypatch):
    """The read of all frames for the first regions is held at its first tile, until the drag is answered."""
    held, released, tiles_read, add_up = threading.Event(), threading.Event(), [], graph._add_up

    def slowly(tiles):
        for tile in tiles:
            tiles_read.append(threading.current_thread())
            held.set()
            assert released.wait(60)
            yield tile

    def watched(sums, grid, n_files, tiles):
        pixels = [getattr(each, "pixels", None) for each in sums]
        is_that_read = n_files == 4 and any(np.array_equal(each, [264, 265, 661, 693]) for each in pixels)
        return add_up(sums, grid, n_files, slowly(tiles) if is_that_read else tiles)

    monkeypatch.setattr(graph, "_add_up", watched)
    explorer = kx.explore(run, a=A, b=B)
    assert held.wait(60)
    drag(explorer, "map", (8, 8), (8, 14))
    assert "a = '14,8-9'" in explorer.code
    assert "no significant peak" in text(explorer)
    released.set()
    tiles_read[0].join(60)
    assert len(tiles_read) == 1

    explorer.a = "1,1"
    canvas = explorer.figure.canvas
    canvas.callbacks.process("close_event", CloseEvent("close_event", canvas))
    assert not threads()
    explorer.a = "2,2"
    assert not threads()
    assert "a = '2,2'" in explorer.code


@pytest.mark.slow
def test_an_archived_run_with_a_calibration_and_a_period(folder, tmp_path):
    archived(folder, tmp_path / "archive")
    kx.simulate(
        tmp_path / "flat", n_files=1, nframes=8000, light=0.09, shutter_s=2e-7, clock_period_s=CLOCK_S
    )
    kx.save(tmp_path / "tdc.h5", kx.calibrate_tdc(kx.open_run(tmp_path / "flat", clock_period_s=CLOCK_S)))
    run = kx.open_run(tmp_path / "archive", program="ORT", clock_period_s="50MHz")
    joined = xr.concat([run.isel(frame=slice(N)), run.isel(frame=slice(2 * N, None))], "frame")
    explorer = kx.explore(joined, a=A, b=B, calibration=tmp_path / "tdc.h5", period_s="100MHz")
    explorer.gate = "-3ns", "4ns"
    assert ", calibrated" in text(explorer)
    assert_code_gives_what_is_on_show(explorer)


@pytest.mark.slow
def test_the_code_does_not_pretend_to_open_a_run_that_was_changed(run):
    for changed in (kx.gate(run, "2ns", "18ns"), run.assign_coords(shutter_s=1e-7)):
        explorer = kx.explore(changed, a=A, b=B)
        assert "open_run" not in explorer.code
    assert_code_gives_what_is_on_show(explorer, run=changed)


@pytest.mark.slow
def test_what_cannot_be_measured_is_said_in_its_panel(folder, tmp_path):
    shutil.copy(folder / "SIM_ORT1.bin", tmp_path)
    explorer = kx.explore(kx.open_run(tmp_path, nframes=N), a=A, b=B)
    assert "shutter_s is unknown" in text(explorer)
    assert "hits a frame" in text(explorer)
    assert "pair_statistics" not in made_by(explorer.code)
    explorer.b = A
    assert "is in both a and b" in " ".join(text(explorer).split())
    explorer.a, explorer.b = "0-9,0-9", "10-19,0-9"
    assert "Choose smaller regions" in " ".join(text(explorer).split())
    assert "CAR" not in text(explorer)


def test_a_picture_made_of_kept_layers_is_the_picture_drawn_anew(folder):
    explorer = kx.explore(kx.open_run(folder, program="S0C"))
    canvas = explorer.figure.canvas
    canvas.draw()
    explorer.a, explorer.frames = "3-5,3-5", slice(200)
    axes(explorer, "map").set_xlim(0, 9)
    send(explorer, "hover", "map", (4, 4))
    canvas.draw()
    layered = np.array(canvas.buffer_rgba(), int)
    explorer.figure.savefig(picture := io.BytesIO(), format="rgba")
    assert abs(layered.ravel() - np.frombuffer(picture.getvalue(), np.uint8)).max() < 8


def test_what_cannot_be_selected_is_refused(folder, run):
    with pytest.raises(kx.KelpieError, match="explore needs a run"):
        kx.explore(kx.hitmap(run))
    explorer = kx.explore(run.isel(row=slice(4), frame=slice(50)))
    for name, value, message in (
        ("a", "8,8", "does not hold"),
        ("gate", "5ns", "start and stop"),
        ("gate", (5e-9, 1e-9), "is empty"),
        ("frames", slice(60, 70), "some of the 50 frames"),
        ("frames", slice(0, 9, 2), "without a step"),
        ("frames", 3, "Give a slice"),
    ):
        with pytest.raises(kx.KelpieError, match=message):
            setattr(explorer, name, value)
    assert (explorer.a, explorer.gate, explorer.frames) == ([], None, slice(0, 50))


def test_the_command_needs_a_window_and_prints_the_code(cli, folder, monkeypatch, request):
    arguments = ("explore", folder, "--program", "S0C", "--a", "8,8-9")
    result = cli(*arguments)
    assert result.exit_code == 1
    assert "PyQt6" in result.stderr
    request.getfixturevalue("live")
    monkeypatch.setattr(pyplot, "show", lambda: None)
    assert made_by(cli(*arguments).stdout)["a"] == "8,8-9"
    assert not threads()
