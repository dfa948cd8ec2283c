"""Writes the Python script that repeats what the explorer shows."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._camera.frame import SIDE
from kelpiex._camera.settings import is_close
from kelpiex._dataset.dataset import settings_of
from kelpiex._dataset.selection import selection_of
from kelpiex._engine.frames import Frames
from kelpiex._explore.answers import Answer, Question, Subject
from kelpiex._runs.run import Run
from kelpiex._util.units import format_pixels

_ARGUMENTS = ("nframes", "shutter_s", "frame_period_s", "clock_period_s", "time_reversed")


def script(subject: Subject, state: Question, shown: Iterable[Answer], calibration_path: str | None) -> str:
    """Users' text, such as a path, enters it only through `repr`."""
    lines = ["import kelpiex as kx", "", *_opening(subject.run, subject.start)]
    if calibration_path:
        lines.append(f"calibration = kx.load_calibration({calibration_path!r})")
    elif subject.calibration is not None:
        lines.append("# Set `calibration` to the one that kx.explore was given.")
    groups = {"a": state.a, "b": state.b}
    lines += [f"{name} = {format_pixels(list(pixels))!r}" for name, pixels in groups.items() if pixels]

    ungated = _frames("run", state.frames) if len(state.frames) < subject.n_frames else "run"
    if state.gate:
        options = {"calibration": subject.calibration, "period_s": subject.period_s}
        lines.append(f"selection = {_call('gate', ungated, *map(repr, state.gate), **options)}")
    else:
        lines.append(f"selection = {ungated}")

    answers = {each.question.topic: each for each in shown if each.results}
    lines.append("")
    if any(not each.is_final for each in answers.values()):
        lines.append("# Only some frames had been read. For all of them, leave out the isel below.")
    for topic, answer in answers.items():
        source = "run" if topic == "files" else ungated if topic == "arrivals" else "selection"
        if answer.n_frames < len(answer.question.frames):
            source = _frames(source, range(answer.n_frames))
        (name, options), *_ = subject.analyses(answer.question).items()
        if topic == "pairs":
            lines.append(f"pairs = {_call('analyse', source, repr(list(answer.results)), **options)}")
            lines += [f"{each} = pairs[{each!r}]" for each in answer.results]
            continue
        if labels := subject.labels_of(answer.question):
            source += f".sel(row={labels['row']}, col={labels['col']})"
        variable = {"map": "hitmap", "files": "by_file"}.get(topic, topic)
        lines.append(f"{variable} = {_call(name, source, **options)}")
    return "\n".join(lines) + "\n"


def _frames(source: str, frames: range) -> str:
    step = f", {frames.step}" if frames.step != 1 else ""
    return f"{source}.isel(frame=slice({frames.start}, {frames.stop}{step}))"


def _call(function: str, *arguments: str, **options: Any) -> str:
    """The groups and the calibration are variables of the script."""
    keywords = (
        f"{key}={key if key in ('a', 'b', 'calibration') else repr(value)}"
        for key, value in options.items()
        if value is not None
    )
    return f"kx.{function}({', '.join([*arguments, *keywords])})"


def _opening(ds: xr.Dataset, start: Frames) -> list[str]:
    """The lines that make `run`, if it is a plain selection of files with the settings that they state."""
    found = selection_of(ds, start.field)
    if (
        found is None
        or found.filters
        or not all(isinstance(frames, range) and frames.step > 0 for _, frames in found.pieces)
        or not _same_settings(start.settings, settings_of(found.pieces[0].run_index.run))
    ):
        return ["# Set `run` to the Dataset that kx.explore was given, since it was changed after opening."]
    parts = []
    for index, frames in found.pieces:
        assert isinstance(frames, range)
        is_whole = len(frames) == index.run.n_frames and not index.run.options.growing
        parts.append(_open_call(index.run) if is_whole else _frames(_open_call(index.run), frames))
    lines = [f"run = {parts[0]}"]
    if len(parts) > 1:
        lines = [
            "import xarray as xr",
            "",
            f"run = xr.concat([{', '.join(parts)}], 'frame', data_vars='minimal')",
        ]
    labels = {"row": start.rows.tolist(), "col": start.cols.tolist()}
    if any(each != list(range(SIDE)) for each in labels.values()):
        lines.append(f"run = run.sel(row={labels['row']}, col={labels['col']})")
    if masked := [(labels["row"][row], labels["col"][col]) for row, col in np.argwhere(start.masked.values)]:
        lines.append(f"run = kx.mask_pixels(run, {format_pixels(masked)!r})")
    return lines


def _same_settings(stated: Mapping[str, Any], opened: Mapping[str, Any]) -> bool:
    names = ("program", *(name for name in _ARGUMENTS if name in stated))
    return all(is_close(stated[name] or None, opened[name] or None) for name in names)


def _open_call(run: Run) -> str:
    options = run.options
    keywords = {name: getattr(options, name) for name in ("program", "prefix", "read_as", "header")}
    keywords |= {name: getattr(options.settings, name) for name in _ARGUMENTS}
    keywords |= {name: getattr(options, name) or None for name in ("salvage", "growing")}
    return _call("open_run", repr(run.source or [file.path for file in run.files]), **keywords)
