"""The provenance of a run or result: where it comes from, what was done to it, and what it rests on.

A Dataset carries its provenance as text attributes, which xarray and HDF5 hand on. This module alone
reads and writes them.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import xarray as xr

from kelpiex._schema.opened import from_opened
from kelpiex._util.errors import first_few

OWN_RUN = "run"  # the role of the run that a result was measured on
ATTRIBUTES = ("run", "run_id", "notes", "method", "derived_notes", "filters", "gated", "inputs")
_SEVERITY = ("", "warn", "fail")

# A "caution" names something that was skipped, dropped or assumed. A "method" note only says how the result
# was made, and raises no warning. A "derived" note was found from the sums, so pooling finds it anew.
NoteKind = Literal["caution", "method", "derived"]


class Note(NamedTuple):
    text: str  # one line
    kind: NoteKind = "caution"


class Input(NamedTuple):
    """A run that a result rests on, with the verdict of its checks if that was "warn" or "fail"."""

    role: str  # the keyword that took it, such as "either" or "calibration", or OWN_RUN
    run: str
    verdict: str = ""
    checks: tuple[str, ...] = ()  # those that gave this verdict

    def __str__(self) -> str:
        found = "failed" if self.verdict == "fail" else "has a warning from"
        finding = f", which {found} the checks ({', '.join(self.checks)})" if self.verdict else ""
        return f"{self.role}: {self.run}{finding}"


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """An immutable record. Read it with `of`, add to it, and turn it back into attributes with `attrs`."""

    run: str = ""
    run_ids: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()
    filters: tuple[str, ...] = ()  # a sentence for each filter that the hits went through
    gates: tuple[str, ...] = ()  # those filters that are time gates
    inputs: tuple[Input, ...] = ()  # other runs, and the own run if its checks warned or failed

    @classmethod
    def of(cls, source: xr.Dataset | xr.DataArray | xr.DataTree | Mapping[Any, Any]) -> "Provenance":
        """Read the record of a run, a result or their attributes.

        A group of a tree also gets the verdict of the computed `quality` result beside it.
        """
        attrs: Any = source.attrs if isinstance(source, xr.Dataset | xr.DataArray | xr.DataTree) else source

        def lines(key: str) -> tuple[str, ...]:
            return tuple(filter(None, str(attrs.get(key, "")).splitlines()))

        kinds: dict[str, NoteKind] = dict.fromkeys(lines("derived_notes"), "derived")
        kinds |= dict.fromkeys(lines("method"), "method")
        record = cls(
            run=str(attrs.get("run", "")),
            run_ids=tuple(str(attrs.get("run_id", "")).split()),
            notes=_distinct_notes(Note(line, kinds.get(line, "caution")) for line in lines("notes")),
            filters=lines("filters"),
            gates=lines("gated"),
            inputs=_parsed_inputs(attrs.get("inputs")),
        )
        for node in source.siblings.values() if isinstance(source, xr.DataTree) else ():
            if _is_computed_quality(node) and node.attrs.get("run") == attrs.get("run"):
                record = record.checked_by(node)
        return record

    @classmethod
    def joined(cls, records: Iterable["Provenance"]) -> "Provenance":
        """The record of a result that combines several, as pooling does."""
        first, *others = each = list(records)
        return cls(
            run=first_few(list(dict.fromkeys(one.run for one in each))),
            run_ids=tuple(dict.fromkeys(run_id for one in each for run_id in one.run_ids)),
            notes=_distinct_notes(note for one in each for note in one.notes),
            filters=first.filters if all(one.filters == first.filters for one in others) else (),
            gates=first.gates if all(one.gates == first.gates for one in others) else (),
            inputs=_distinct_inputs(entry for one in each for entry in one.inputs),
        )

    @property
    def name(self) -> str:
        """What an error message calls the run or result."""
        return self.run or "The result"

    @property
    def cautions(self) -> list[str]:
        """The notes that are repeated wherever the result is used."""
        return [note.text for note in self.notes if note.kind != "method"]

    @property
    def verdict(self) -> str:
        """The worst verdict on any run behind the result: "fail", "warn", or "" if none is known."""
        return _worst(each.verdict for each in self.inputs)

    def noting(self, *texts: str, kind: NoteKind = "caution") -> "Provenance":
        """Add a note for each line of `texts`. Empty and repeated lines are passed over."""
        added = (Note(line, kind) for text in texts for line in text.splitlines() if line)
        return replace(self, notes=_distinct_notes([*self.notes, *added]))

    def without_derived_notes(self) -> "Provenance":
        return replace(self, notes=tuple(note for note in self.notes if note.kind != "derived"))

    def filtered(self, description: str, *, is_gate: bool = False) -> "Provenance":
        gates = (*self.gates, description) if is_gate else self.gates
        return replace(self.noting(description), filters=(*self.filters, description), gates=gates)

    def using(self, *parts: xr.Dataset | xr.DataTree, **options: Any) -> "Provenance":
        """Add what the result rests on.

        `parts` are other results of the same run, whose inputs are taken over. Each of `options` that is
        a run or a result becomes an input under its keyword, and the others are passed over.
        """
        inputs = [*self.inputs, *(each for part in parts for each in Provenance.of(part).inputs)]
        for role, option in options.items():
            if isinstance(option, xr.Dataset | xr.DataTree):
                its = Provenance.of(option)
                if not any(each.role == OWN_RUN for each in its.inputs):
                    inputs.append(Input(role, its.run))
                inputs += [each._replace(role=role) if each.role == OWN_RUN else each for each in its.inputs]
        return replace(self, inputs=_distinct_inputs(inputs))

    def checked_by(self, quality: xr.Dataset | xr.DataTree) -> "Provenance":
        """Add the verdict of the run's own checks, if they warned or failed."""
        quality = from_opened(quality)
        verdicts = dict(zip(quality["check"].values.flat, quality["verdict"].values.flat, strict=True))
        if not (worst := _worst(verdict for verdict in verdicts.values() if verdict in _SEVERITY)):
            return self
        checks = tuple(str(check) for check, verdict in verdicts.items() if verdict == worst)
        own = Input(OWN_RUN, quality.attrs.get("run", ""), str(worst), checks)
        return replace(self, inputs=_distinct_inputs([own, *self.inputs]))

    def attrs(self, others: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
        """The record as attributes, together with those of `others` that are no part of a record."""
        if_any = {
            "method": "\n".join(note.text for note in self.notes if note.kind == "method"),
            "derived_notes": "\n".join(note.text for note in self.notes if note.kind == "derived"),
            "filters": "\n".join(self.filters),
            "gated": "\n".join(self.gates),
            "inputs": json.dumps([each._asdict() for each in self.inputs]) if self.inputs else "",
        }
        return {
            **{key: value for key, value in (others or {}).items() if key not in ATTRIBUTES},
            **({"run": self.run, "run_id": " ".join(self.run_ids)} if self.run or self.run_ids else {}),
            "notes": "\n".join(note.text for note in self.notes),
            **{key: text for key, text in if_any.items() if text},
        }


def attrs_from(result: xr.Dataset | xr.DataTree, /, *notes: str, **options: Any) -> dict[Any, Any]:
    """The attributes of something that is made from `result`, with more notes and inputs."""
    return Provenance.of(result).noting(*notes).using(**options).attrs(result.attrs)


def _is_computed_quality(node: xr.DataTree) -> bool:
    if node.attrs.get("analysis") != "quality" or "verdict" not in node:
        return False
    # A lazy result has not been read yet, but a file that was opened lazily has its verdicts.
    return node["verdict"].chunks is None or "source" in node["verdict"].encoding


def _parsed_inputs(text: Any) -> tuple[Input, ...]:
    try:
        return tuple(Input(e["role"], e["run"], e["verdict"], tuple(e["checks"])) for e in json.loads(text))
    except (ValueError, TypeError, KeyError):
        return ()  # a user's own Dataset may mean something else by this attribute


def _worst(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=_SEVERITY.index, default="")


def _distinct_notes(notes: Iterable[Note]) -> tuple[Note, ...]:
    by_text: dict[str, Note] = {}
    for note in notes:
        by_text.setdefault(note.text, note)
    return tuple(by_text.values())


def _distinct_inputs(inputs: Iterable[Input]) -> tuple[Input, ...]:
    """A run that is listed with a verdict is not also listed without one."""
    inputs = list(dict.fromkeys(inputs))
    judged = {(each.role, each.run) for each in inputs if each.verdict}
    return tuple(each for each in inputs if each.verdict or (each.role, each.run) not in judged)
