"""The summary of a run's results. The closing table, the catalogue and the report are all drawn from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd
import xarray as xr

from kelpiex._camera.programs import SPAD_OF
from kelpiex._measurements.quality.quality import FILE_CHECKS, worst
from kelpiex._results.headlines import Value, headlines
from kelpiex._results.layout import kind_of
from kelpiex._schema.provenance import OWN_RUN, Note, Provenance
from kelpiex._schema.shared import SETTINGS

IS_DARK = "is_dark"  # the scan variable that the recipe's key of this name becomes
INPUT_CHECK = "input"  # stands for the checks of another run, on which a result rests
Darkness = Literal["dark", "assumed dark", ""]
Groups = Mapping[str, xr.Dataset]


class Check(NamedTuple):
    name: str
    verdict: str
    message: str


@dataclass(frozen=True)
class Summary:
    """It holds only text and single numbers, so that those of many runs fit into memory."""

    runs: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # and totals, by the catalogue's column names
    values: Mapping[str, Value] = field(default_factory=dict)  # the headlines, likewise
    darkness: Darkness = ""
    not_dark: tuple[str, ...] = ()  # the groups that are meant for a dark run, where this is none
    checks: tuple[Check, ...] = ()
    notes: tuple[Note, ...] = ()

    @property
    def verdict(self) -> str:
        """The worst of the checks on this run and on those that it rests on, or "" without any."""
        return worst(check.verdict for check in self.checks) if self.checks else ""

    @property
    def warnings(self) -> list[str]:
        """A line for each thing that was skipped, dropped or assumed, and for each finding of the checks."""
        findings = [
            line
            if name == INPUT_CHECK
            else f"The check {name} {'failed' if verdict == 'fail' else 'warns'}: {line}"
            for name, verdict, message in self.checks
            # What the checks on the files warn of is among the notes already.
            if verdict == "fail" or (verdict == "warn" and name not in FILE_CHECKS)
            for line in message.splitlines()
        ]
        cautions = (note.text for note in self.notes if note.kind != "method")
        return (
            sorted(text for text in cautions if not any(line.endswith(text) for line in findings)) + findings
        )


def summarise(groups: Groups, scan: Mapping[str, Any]) -> Summary:
    """Summarise the groups of one results file. `scan` has the recipe's scan variables for its run."""
    records = {name: Provenance.of(result) for name, result in groups.items()}
    darkness = {
        name: darkness_of(result, groups, scan.get(IS_DARK))
        for name, result in groups.items()
        if _lighting(result) == "dark"
    }
    return Summary(
        runs=tuple(dict.fromkeys(record.run for record in records.values() if record.run)),
        settings=_settings(groups),
        values=headlines(groups),
        darkness=max(darkness.values(), default=""),
        not_dark=tuple(name for name, found in darkness.items() if not found),
        checks=tuple(_checks(groups, records)),
        notes=Provenance.joined(records.values()).notes if records else (),
    )


def darkness_of(result: xr.Dataset, groups: Groups, stated: object) -> Darkness:
    """The OR or the coincidence of SPADs has no rate of the sensor's, however dark it was."""
    if stated == "no" or ((program := result["program"].item()) and program not in SPAD_OF):
        return ""
    if stated == "yes":
        return "dark"
    run = Provenance.of(result).run
    is_lit = any(_lighting(other) == "lit" and Provenance.of(other).run == run for other in groups.values())
    return "" if is_lit else "assumed dark"


def _lighting(result: xr.Dataset) -> str:
    return kind.display.lighting if (kind := kind_of(result)) else "any"


def _checks(groups: Groups, records: Mapping[str, Provenance]) -> Iterator[Check]:
    """Those in the file, and the verdicts that its results took over from other runs."""
    own = [
        Check(*check)
        for result in groups.values()
        if kind_of(result) and "check" in result.dims
        for check in zip(
            *(result[key].values.tolist() for key in ("check", "verdict", "message")), strict=True
        )
    ]
    yield from (check for check in own if check.verdict)
    for name, record in sorted(records.items()):
        for each in record.inputs:
            if each.verdict and not (own and each.role == OWN_RUN):
                yield Check(INPUT_CHECK, each.verdict, f"{name} rests on {each}.")


def _settings(groups: Groups) -> dict[str, Any]:
    """A file of `kx.save` may hold several runs. A value on which they differ is left out."""
    required = [result for result in groups.values() if (kind := kind_of(result)) and kind.choice.required]
    # The other results of a run may list the files of a second run too.
    counted = {Provenance.of(result).run for result in required}
    found: dict[str, set[Any]] = {}
    for result in required + [each for each in groups.values() if Provenance.of(each).run not in counted]:
        variables, kind = result.variables, kind_of(result)
        values = {
            name: variables[name].values[()] if field.type == "time" else variables[name].values.item()
            for name, field in SETTINGS.items()
            if name in result.coords and not variables[name].ndim
            if variables[name].dtype.kind == field.dtype.kind
        }
        if kind and "hits" in variables and kind.fields["hits"].adds:
            values["hits"] = int(variables["hits"].values.sum())
        if "file_frames" in result.coords and (frames := variables["file_frames"].values).size:
            values |= {"n_files": frames.size, "n_frames": int(frames.sum())}
        for name, value in values.items():
            if pd.notna(value) and value != "":
                found.setdefault(name, set()).add(value)
    return {name: values.pop() for name, values in found.items() if len(values) == 1}
