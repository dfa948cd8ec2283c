"""The summary of a run's results. The closing table, the catalogue and the report are all drawn from it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any, Literal, NamedTuple

import pandas as pd
import xarray as xr

from kelpiex._camera.programs import SPAD_OF
from kelpiex._measurements.quality.quality import FILE_CHECKS, worst
from kelpiex._results.headlines import PLAIN_RATES, Value, as_plain_rate, headlines
from kelpiex._results.layout import kind_of
from kelpiex._schema.provenance import OWN_RUN, Input, Note, Provenance
from kelpiex._schema.reasons import reasons_of
from kelpiex._schema.shared import SETTINGS

IS_DARK = "is_dark"  # the scan variable that the recipe's key of this name becomes
INPUT_CHECK = "input"  # stands for the checks of another run, on which a result rests
Darkness = Literal["dark", "unknown", "lit"]
Groups = Mapping[str, xr.Dataset]

_DARK_WORDS = re.compile("darks?|dcr|darkcounts?")
_NEUTRAL_WORDS = re.compile("counts?|rates?|runs?|scans?|frames?|bias|[a-z]{1,2}")
# With one of these in it, a name may speak of light, of the lack of darkness, or of another sense of "dark".
_OTHER_WORDS = re.compile(
    "(light|lamp|laser|illumin|bright|flat|source|fringe|port|field|room|box|open).*|.*light"
    "|lit|leds?|spdc|no|non|not|vs|[munp]w"
)
_NOT_KNOWN_AS_DARK = (
    "These are count rates, since nothing says that the run was dark. If it was, set is_dark = true in "
    "the recipe."
)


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
    darkness: Darkness | None = None  # None without a result that is meant for a dark run
    not_dark: tuple[str, ...] = ()  # the groups of that sort whose run is not known to be dark
    checks: tuple[Check, ...] = ()
    notes: tuple[Note, ...] = ()
    reasons: tuple[str, ...] = ()  # why values are NaN or only bounds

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
    lit = {records[name].run for name, result in groups.items() if _lighting(result) == "lit"}
    darkness = {
        name: darkness_of(run, result["program"].item(), scan.get(IS_DARK), analysed_for_light=run in lit)
        for name, result in groups.items()
        if _lighting(result) == "dark"
        for run in [records[name].run]
    }
    return Summary(
        runs=tuple(dict.fromkeys(record.run for record in records.values() if record.run)),
        settings=_settings(groups),
        values=dict(_truly_labelled(headlines(groups), darkness)),
        darkness=min(darkness.values(), key=("dark", "unknown", "lit").index, default=None),
        not_dark=tuple(name for name, found in darkness.items() if found != "dark"),
        checks=tuple(_checks(groups, records)),
        notes=Provenance.joined(records.values()).notes if records else (),
        reasons=tuple(dict.fromkeys(line for result in groups.values() for line in reasons_of(result))),
    )


def darkness_of(run: str, program: str, stated: object, *, analysed_for_light: bool) -> Darkness:
    """Whether a run's rate is the dark count rate of a SPAD.

    The counts cannot tell, since a faint lamp looks like a warmer sensor. So it takes the user's word: the
    recipe's `is_dark`, which is `stated`, or else the run's name. The OR or the coincidence of SPADs counts
    as lit, however dark it was.
    """
    if stated == "no" or (program and program not in SPAD_OF):
        return "lit"
    if stated == "yes":
        return "dark"
    if analysed_for_light:
        return "lit"
    return "dark" if all(map(_is_named_dark, run.split(", "))) else "unknown"


def _is_named_dark(run: str) -> bool:
    """Such as `DCR_19V_S0C` or `dark/data_S0C`. A folder holds many runs, so its name must say no more."""
    path = PureWindowsPath(run)  # splits at both kinds of slash
    stem, folder = (
        [
            word.lower()
            for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub("(?<=[munp])W", "w", name))
        ]
        for name in (path.name, path.parent.name)
    )
    if any(map(_OTHER_WORDS.fullmatch, stem + folder)):
        return False
    telling = [word for word in folder if not _NEUTRAL_WORDS.fullmatch(word)]
    return any(map(_DARK_WORDS.fullmatch, stem)) or (
        bool(telling) and all(map(_DARK_WORDS.fullmatch, telling))
    )


def _truly_labelled(
    values: Mapping[str, Value], darkness: Mapping[str, Darkness]
) -> Iterator[tuple[str, Value]]:
    """A rate is a dark count rate only in the dark, and a bright pixel of a lit run is not hot."""
    for name, value in values.items():
        found = darkness.get(value.group, "dark")
        if found != "dark":
            value = value._replace(topic="Count rates", meaning=_NOT_KNOWN_AS_DARK)
        if found != "dark" and name in PLAIN_RATES:
            plain_name, column = as_plain_rate(name, value.column)
            yield plain_name, value._replace(column=column)
        elif found != "lit":
            yield name, value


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
    resting: dict[Input, list[str]] = {}
    for name, record in sorted(records.items()):
        for each in record.inputs:
            if each.verdict and not (own and each.role == OWN_RUN):
                resting.setdefault(each, []).append(name)
    for each, names in resting.items():
        verb = "rests" if len(names) == 1 else "rest"
        yield Check(INPUT_CHECK, each.verdict, f"{' and '.join(names)} {verb} on {each}.")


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
