"""What the page says about one results file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xarray as xr

from kelpiex._errors import KelpieError
from kelpiex._layout.shared import SETTINGS
from kelpiex._measurements.quality.quality import worst
from kelpiex._plot.style import number
from kelpiex._plot.views import named_views
from kelpiex._report.images import Picture, picture
from kelpiex._store.results import load

# The views on the page, where a result has them, and their captions.
_SHOWN = {
    "hitmap": {"drift": "Drift", "map": "Hitmap"},
    "dcr": {"map": "Dark count rate", "distribution": "Dark count rate, sorted"},
    "crosstalk": {"map": "Cross-talk"},
    "code_histogram": {"histogram": "Code histogram"},
    "coincidences": {"peak": "Coincidences"},
    "calibrate_tdc": {"dnl": "DNL", "inl": "INL", "delay": "Pixel delays", "times": "Code times"},
    "fit_peak": {"peak": "Coincidence peak", "centres": "Peak centres"},
    "find_pairs": {"pairs": "Pixel pairs", "crosstalk": "Cross-talk by offset"},
    "full_sensor": {"map": "Full sensor"},
}
# For each kind, the columns of the table that it fills, and from which variables.
_HEADLINES = {
    "dcr": {"median_dcr": "median_dcr", "hot_fraction": "hot_fraction"},
    "crosstalk": {"crosstalk": "pooled_crosstalk", "crosstalk_error": "pooled_crosstalk_error"},
    "fit_peak": {"n_coincidences": "n_coincidences", "peak_sigma": "sigma", "car": "car"},
}


@dataclass
class Entry:
    name: str
    verdict: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # by the catalogue's column names
    source: str = ""
    error: str = ""
    scan: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    checks: list[tuple[str, str, str]] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    crosstalk: list[xr.Dataset] = field(default_factory=list)  # the pooled values alone
    unlisted: bool = False  # a result of reprocess that no catalogue names


def entry_name(relative: str) -> str:
    return relative.rpartition(".")[0] or relative


def read_entry(path: Path, name: str) -> Entry:
    """One file at a time is in memory; only text and images are kept."""
    tree = load(path)
    results = {str(group): node.to_dataset() for group, node in tree.children.items()}
    entry = Entry(name, values=_values(list(results.values())), unlisted="fingerprint" in tree.attrs)
    entry.source = ", ".join(dict.fromkeys(filter(None, (r.attrs.get("run") for r in results.values()))))
    lines = (line for result in results.values() for line in result.attrs.get("notes", "").splitlines())
    entry.notes = list(dict.fromkeys(filter(None, lines)))
    for group, result in results.items():
        kind = result.attrs["analysis"]
        if kind == "quality":
            entry.checks += zip(
                *(result[each].values.tolist() for each in ("check", "verdict", "message")), strict=True
            )
        if kind == "crosstalk":
            entry.crosstalk.append(result[["pooled_crosstalk", "pooled_crosstalk_error"]])
        for view, caption in _views(result, results).items():
            caption = caption if group in (kind, "drift") else f"{caption}: {group}"
            try:
                entry.pictures.append(picture(caption, result, view=view))
            except (KelpieError, ValueError, ArithmeticError) as error:  # a valid file may hold any numbers
                entry.notes.append(f"The figure {caption!r} cannot be drawn. {error}")
    if verdicts := [verdict for _, verdict, _ in entry.checks if verdict]:
        entry.verdict = worst(verdicts)
    return entry


def _views(result: xr.Dataset, results: dict[str, xr.Dataset]) -> dict[str, str]:
    """Without those that would repeat another figure of the file."""
    kind, available = result.attrs["analysis"], named_views(result)
    views = {view: caption for view, caption in _SHOWN.get(kind, {}).items() if view in available}
    if result is results.get("drift") and "hitmap" in results:
        views.pop("map", None)
    # The DCR map is the hitmap in other units, and the one to show unless the run is plainly not dark.
    if {"hitmap", "dcr"} <= results.keys():
        is_dark = not results.keys() & {"crosstalk", "coincidences"}
        if result is results["hitmap" if is_dark else "dcr"]:
            views = {view: caption for view, caption in views.items() if view == "drift"}
    if result is results.get("coincidences") and "fit_peak" in results:
        views = {"window": "Coincidences, whole window"}
    if "dnl" in views:
        del views["times"]
    return views


def _values(results: list[xr.Dataset]) -> dict[str, Any]:
    """A file of `kx.save` may hold several runs. A value on which they differ is left out."""
    found: dict[str, set[Any]] = {}
    for result in results:
        kind = result.attrs["analysis"]
        values = {name: result[name].item() for name in SETTINGS if name != "start_time"}
        values |= {
            column: number(result, name)
            for column, name in _HEADLINES.get(kind, {}).items()
            if not result[name].ndim
        }
        if kind in ("hitmap", "dcr"):
            values |= {"hits": int(result["hits"].sum())}
        # These two also list the files of other runs.
        if kind not in ("crosstalk", "full_sensor") and result.sizes["file"]:
            values |= {"n_files": result.sizes["file"], "n_frames": int(result["file_frames"].sum())}
        for name, value in values.items():
            if value == value and value != "":
                found.setdefault(name, set()).add(value)
    return {name: values.pop() for name, values in found.items() if len(values) == 1}
