"""What the page says about one results file. Only text, single numbers and images are kept."""

import gc
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
import xarray as xr

from kelpiex._camera.programs import SPAD_OF
from kelpiex._engine.kind import Kind
from kelpiex._measurements.quality.quality import worst
from kelpiex._report.figures import Group, groups_of, pictures_of
from kelpiex._report.images import Picture
from kelpiex._report.values import Value, values_of
from kelpiex._results.results import load
from kelpiex._schema.provenance import OWN_RUN, inputs_of
from kelpiex._schema.shared import SETTINGS
from kelpiex._style.style import capitalised

IS_DARK = "is_dark"  # the scan variable that the recipe's key of this name becomes
NOT_PROCESSED = "not processed"
UNCHECKED = "unchecked"
_LARGE_BYTES = 10_000_000
Darkness = Literal["dark", "assumed dark", ""]


class Check(NamedTuple):
    name: str
    verdict: str
    message: str


@dataclass(frozen=True)
class Entry:
    key: str  # the file's path within the folder
    verdict: str = UNCHECKED
    settings: Mapping[str, Any] = field(default_factory=dict)  # and totals, by the catalogue's column names
    values: Mapping[str, Value] = field(default_factory=dict)
    scan: Mapping[str, Any] = field(default_factory=dict)
    darkness: Darkness = ""
    source: str = ""
    error: str = ""
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    pictures: tuple[Picture, ...] = ()
    listings: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    scalars: tuple[tuple[Kind, xr.Dataset], ...] = ()  # of the results that are drawn beside other runs'
    of_reprocess: bool = False

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[0] or self.key

    @property
    def anchor(self) -> str:
        """It stays the same when runs are added."""
        return hashlib.sha256(ascii(self.key).encode()).hexdigest()[:10]


def read_entry(path: Path, key: str) -> Entry:
    tree = load(path)
    entry, is_large = _entry(tree, key), tree.nbytes > _LARGE_BYTES
    del tree
    if is_large:
        gc.collect()  # trees and figures are cycles of references, and Python does not weigh their arrays
    return entry


def _entry(tree: xr.DataTree, key: str) -> Entry:
    groups = groups_of(tree)
    scan = _scan(tree.attrs.get("scan", ""))
    darkness = {group.name: _darkness(group, groups, scan.get(IS_DARK)) for group in groups}
    shown = [group for group in groups if darkness[group.name] or not _is_of(group, "dark")]
    pictures, undrawn = pictures_of(shown)
    checks = tuple(_checks(groups))
    lines = [line for group in groups for line in str(group.result.attrs.get("notes", "")).splitlines()]
    runs = (str(group.result.attrs.get("run", "")) for group in groups)
    return Entry(
        key,
        verdict=worst(check.verdict for check in checks) if checks else UNCHECKED,
        settings=_settings(groups),
        values=values_of(shown),
        scan=scan,
        darkness=max(darkness.values(), default=""),
        source=", ".join(dict.fromkeys(filter(None, runs))),
        notes=tuple(dict.fromkeys(filter(None, lines + undrawn))),
        checks=checks,
        pictures=tuple(pictures),
        listings={
            group.captioned(caption): listing(group.result)
            for group in shown
            for caption, listing in (group.kind.display.listings if group.kind else {}).items()
        },
        scalars=tuple(
            (kind, result.drop_dims(list(result.dims)))
            for _, kind, result, _ in shown
            if kind and kind.display.together
        ),
        of_reprocess="fingerprint" in tree.attrs,
    )


def _scan(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):  # only `reprocess` writes it
        return {}


def _is_of(group: Group, lighting: str) -> bool:
    return group.kind is not None and group.kind.display.lighting == lighting


def _darkness(group: Group, groups: list[Group], stated: object) -> Darkness:
    """The OR or the coincidence of SPADs has no rate of the sensor's, however dark it was."""
    if not _is_of(group, "dark") or stated == "no":
        return ""
    if (program := group.result["program"].item()) and program not in SPAD_OF:
        return ""
    if stated == "yes":
        return "dark"
    run = group.result.attrs.get("run")
    is_lit = any(_is_of(other, "lit") and other.result.attrs.get("run") == run for other in groups)
    return "" if is_lit else "assumed dark"


def _checks(groups: list[Group]) -> Iterator[Check]:
    """Those of the file, and the doubt that its results took over from other runs."""
    own = [
        Check(*check)
        for _, kind, result, _ in groups
        if kind and "check" in result.dims
        for check in zip(
            *(result[name].values.tolist() for name in ("check", "verdict", "message")), strict=True
        )
    ]
    yield from (check for check in own if check.verdict)
    for each in dict.fromkeys(each for group in groups for each in inputs_of(group.result)):
        if each.verdict and not (own and each.role == OWN_RUN):
            yield Check("input", each.verdict, f"{capitalised(str(each))}.")


def _settings(groups: list[Group]) -> dict[str, Any]:
    """A file of `kx.save` may hold several runs. A value on which they differ is left out."""
    # Other results may list the files of a second run too.
    counted = {result.attrs.get("run") for _, kind, result, _ in groups if kind and kind.choice.required}
    found: dict[str, set[Any]] = {}
    for _, kind, result, _ in groups:
        if (kind and kind.choice.required) or result.attrs.get("run") not in counted:
            values = {
                name: result[name].item()
                for name in SETTINGS.keys() - {"start_time"}
                if name in result.coords and not result[name].ndim
                if result[name].dtype.kind == SETTINGS[name].dtype.kind
            }
            if kind and "hits" in result and kind.fields["hits"].adds:
                values["hits"] = int(result["hits"].sum())
            if "file_frames" in result.coords and (frames := result["file_frames"]).size:
                values |= {"n_files": frames.size, "n_frames": int(frames.sum())}
            for name, value in values.items():
                if pd.notna(value) and value != "":
                    found.setdefault(name, set()).add(value)
    return {name: values.pop() for name, values in found.items() if len(values) == 1}
