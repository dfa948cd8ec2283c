"""The explorer: what is selected, and how the mouse and code change that."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.backend_bases import MouseButton, TimerBase
from matplotlib.figure import Figure
from matplotlib.widgets import Button, RectangleSelector, SpanSelector

from kelpiex._camera.masks import PixelGroup, pixel_list
from kelpiex._dataset.dataset import run_in
from kelpiex._explore.answers import Answers, Group, Question, Subject
from kelpiex._explore.panels import REGION_COLOURS, LayeredFigure, Panels, figure_inches
from kelpiex._explore.script import script
from kelpiex._measurements.common.code_times import code_times, folding_period_s
from kelpiex._results.load_calibration import load_calibration
from kelpiex._style.style import GREEN, literal
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds
from kelpiex._util.paths import absolute

NOT_INTERACTIVE = 'This is a still picture. For Jupyter install "kelpiex[explore]", and for a window PyQt6.'
_POLL_MS = 20
_SHARPENING_S = 1.0  # between the pictures of a long read, so that drawing leaves time for reading
_CLICK = 0.005  # a drag over less of an axis is a click
_IDLE = "#eeeeee"


def explore(
    run: xr.Dataset,
    *,
    a: PixelGroup | None = None,
    b: PixelGroup | None = None,
    calibration: xr.Dataset | str | os.PathLike[str] | None = None,
    period_s: float | str | None = None,
) -> "Explorer":
    """Look at a run by hand: drag regions, a gate and a range of files, and see the results follow.

    The panels show the hitmap and the rate against file, and for timestamps the arrival times and the
    coincidences of regions A and B. Each starts from 20,000 frames, takes in the others in the
    background, and says which it covers. Jupyter needs the extra `kelpiex[explore]`, and a script ends
    in `matplotlib.pyplot.show()`. Without an interactive backend, the picture is of 100,000 frames.

    A drag reads its first frames again, from the system's file cache. Above 200 pairs of pixels, the
    accidentals come from two shifted frames instead of eight, and more than 2,500 pairs are refused. If the
    run was gated or changed beforehand, or the calibration is a Dataset, the script in `code` asks you to
    define it.

    Args:
        run: A run, raw or archived, or any selection of one.
        a: The pixels of region A to start with.
        b: Those of region B.
        calibration: A TDC calibration, or its file. Without one, each code is 74.9 ps.
        period_s: A laser's period, onto which the arrival times and the gate are folded.

    Returns:
        An object with the Matplotlib `figure`. Its `a`, `b`, `gate` (start and stop in seconds) and
        `frames` (a slice) follow the mouse, and can be set. `selection` is the run with those frames and
        that gate, and `code` a script that repeats what is on show. `find_pairs()` presses that button,
        `wait()` returns when all frames are read, and `close()` stops the reading.

    Examples:
        >>> explorer = kx.explore(kx.open_run("demo/raw/pairs", clock_period_s="10MHz"), a="8-9,8-9")
        >>> explorer.frames = slice(0, 10_000)
        >>> explorer.selection.sizes["frame"], explorer.a
        (10000, [(8, 8), (8, 9), (9, 8), (9, 9)])
        >>> explorer.close()
    """
    ds = run_in(run)
    if ds is None or not all(ds.sizes.get(dim) for dim in ("row", "col", "frame")):
        raise KelpieError(
            "explore needs a run with rows, columns and frames, as kx.open_run gives. kx.plot draws results."
        )
    path = None
    if isinstance(calibration, str | os.PathLike):
        path, calibration = absolute(calibration), load_calibration(calibration)
    period_s = None if period_s is None else seconds("period_s", period_s, 1e-10, 1e-3)
    subject = Subject(ds, calibration, period_s)
    if calibration is not None or period_s:
        subject.start.require_timestamps("a calibration or a period")
        folding_period_s(period_s, code_times(calibration, subject.start))  # refuses what does not fit
    return Explorer(subject, a, b, path)


class Explorer:
    """See `explore`."""

    def __init__(self, subject: Subject, a: Any, b: Any, calibration_path: str | None) -> None:
        self._subject, self._calibration_path = subject, calibration_path
        self._state = Question(
            "pairs", range(subject.n_frames), None, self._group("a", a), self._group("b", b)
        )
        self._searching = self._closed = False
        self._next_region = "b" if self._state.a and not self._state.b else "a"
        self._held: tuple[str, Group, tuple[int, int]] | None = None  # a region, as it was, and where
        self._message, self._drawn_at = "", 0.0

        # Matplotlib is not thread-safe, and Jupyter may deliver the mouse on a thread of its own.
        self._lock = threading.RLock()
        self.figure, display = _new_figure(figure_inches(subject), self._lock)
        self._timer = self.figure.canvas.new_timer(_POLL_MS)
        self.is_interactive = type(self._timer) is not TimerBase
        self._answers = Answers(subject, in_background=self.is_interactive)
        self._panels = Panels(self.figure, subject)
        self._connect()
        self._answers.ask(self._questions()["map"], at_once=True)
        self._draw_news()
        self._change()
        if self.is_interactive:
            self._timer.add_callback(self._draw_news)
            self._timer.start()
        else:
            print(NOT_INTERACTIVE, file=sys.stderr)
        display()

    @property
    def a(self) -> list[tuple[int, int]]:
        """The (row, col) of region A. Set it to any group of pixels, or None."""
        return list(self._state.a)

    @a.setter
    def a(self, pixels: PixelGroup | None) -> None:
        self._change(a=self._group("a", pixels))

    @property
    def b(self) -> list[tuple[int, int]]:
        """The (row, col) of region B."""
        return list(self._state.b)

    @b.setter
    def b(self, pixels: PixelGroup | None) -> None:
        self._change(b=self._group("b", pixels))

    @property
    def gate(self) -> tuple[float, float] | None:
        """The start and stop in seconds, as `kx.gate` takes them, or None."""
        return self._state.gate

    @gate.setter
    def gate(self, times: Any) -> None:
        if times is not None:
            if isinstance(times, str) or not hasattr(times, "__len__") or len(times) != 2:
                raise KelpieError(f'gate is {times!r}. Give its start and stop, as ("5ns", "9ns"), or None.')
            times = tuple(seconds("gate", each, -1e-3, 1e-3) for each in times)
            self._subject.selected(range(1), times)  # refuses what kx.gate refuses
        self._change(gate=times)

    @property
    def frames(self) -> slice:
        """The selected frames, counted through the run."""
        return slice(self._state.frames.start, self._state.frames.stop)

    @frames.setter
    def frames(self, part: slice | None) -> None:
        frames = range(self._subject.n_frames)
        try:
            frames = frames if part is None else frames[part]
        except (TypeError, ValueError, IndexError):
            frames = range(0)
        if not isinstance(frames, range) or not frames or frames.step != 1:
            raise KelpieError(
                f"frames is {part!r}. Give a slice of whole numbers, without a step, that holds some of the "
                f"{self._subject.n_frames:,} frames."
            )
        self._change(frames=frames)

    @property
    def selection(self) -> xr.Dataset:
        """The lazy run, with the selected frames and the gate."""
        return self._subject.selected(self._state.frames, self._state.gate)

    @property
    def code(self) -> str:
        """A script that opens the run, and makes `selection` and the results on show."""
        self._answers.wait(for_all_frames=False)
        with self._lock:
            self._draw_news(at_once=True)
            shown = [self._panels.shown.get(topic) for topic in ("map", "files", "arrivals", "pairs")]
            current = [each for each in shown if each and each.question in self._questions().values()]
            return script(self._subject, self._state, current, self._calibration_path)

    def find_pairs(self) -> None:
        """Search the selection for photon pairs, in as many frames as it takes, and make them A and B."""
        self._subject.start.require_timestamps("a search for pairs")
        self._change(True)

    def wait(self) -> None:
        """Return when every panel covers all its frames."""
        for _ in range(2):  # a search that ends brings new questions
            self._answers.wait(for_all_frames=True)
            self._draw_news(at_once=True)

    def close(self) -> None:
        """Stop reading, and close the window. The selection and `code` stay as they are."""
        from matplotlib import pyplot

        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._timer.stop()
            self._tell("The explorer is closed.")
        self._answers.close()
        pyplot.close(self.figure)

    def __repr__(self) -> str:
        return f"<explorer of {self._subject.start.name}; print its code to see what is selected>"

    def _group(self, name: str, pixels: Any) -> Group:
        found = pixel_list(name, [] if pixels is None else pixels)
        self._subject.start.positions(found)  # refuses those that the run does not hold
        return tuple(sorted({(row, col) for row, col in found.tolist()}))

    def _questions(self) -> dict[str, Question]:
        """Each has only what its panel depends on, so that the other panels keep their answers."""
        state = self._state
        questions = [
            Question("map", state.frames, state.gate),
            Question("files", range(self._subject.n_frames)),
        ]
        if self._subject.start.is_timestamps:
            questions.insert(1, state._replace(topic="arrivals", gate=None))
            questions[1:1] = [state] * bool(state.a and state.b)
        questions += [Question("search", state.frames, state.gate)] * self._searching
        return {each.topic: each for each in questions}

    def _change(self, searching: bool = False, /, **changes: Any) -> None:
        """Take on a new selection, or start a search. Any change ends the search before it."""
        with self._lock:
            self._state, self._searching = self._state._replace(**changes), searching
            if self._closed:
                return
            questions, shown = self._questions(), self._panels.shown
            self._answers.ask(*questions.values())
            self._panels.mark(self._state)
            for topic, answer in list(shown.items()):
                if answer.question != questions.get(topic):
                    self._panels.fade(topic)
            self._message = "Searching for pairs…" * searching
            self._tell()
            self._draw_news()

    def _draw_news(self, *, at_once: bool = False) -> None:
        """Draw the answers that have come since the last call."""
        with self._lock:
            latest, shown = self._answers.latest(), self._panels.shown
            news = [each for each in latest.values() if each and each is not shown.get(each.question.topic)]
            if search := next((each for each in news if each.question.topic == "search"), None):
                news.remove(search)
                if search.is_final:
                    self._change(
                        **dict(zip("ab", map(tuple, search.results.get("groups", ())), strict=False))
                    )
                    found = f"Found pairs in {search.n_frames:,} frames." if search.results else ""
                    self._tell(found or search.problem.removeprefix(f"{self._subject.start.name}: "))
                    return
            on_show = [each.question for each in shown.values()]
            is_urgent = any(each.is_final or each.question not in on_show for each in news)
            if news and (at_once or is_urgent or time.monotonic() > self._drawn_at + _SHARPENING_S):
                for answer in news:
                    self._panels.show(answer)
                self._drawn_at = time.monotonic()
                self.figure.canvas.draw_idle()

    def _tell(self, message: str | None = None, *, hover: str = "") -> None:
        """The line at the bottom: the pixel under the mouse, else the last message, else what to do."""
        self._message = self._message if message is None else message
        spans = "a gate or a range of files" if self._subject.start.is_timestamps else "a range of files"
        hint = (
            f"Drag on the map to draw {self._next_region.upper()}, or inside a region to move it. "
            f"Drag {spans} on its curve; a click clears it."
        )
        text = hover or self._message or (hint if self.is_interactive else NOT_INTERACTIVE)
        self._panels.status.set_text(literal(text, 150))
        for name, colour in REGION_COLOURS.items():
            button = self._buttons[name]
            if button.color != (colour := colour if name == self._next_region else _IDLE):
                button.color = button.hovercolor = colour
                button.ax.set_facecolor(colour)
        if self.is_interactive:
            self.figure.canvas.draw_idle()

    def _connect(self) -> None:
        axes, canvas = self._panels.axes, self.figure.canvas
        # These come before the selector's own, so that a region that is held keeps it from drawing.
        # Matplotlib would keep a method only weakly, and the user need not keep the explorer.
        canvas.mpl_connect("button_press_event", partial(self._on_press))
        canvas.mpl_connect("motion_notify_event", partial(self._on_motion))
        canvas.mpl_connect("button_release_event", partial(self._on_release))
        canvas.mpl_connect("close_event", lambda event: self.close())
        # With a least span below zero, a click selects too.
        frame = {"fill": False, "edgecolor": "white", "linewidth": 1.5}
        self._rectangle = RectangleSelector(
            axes["map"], self._on_rectangle, minspanx=-1, minspany=-1, button=MouseButton.LEFT, props=frame
        )
        shade = {"facecolor": GREEN, "alpha": 0.3}
        self._spans = [
            SpanSelector(axes[topic], partial(self._on_span, topic), "horizontal", minspan=-1, props=shade)
            for topic in ("files", "arrivals")
            if topic in axes
        ]
        axes["map"].format_coord = lambda x, y: self._panels.describe((round(y), round(x)))  # type: ignore[method-assign]

        actions: dict[str, tuple[str, Callable[[], None]]] = {
            name: (f"Draw {name.upper()}", partial(self._choose, name)) for name in REGION_COLOURS
        }
        if self._subject.start.is_timestamps:
            actions["find"] = "Find pairs", self.find_pairs
        actions["reset"] = "Reset", self._reset
        self._buttons, height = {}, 0.28 / self.figure.get_figheight()
        for number, (name, (label, action)) in enumerate(actions.items()):
            place = (0.985 - 0.103 * (len(actions) - number), 1 - 1.4 * height, 0.095, height)
            button = Button(self.figure.add_axes(place, label=label), label, color=_IDLE, useblit=False)
            button.on_clicked(lambda event, action=action: action())  # type: ignore[misc]
            button.ax.spines[:].set_color("#bbbbbb")
            button.label.set_fontsize(9)
            self._buttons[name] = button

    def _choose(self, region: str) -> None:
        self._next_region = region
        self._tell("")

    def _reset(self) -> None:
        self._next_region = "a"
        self._change(a=(), b=(), gate=None, frames=range(self._subject.n_frames))

    def _pixel_at(self, event: Any) -> tuple[int, int]:
        x, y = self._panels.axes["map"].transData.inverted().transform((event.x, event.y))
        return round(y), round(x)

    def _on_press(self, event: Any) -> None:
        self._held = None
        is_free = event.button == MouseButton.LEFT and not self.figure.canvas.widgetlock.locked()
        if is_free and event.inaxes is self._panels.axes["map"]:
            for name in REGION_COLOURS:
                if (pixel := self._pixel_at(event)) in (group := getattr(self._state, name)):
                    self._held = name, group, pixel
        self._rectangle.active = not self._held

    def _on_motion(self, event: Any) -> None:
        if self._held:
            name, group, start = self._held
            sensor = np.array([self._subject.start.rows, self._subject.start.cols], object)
            room = [np.array([end(each) for each in sensor]) - end(group, axis=0) for end in (np.min, np.max)]
            shifted = np.array(group) + np.clip(np.subtract(self._pixel_at(event), start), *room)
            moved = tuple((row, col) for row, col in shifted.tolist())
            if moved != getattr(self._state, name) and all(map(self._panels.holds, moved)):
                self._change(**{name: moved})
            return
        on_map = event.inaxes is self._panels.axes["map"]
        hover = self._panels.describe(self._pixel_at(event)) if on_map else ""
        status = self._panels.status.get_text()
        if hover != status and (hover or status.startswith("row ")):
            self._tell(hover=hover)

    def _on_release(self, event: Any) -> None:
        if self._held:
            self._on_motion(event)
        self._held = None

    def _on_rectangle(self, press: Any, release: Any) -> None:
        cols = sorted(round(each.xdata) for each in (press, release))
        rows = sorted(round(each.ydata) for each in (press, release))
        name, other = self._next_region, "b" if self._next_region == "a" else "a"
        block = product(range(rows[0], rows[1] + 1), range(cols[0], cols[1] + 1))
        # A pixel in both regions would pair with itself.
        pixels = tuple(
            each for each in block if self._panels.holds(each) and each not in getattr(self._state, other)
        )
        if not getattr(self._state, other):
            self._next_region = other
        self._change(**{name: pixels})

    def _on_span(self, topic: str, low: float, high: float) -> None:
        is_click = high - low < _CLICK * abs(np.diff(self._panels.axes[topic].get_xlim())[0])
        try:
            if topic == "arrivals":
                self.gate = None if is_click else [float(f"{each:.2f}e-9") for each in (low, high)]
            elif is_click:
                self.frames = None
            else:
                starts = self._subject.file_starts
                first, last = np.clip(np.round([low, high]), 0, len(starts) - 2).astype(int)
                self.frames = slice(int(starts[first]), int(starts[last + 1]))
        except KelpieError as error:
            self._tell(str(error).removeprefix(f"{self._subject.start.name}: "))


def _new_figure(inches: tuple[float, float], lock: Any) -> tuple[Figure, Callable[[], Any]]:
    """The figure, and the function that shows it where pyplot does not.

    In a notebook it is a widget of its own, so that other figures stay still pictures and no magic is needed.
    """
    from matplotlib import pyplot

    backend = matplotlib.get_backend()
    in_notebook = "ipykernel" in sys.modules and re.search("inline|ipympl|widget", backend)
    if not (in_notebook and find_spec("ipympl")):
        return pyplot.figure(figsize=inches, layout="none", FigureClass=LayeredFigure), lambda: None

    # Importing ipympl makes it the backend of all figures. The inline one sets itself up only if it is first.
    pyplot.switch_backend(backend)
    from ipympl.backend_nbagg import Canvas, FigureManager
    from IPython.display import display

    pyplot.switch_backend(backend)

    class LockedCanvas(Canvas):
        def handle_event(self, event: Any) -> Any:
            with lock:
                return super().handle_event(event)

    figure = LayeredFigure(inches, dpi=100, layout="none")
    canvas = LockedCanvas(figure)
    FigureManager(canvas, 0)
    canvas.header_visible = canvas.footer_visible = False
    canvas.toolbar_visible = True  # beside the figure; by default it would cover a corner
    return figure, partial(display, canvas)
