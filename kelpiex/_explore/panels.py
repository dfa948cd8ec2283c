"""Draws the explorer's panels. Only the thread of the window or notebook calls this."""

import textwrap
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import rc_context
from matplotlib.artist import allow_rasterization
from matplotlib.axes import Axes
from matplotlib.backend_bases import DrawEvent
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.text import Annotation
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray

from kelpiex._explore.answers import Answer, Group, Question, Subject, pixel_rates
from kelpiex._measurements.coincidences import views as coincidence_views
from kelpiex._schema.reasons import faults_of, reasons_of
from kelpiex._style.maps import draw_map
from kelpiex._style.style import (
    GREEN,
    GREY,
    PS_PER_NS,
    RED,
    Caption,
    finish_chart,
    literal,
    number,
    run_name,
    short,
    whole_ticks,
    with_error,
)
from kelpiex._util.units import format_pixels, format_seconds

REGION_COLOURS = {"a": "#ee3377", "b": "#33aadd"}  # both stand out from the map's colours
# For each panel its left, bottom, width and height in the figure. A layout engine would slow every drawing.
_OF_TIMESTAMPS = {
    "map": (0.06, 0.335, 0.37, 0.5),
    "files": (0.09, 0.095, 0.37, 0.12),
    "pairs": (0.58, 0.465, 0.4, 0.31),
    "arrivals": (0.58, 0.095, 0.4, 0.225),
}
_OF_COUNTS = {"map": (0.06, 0.15, 0.37, 0.61), "files": (0.6, 0.15, 0.38, 0.61)}
_TITLES = {
    "map": "Hitmap",
    "files": "Rate of a pixel against file",
    "pairs": "Coincidences",
    "arrivals": "Arrival times",
}
_ENGINEERING = EngFormatter(sep="")  # 25k
_INK = "#333333"
_LINE_LETTERS = 64
_MOST_MARKERS = 100
_small_text = rc_context({"font.size": 9, "axes.labelsize": 9, "xtick.labelsize": 9, "ytick.labelsize": 9})


def figure_inches(subject: Subject) -> tuple[float, float]:
    return 9.6, 7.0 if subject.start.is_timestamps else 5.1


class LayeredFigure(Figure):
    """Renders only the axes and texts that have changed, and takes the pixels of the others from last time.

    Rendering all of them would take longer than the analysis that answers a drag.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._layers: dict[Any, Any] = {}
        self._scratch = lru_cache(1)(RendererAgg)  # Matplotlib keeps the sizes of texts for each renderer

    @allow_rasterization
    def draw(self, renderer: Any) -> None:
        if not isinstance(renderer, RendererAgg) or self.canvas.is_saving():
            self._layers = {}
            return super().draw(renderer)
        size, layers = (renderer.width, renderer.height, renderer.dpi), {}
        self.patch.draw(renderer)
        scratch, context = self._scratch(*size), renderer.new_gc()
        for artist in (*self.axes, *self.artists, *self.texts):
            if artist.stale or (layer := self._layers.get((artist, size))) is None:
                scratch.clear()
                artist.draw(scratch)
                artist.stale = False
                pixels = np.asarray(scratch.buffer_rgba())[::-1]
                inked = pixels.view(np.uint32)[..., 0] > 0x00FFFFFF
                y, x = (np.flatnonzero(inked.any(axis)) for axis in (1, 0))
                layer = (x[0], y[0], pixels[y[0] : y[-1] + 1, x[0] : x[-1] + 1].copy()) if len(x) else ()
            if layer:
                renderer.draw_image(context, *layer)
            layers[artist, size] = layer
        self._layers, self.stale = layers, False
        self.canvas.callbacks.process("draw_event", DrawEvent("draw_event", self.canvas, renderer))


class Panels:
    """The axes, and what each of them shows."""

    @_small_text
    def __init__(self, figure: Figure, subject: Subject) -> None:
        self._subject, self._figure = subject, figure
        places = _OF_TIMESTAMPS if subject.start.is_timestamps else _OF_COUNTS
        # Each is the one cell of a grid, so that a colour bar can take room from it and give it back.
        self.axes: dict[str, Axes] = {
            topic: figure.add_subplot(
                figure.add_gridspec(left=x, bottom=y, right=x + width, top=y + height)[0], label=topic
            )
            for topic, (x, y, width, height) in places.items()
        }
        for ax in self.axes.values():  # fixed places spare each drawing from measuring the ticks' labels
            ax.set_title("", y=1)
            below, beside = (
                ax.transAxes + ScaledTranslation(x, y, figure.dpi_scale_trans)
                for x, y in ((0, -0.25), (-0.45, 0))
            )
            ax.xaxis.set_label_coords(0.5, 0, below)
            ax.yaxis.set_label_coords(0, 0.5, beside)
        self.axes["map"].yaxis.set_label_coords(-0.08, 0.5)
        self.shown: dict[str, Answer] = {}
        self._state = Question("pairs", range(subject.n_frames))
        self._captions = {topic: self._new_caption(topic) for topic in self.axes}
        self._regions = {name: self._new_region(name) for name in REGION_COLOURS}
        self._curves: dict[str, dict[str, Any]] = {
            topic: self._new_curves(topic) for topic in ("files", "arrivals") if topic in self.axes
        }
        self._spans = {topic: [self._new_span(topic) for _ in range(2)] for topic in self._curves}
        self._rate_unit = "/s" if subject.start.settings["frame_period_s"] else "hits a frame"
        finish_chart(self.axes["files"], "file, counted from 0", f"mean [{self._rate_unit}]", legend=False)
        whole_ticks(self.axes["files"].xaxis)
        self.axes["files"].set(xlim=(-0.5, 0.5), ylim=(0, 1))
        self.axes["files"].locator_params("y", nbins=3)
        for topic in self.axes.keys() - {"map"}:
            self.axes[topic].yaxis.set_major_formatter(
                lambda value, place: _ENGINEERING(value) if value >= 1000 else f"{value:g}"
            )

        top = 1 - 0.1 / figure.get_figheight()
        figure.text(0.01, top, literal(run_name(subject.run) or "Run", 40), va="top", fontweight="bold")
        figure.text(
            0.01, top - 0.2 / figure.get_figheight(), self._settings(), va="top", fontsize=8.5, color=GREY
        )
        self.status = figure.text(0.01, 0.06 / figure.get_figheight(), "", va="bottom", fontsize=9)
        self._mark_regions()

    def _settings(self) -> str:
        settings = self._subject.start.settings
        times = {"shutter": settings["shutter_s"], "clock": settings["clock_period_s"]}
        known = [f"{name} {format_seconds(value)}" for name, value in times.items() if value]
        return ", ".join(
            [settings["program"] or "program unknown", f"{self._subject.n_frames:,} frames", *known]
        )

    def _new_caption(self, topic: str) -> tuple[Any, Any]:
        """Texts of the figure, which stay when the axes are cleared."""
        corner = self.axes[topic].get_position()
        place: dict[str, Any] = {"textcoords": "offset points", "va": "bottom"}
        summary = Annotation(" ", (corner.x0, corner.y1), (0, 4), "figure fraction", fontsize=8.5, **place)
        title = Annotation(_TITLES[topic], (0, 1), (0, 2), summary, fontsize=10.5, **place)
        return self._figure.add_artist(title), self._figure.add_artist(summary)

    def _new_region(self, name: str) -> tuple[Any, Any]:
        ax, colour = self.axes["map"], REGION_COLOURS[name]
        halo = [withStroke(linewidth=3.5, foreground="white")]
        (outline,) = ax.plot(
            [], [], color=colour, linewidth=1.8, path_effects=halo, scalex=False, scaley=False
        )
        label = ax.text(0, 0, name.upper(), color=colour, fontweight="bold", path_effects=halo, va="bottom")
        return outline, label

    def _new_curves(self, topic: str) -> dict[str, Any]:
        style = "steps-mid" if topic == "arrivals" else "default"
        return {
            name: self.axes[topic].plot([], [], color=colour, linewidth=1, markersize=3, drawstyle=style)[0]
            for name, colour in ({"all": GREY} | REGION_COLOURS).items()
        }

    def _new_span(self, topic: str) -> Rectangle:
        ax = self.axes[topic]
        span = Rectangle(
            (0, 0), 0, 1, transform=ax.get_xaxis_transform(), color=GREEN, alpha=0.2, linewidth=0
        )
        ax.add_artist(span)
        return span

    @_small_text
    def mark(self, state: Question) -> None:
        """Draw the regions, the gate and the range of files, as far as they have changed."""
        before, self._state = self._state, state
        if (before.a, before.b) != (state.a, state.b):
            self._mark_regions()
        if "files" in self.shown and before._replace(gate=state.gate) != state:
            self._draw_files(self.shown["files"])
        if before.gate != state.gate:
            start, stop = (1e9 * each for each in state.gate or (0, 0))
            period = 1e9 * (self._subject.period_s or self._subject.start.settings["clock_period_s"] or 0)
            wrapped = period if start < 0 else -period if stop > period else 0
            self._spans["arrivals"][0].set(x=start, width=stop - start)
            self._spans["arrivals"][1].set(x=start + wrapped, width=(stop - start) * bool(wrapped))

    def _mark_regions(self) -> None:
        for name, (outline, label) in self._regions.items():
            pixels = getattr(self._state, name)
            outline.set_data(*_outline(pixels).T)
            label.set_visible(bool(pixels))
            if pixels:
                row, col = max(pixels)
                last_row, last_col = self._subject.start.rows.max(), self._subject.start.cols.max()
                label.set_position((min(col + 0.7, last_col - 0.8), min(row + 0.3, last_row - 1.2)))
        if "map" in self.shown and self.shown["map"].results:
            self._write(self.shown["map"], self._map_caption())
        if "pairs" in self.axes and not (self._state.a and self._state.b):
            self.shown.pop("pairs", None)
            self._caption("pairs", _TITLES["pairs"])
            self._say("Drag region A and then region B on the map,\nor press Find pairs.")

    def fade(self, topic: str) -> None:
        """What a panel shows is no longer of the selection on show."""
        if topic in self.shown:
            self._captions[topic][0].set(text=f"{_TITLES[topic]} (updating…)", color=RED)

    @_small_text
    def show(self, answer: Answer) -> None:
        topic = answer.question.topic
        self.shown[topic] = answer
        caption = Caption(_TITLES[topic])
        if answer.results or topic != "map":
            caption = getattr(self, f"_draw_{topic}")(answer) or caption
        self._write(answer, caption)

    def _write(self, answer: Answer, caption: Caption) -> None:
        topic = answer.question.topic
        faults = [line.partition(": ")[2] for line in faults_of(*answer.results.values())]
        problem = self._short(next(filter(None, [*faults, answer.problem]), ""))
        if topic == "pairs" and not answer.results:
            self._say(textwrap.fill(problem, 50))
        if topic == "pairs" and not faults:  # the panel itself says what is missing
            problem = ""
        problem_lines = textwrap.wrap(problem, _LINE_LETTERS, max_lines=2, placeholder="…")
        lines = [*(problem_lines or caption.summary.splitlines()), self._coverage(answer)]
        self._caption(topic, caption.title, lines, RED if problem else _INK)

    def _short(self, message: str) -> str:
        return literal(message.removeprefix(f"{self._subject.start.name}: "), 300)

    def _caption(self, topic: str, heading: str, lines: Iterable[str] = (), colour: str = _INK) -> None:
        title, summary = self._captions[topic]
        text = "\n".join(filter(None, lines)) or " "
        if (heading, text, colour) != (title.get_text(), summary.get_text(), summary.get_color()):
            summary.set(text=text, color=colour)
            title.set(text=heading, color="black")  # which also moves it above the new lines

    def _coverage(self, answer: Answer) -> str:
        frames, n_read = answer.question.frames, answer.n_frames
        if not answer.results:
            return ""
        if answer.question.topic == "files":
            n_files = len(self._subject.file_starts) - 1
            part = (
                ""
                if answer.is_final and not answer.problem
                else f"the first {len(answer.results['rates']):,} of "
            )
            return f"{part}{n_files:,} file{'s' * (n_files > 1)}, ungated; grey is the whole sensor"
        gate = answer.question.gate
        gated = f", gate {1e9 * gate[0]:g} to {1e9 * gate[1]:g} ns" if gate else ""
        if n_read == self._subject.n_frames:
            return f"all {n_read:,} frames{gated}"
        share = "" if n_read == len(frames) else f" ({min(99, 100 * n_read / len(frames)):.2g} % read)"
        return f"frames {frames.start:,} to {frames.start + n_read - 1:,}{share}{gated}"

    def _emptied_pairs(self) -> Axes:
        """`clear` would also make all ticks anew, which is slow."""
        ax = self.axes["pairs"]
        for artist in filter(None, (*ax.lines, *ax.collections, *ax.texts, ax.get_legend())):
            artist.remove()
        ax.relim()
        ax.set_autoscale_on(True)
        return ax

    def _say(self, text: str) -> None:
        ax = self._emptied_pairs()
        ax.set_axis_off()
        ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color=GREY, fontsize=9.5)

    def _draw_map(self, answer: Answer) -> Caption:
        ax, rates = self.axes["map"], pixel_rates(answer.results["hitmap"])
        for image in list(ax.images):
            image.colorbar.remove()  # type: ignore[union-attr]
            image.remove()
        draw_map(ax, rates)
        ax.apply_aspect()  # a click that comes before the next drawing must find the pixel on show
        ax.set_autoscale_on(False)  # the user's zoom stays
        ax.images[0].set_mouseover(False)  # `describe` gives the value, with its error
        return self._map_caption()

    def _map_caption(self) -> Caption:
        sums = [
            f"{name.upper()} {self._rate_of(pixels)}"
            for name in REGION_COLOURS
            if (pixels := getattr(self._state, name))
        ]
        return Caption(
            _TITLES["map"], "; ".join(sums) + " of camera time" * bool(sums and self._rate_unit == "/s")
        )

    def _rate_of(self, pixels: Group) -> str:
        """Of these pixels together, without the masked ones."""
        hitmap = self.shown["map"].results["hitmap"]
        at = self._subject.start.positions(np.array(pixels))
        rates, errors = (each.values.ravel()[at] for each in (pixel_rates(hitmap), hitmap["rate_error"]))
        if np.isnan(rates).all():
            return "not observed"
        if "saturated_frames" in hitmap and hitmap["saturated_frames"].values.ravel()[at].any():
            return f"at least {short(np.nansum(rates))} {self._rate_unit} (saturated)"
        return f"{with_error(np.nansum(rates), np.sqrt(np.nansum(errors**2)))} {self._rate_unit}"

    def describe(self, pixel: tuple[int, int]) -> str:
        has_rate = "map" in self.shown and self.shown["map"].results and self.holds(pixel)
        return f"row {pixel[0]}, column {pixel[1]}" + (f": {self._rate_of((pixel,))}" if has_rate else "")

    def holds(self, pixel: tuple[int, int]) -> bool:
        return pixel[0] in self._subject.start.rows and pixel[1] in self._subject.start.cols

    def _draw_files(self, answer: Answer) -> None:
        if not answer.results:
            return
        ax, starts, frames = self.axes["files"], self._subject.file_starts, self._state.frames
        rates = answer.results["rates"].reshape(len(answer.results["rates"]), -1)
        if not len(self._curves["files"]["all"].get_xdata()):
            ax.set_xlim(-0.5, len(starts) - 1.5)
        for name, curve in self._curves["files"].items():
            pixels = np.array(getattr(self._state, name, ())).reshape(-1, 2)
            values = rates if name == "all" else rates[:, self._subject.start.positions(pixels)]
            # Of a long run, only the new files are averaged over the whole sensor.
            known = curve.get_ydata() if name == "all" else []
            seen = np.isfinite(values[len(known) :])
            with np.errstate(invalid="ignore"):
                means = values[len(known) :].sum(axis=1, where=seen, dtype=float) / seen.sum(axis=1)
            curve.set_data(np.arange(len(rates)), np.concatenate([known, means]))
            curve.set_marker("o" if len(starts) <= _MOST_MARKERS else "")
        self._fit_y("files")
        low, high = np.interp([frames.start, frames.stop], starts, np.arange(len(starts))) - 0.5
        self._spans["files"][0].set(x=low, width=(high - low) * (len(frames) < self._subject.n_frames))

    def _draw_arrivals(self, answer: Answer) -> Caption | None:
        ax, curves, question = self.axes["arrivals"], self._curves["arrivals"], answer.question
        is_first = not ax.get_xlabel()
        for curve in curves.values():
            curve.set_data([], [])
        if not answer.results:
            return None
        result = answer.results["arrival_histogram"]
        corrected = np.isfinite(result["photons"].values).sum() >= np.isfinite(result["counts"].values).sum()
        values = result["photons" if corrected else "counts"].reset_coords(drop=True)
        time_ns = result["time"].values / PS_PER_NS
        groups = {name: pixels for name in REGION_COLOURS if (pixels := getattr(question, name))}
        for name, pixels in groups.items():
            rows, cols = (xr.DataArray(list(each), dims="pixel") for each in zip(*pixels, strict=True))
            curves[name].set_data(time_ns, values.sel(row=rows, col=cols).sum("pixel").values)
        if not groups:
            curves["all"].set_data(time_ns, values.sum(["row", "col"]).values)
        if is_first:
            # Without a period, the axis runs to the largest code that there could be.
            filled = np.flatnonzero(values.sum(["row", "col"]).values)
            last = -1 if number(result, "period_s") > 0 or not len(filled) else filled[-1]
            half_bin = number(result, "bin_s") * 1e9 / 2
            ax.set_xlim(time_ns[0] - half_bin, time_ns[last] + half_bin)
        self._fit_y("arrivals")
        what = f"{'photons' if corrected else 'hits'} in {short(number(result, 'bin_s') * 1e12)} ps"
        finish_chart(ax, "arrival time [ns]", what, legend=False)
        whose = " and ".join(map(str.upper, groups)) or "the whole sensor"
        return Caption(f"{_TITLES['arrivals']} of {whose}")

    def _fit_y(self, topic: str) -> None:
        """From zero, so that noise does not pass for a change."""
        values = np.concatenate([curve.get_ydata() for curve in self._curves[topic].values()])
        self.axes[topic].set_ylim(0, 1.15 * values.max(where=np.isfinite(values), initial=0) or 1)

    def _draw_pairs(self, answer: Answer) -> Caption | None:
        if not answer.results:
            return None
        ax, results = self._emptied_pairs(), answer.results
        ax.set_axis_on()
        caption = coincidence_views.counts(ax, results.get("fit_peak", results["coincidences"]))
        groups = "; ".join(
            f"{name.upper()} {literal(format_pixels(list(getattr(answer.question, name))), 22)}"
            for name in REGION_COLOURS
        )
        rate = self._short(answer.problem) or _pair_rate(results["pair_statistics"])
        lines = [groups, *textwrap.wrap(rate, _LINE_LETTERS, max_lines=2, placeholder="…"), caption.summary]
        return Caption(caption.title, "\n".join(lines))


def _pair_rate(result: xr.Dataset) -> str:
    rate, upper = number(result, "pair_rate"), number(result, "pair_rate_upper")
    if np.isfinite(rate):
        return f"pair rate {with_error(rate, number(result, 'pair_rate_error'))} /s of open shutter"
    why = next((line.partition(": ")[2] for line in reasons_of(result) if not line.startswith("dark:")), "")
    return f"pair rate {f'at most {short(upper)} /s' if np.isfinite(upper) else 'unknown'}. {literal(why)}"


def _outline(pixels: Group) -> NDArray[np.float64]:
    """The ends (x, y) of the edges that only one of the pixels has, with NaN between two edges."""
    edges: set[Any] = set()
    for row, col in pixels:
        left, right, low, high = col - 0.5, col + 0.5, row - 0.5, row + 0.5
        edges ^= {((x, low), (x, high)) for x in (left, right)} | {
            ((left, y), (right, y)) for y in (low, high)
        }
    return np.array([(*edge, (np.nan, np.nan)) for edge in edges]).reshape(-1, 2)
