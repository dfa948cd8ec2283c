"""The verdicts on a run: what opening it found, and what one read of its frames shows."""

import textwrap
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._camera.settings import Note
from kelpiex._engine.checks import LeftOut
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View, always
from kelpiex._engine.measurement import Plan
from kelpiex._engine.registry import register
from kelpiex._measurements.calibration.code_histogram import CodeSum
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.quality.checks import DATA_CHECKS, Finding, Sums
from kelpiex._measurements.quality.steadiness import FrameSums, SquaredCounts, Steadiness
from kelpiex._measurements.rates.gaps import doubtful_frames, gap_sums
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import (
    MAP,
    PIXELS,
    PROVENANCE,
    VERDICTS,
)
from kelpiex._schema.spec import Field, coordinate
from kelpiex._style.style import GREEN, GREY, ORANGE, RED, Caption, literal, variable, with_dims

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"pass": GREEN, "warn": ORANGE, "fail": RED}

# For each topic of the notes: the verdict on a note, and what it means that there is none.
FILE_CHECKS = {
    "file_sizes": ("warn", "Every file holds all its frames."),
    "numbering": ("warn", "No gaps or duplicates."),
    "strays": ("warn", "No copies or resource files."),
    "header": ("warn", "Every file starts with a valid header or a frame."),
    "metadata": ("warn", "Nothing in metadata.json is in doubt."),
    "nframes": ("warn", "nframes is stated, or exact from the replay."),
    "tail": ("fail", "No tail that was looked at contradicts nframes."),
}


def file_findings(notes: Iterable[Note]) -> dict[str, Finding]:
    notes = list(notes)
    findings = {}
    for check, (verdict, all_well) in FILE_CHECKS.items():
        found = [note for note in notes if note.topic == check]
        verdict = "fail" if any(note.damage or note.fails for note in found) else verdict
        findings[check] = (verdict, "\n".join(note.text for note in found)) if found else ("pass", all_well)
    return findings


def worst(verdicts: Iterable[str]) -> str:
    """A skipped check does not count against a run."""
    return max(("pass" if verdict == "skip" else verdict for verdict in verdicts), key=VERDICTS.index)


def _plan(frames: Frames, *, drop_idle: bool = False) -> Plan:
    """Shares its sums with the hitmap and the code histogram, so that it adds little to their read."""
    findings = file_findings(note for run in frames.files.runs for note in run.notes)
    if not frames.files.runs or frames.files.n_of_lost_origin:
        unknown = ("skip", "It is not known which files these frames are of.")
        findings = {check: unknown if found[0] == "pass" else found for check, found in findings.items()}
    gated = bool(Provenance.of(frames.attrs).gates)
    settings = frames.settings | {"drop_idle": drop_idle, "gated": gated and not frames.is_compiled}
    paths = frames.files.coords["file_path"]
    finish = partial(_finish, findings=findings, pixels=frames.pixels, settings=settings, paths=paths)
    return Plan(
        [
            hit_sum(frames, drop_idle=drop_idle),
            CodeSum(ungated=gated) if frames.is_timestamps else SquaredCounts(),
            FrameSums(),
            LeftOut(),
            *gap_sums(frames, drop_idle=drop_idle),
        ],
        frames.pixels | {"check": [*FILE_CHECKS, *DATA_CHECKS]},
        finish,
        optional=["timestamps"] if frames.is_timestamps else [],
    )


def _finish(
    maps: xr.Dataset,
    second: xr.Dataset,
    by_frame: xr.Dataset,
    left_out: xr.Dataset,
    *gaps: xr.Dataset,
    findings: dict[str, Finding],
    pixels: dict[str, Any],
    settings: dict[str, Any],
    paths: list[str],
) -> dict[str, Any]:
    observed = maps["n_frames"].values > 0
    rows, cols = np.nonzero(observed)
    codes = None
    if "code_counts" in second:
        by_code = second.variables["code_counts"].values.reshape(second.sizes["code"], -1)
        codes = (by_code if observed.all() else by_code.compress(observed.ravel(), axis=1)).T
    sums = Sums(
        pixels=list(zip(pixels["row"][rows].tolist(), pixels["col"][cols].tolist(), strict=True)),
        program=settings["program"],
        shutter_s=settings["shutter_s"],
        clock_period_s=settings["clock_period_s"],
        hits=maps["hits"].values[observed],
        n_frames=maps["n_frames"].values[observed],
        idle_frames=int(maps["idle_frames"]),
        doubtful_frames=doubtful_frames(*gaps),
        left_out=tuple(left_out["frames"].values.tolist()[:2]),
        drop_idle=settings["drop_idle"],
        gated=settings["gated"],
        saturated=maps["saturated_frames"].values[observed] if codes is None else None,
        squares=second.squares.values[observed] if codes is None else None,
        codes=codes,
        steadiness=Steadiness.of(by_frame, paths),
    )
    nothing = ("skip", "No pixel was observed.")
    findings = findings | {
        name: check(sums) if observed.any() else nothing for name, check in DATA_CHECKS.items()
    }
    stuck = np.zeros(observed.shape, bool)
    if codes is not None and observed.any():
        stuck[observed] = sums.stuck.pixels
    verdicts, messages = zip(*findings.values(), strict=True)
    return {"verdict": verdicts, "message": messages, "stuck": stuck}


def _draw(ax: "Axes", result: xr.Dataset) -> Caption:
    verdict, message = (with_dims(variable(result, name), "check") for name in ("verdict", "message"))
    checks = verdict["check"].values.tolist()
    # The messages are cut to the room that there is; a letter is about half as wide as it is high.
    letters = max(20, int(ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi * 72 / 4.6))
    for line, (word, text) in enumerate(zip(verdict.values.ravel(), message.values.ravel(), strict=False)):
        colour = _COLOURS.get(word, GREY)
        place: dict[str, Any] = {
            "va": "center",
            "fontsize": "small",
            "textcoords": "offset points",
            "in_layout": False,
        }
        box = {"boxstyle": "round,pad=0.2", "facecolor": colour, "edgecolor": "none"}
        ax.annotate(
            literal(word), (0, line), (14, 0), ha="center", color="white", weight="bold", bbox=box, **place
        )
        text = textwrap.shorten(str(text), letters, placeholder=" …")
        ax.annotate(literal(text), (0, line), (34, 0), **place)
    ax.set_yticks(range(len(checks)), [literal(check) for check in checks], fontsize="small")
    ax.set(xticks=[], xlim=(0, 1), ylim=(len(checks) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    counts = {word: int((verdict == word).sum()) for word in ("fail", "warn", "pass", "skip")}
    return Caption("Quality", ", ".join(f"{n} {word}" for word, n in counts.items() if n))


QUALITY = register(
    Kind(
        name="quality",
        rank=1000,
        fields={
            "check": coordinate("text", ("check",), "check"),
            "verdict": Field(VERDICTS, ("check",), "verdict"),
            "message": Field("text", ("check",), "what the check found"),
            "stuck": Field("bool", MAP, "pixel whose TDC never stopped", optional="timestamps"),
        }
        | PIXELS
        | PROVENANCE,
        computation=Computation(version=5, plan=_plan),
        choice=Choice(by_default=always, required=True, recipe_keys={"drop_idle": "drop_idle"}),
        display=Display(views={"verdicts": View(_draw)}),
    )
)
