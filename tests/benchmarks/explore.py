"""The explorer on 10,000 files: its first picture, and its answer to a drag while it reads on."""

import time
from pathlib import Path
from statistics import median
from unittest import mock

from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg

import kelpiex as kx
from tests.benchmarks.data import link_run, make_run, open_run
from tests.support.mouse import HandTimer, drag, text

A, B = "8-9,8-9", "21-23,21-23"


def until_answered(explorer, title):
    """As a window does: poll, and render once the panel has its answer."""
    while HandTimer.tick() or f"{title} (updating" in text(explorer):
        time.sleep(0.01)
    explorer.figure.canvas.draw()


def clocks():
    return time.perf_counter(), time.process_time()


def since(start):
    return [now - then for now, then in zip(clocks(), start, strict=True)]


def first_picture(run):
    start = clocks()
    explorer = kx.explore(run)
    explorer.figure.canvas.draw()
    taken = since(start)
    explorer.close()
    return taken


def drags(run, label, title, moves, **regions):
    explorer, taken = kx.explore(run, **regions), []
    for move in moves:
        assert explorer.code  # the other panels have their first answers too
        time.sleep(1)
        HandTimer.tick()
        start = clocks()
        drag(explorer, label, *move)
        until_answered(explorer, title)
        taken.append(since(start))
    explorer.close()
    return taken


def report(data: Path, n_files, rounds):
    run = open_run(link_run(data / "links10000", make_run(data / "explored", "ORT", 0.02, 4), 10_000))
    pyplot.switch_backend("agg")
    moves = [((8, row), (8, row + 1)) for row in range(8, 15)]
    gates = [((10 + n, 0.5), (60 + n, 0.5)) for n in range(7)]
    with (
        mock.patch.object(FigureCanvasAgg, "_timer_cls", HandTimer, create=True),
        mock.patch.object(FigureCanvasAgg, "draw_idle"),
    ):
        drags(run, "arrivals", "Coincidences", gates[:1], a=A, b=B)  # loads the kernels
        series = {
            "first picture": ([first_picture(run) for _ in range(5)], 1.0),
            "drag of a region, 4 x 9 pixels": (drags(run, "map", "Coincidences", moves, a=A, b=B), 0.3),
            "drag of a region, 25 x 25 pixels": (
                drags(run, "map", "Coincidences", moves, a="6-10,6-10", b="20-24,20-24"),
                None,
            ),
            "drag of the gate, until the hitmap": (drags(run, "arrivals", "Hitmap", gates, a=A, b=B), 0.3),
            "the same, until the coincidences": (
                drags(run, "arrivals", "Coincidences", gates, a=A, b=B),
                None,
            ),
        }
    print("| explorer, 10,000 files | seconds | of the processor |\n|---|---|---|")
    all_met = True
    for label, (taken, target) in series.items():
        seconds, cpu = map(median, zip(*taken, strict=True))
        all_met &= (met := target is None or seconds < target)
        print(f"| {label} | {seconds:.2f}{'' if met else ' MISSED'} | {cpu:.2f} |")
    return all_met
