"""What a result is built on, and the doubt that comes with it.

The attribute `inputs` of a result is a JSON list with one entry for each other run or result that it
rests on, and one for its own run if the checks found fault with that. Whatever copies the attributes
of a result hands it on.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import xarray as xr

from kelpiex._schema.opened import from_opened

INPUTS = "inputs"
OWN_RUN = "run"
DOUBTS = ("", "warn", "fail")  # from no known doubt to the worst


class Input(NamedTuple):
    role: str  # the keyword that took it, such as "either" or "calibration", or OWN_RUN
    run: str
    verdict: str = ""
    checks: tuple[str, ...] = ()  # those that warned or failed

    def __str__(self) -> str:
        found = "failed" if self.verdict == "fail" else "has a warning from"
        doubt = f", which {found} the checks ({', '.join(self.checks)})" if self.verdict else ""
        return f"{self.role}: {self.run}{doubt}"


def inputs_of(result: xr.Dataset | xr.DataTree) -> list[Input]:
    """For a group of a tree, the computed `quality` beside it speaks for its own run."""
    try:
        entries = json.loads(result.attrs.get(INPUTS, "[]"))
        stated = [Input(e["role"], e["run"], e["verdict"], tuple(e["checks"])) for e in entries]
    except (ValueError, TypeError, KeyError):
        stated = []  # a user's own Dataset may mean something else by this attribute
    beside = result.siblings.values() if isinstance(result, xr.DataTree) else ()
    found = [
        doubt
        for node in beside
        if node.attrs.get("analysis") == "quality" and node.attrs.get("run") == result.attrs.get("run")
        # A lazy result has not been read yet, but a file that was opened lazily has its verdicts.
        if "verdict" in node and (node["verdict"].chunks is None or "source" in node["verdict"].encoding)
        for doubt in doubt_of(node)
    ]
    return list(dict.fromkeys(found + stated))


def doubt_of(quality: xr.Dataset | xr.DataTree) -> list[Input]:
    """The entry for the run that was checked, if it needs one."""
    quality = from_opened(quality)
    verdicts = dict(zip(quality["check"].values.flat, quality["verdict"].values.flat, strict=True))
    worst = _worst(verdict for verdict in verdicts.values() if verdict in DOUBTS)
    checks = tuple(str(check) for check, verdict in verdicts.items() if verdict == worst)
    return [Input(OWN_RUN, quality.attrs.get("run", ""), str(worst), checks)] if worst else []


def verdict_of(result: xr.Dataset | xr.DataTree) -> str:
    """The worst verdict on anything that the result rests on: "fail", "warn", or "" if none is known."""
    return _worst(each.verdict for each in inputs_of(result))


def _worst(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=DOUBTS.index, default="")


def built_on(*own: xr.Dataset | xr.DataTree, **others: Any) -> dict[str, str]:
    """The attribute for a result that is made from `own`, with the runs and results among `others`.

    `attrs | built_on(histogram, dark=dark, window_s=1e-9)` passes over what is no Dataset.
    """
    inputs = [each for result in own for each in inputs_of(result)]
    for role, other in others.items():
        if isinstance(other, xr.Dataset | xr.DataTree):
            its = inputs_of(other)
            if not any(each.role == OWN_RUN for each in its):
                its.insert(0, Input(OWN_RUN, str(other.attrs.get("run", ""))))
            inputs += [each._replace(role=role) if each.role == OWN_RUN else each for each in its]
    return as_attribute(inputs)


def as_attribute(inputs: Iterable[Input]) -> dict[str, str]:
    inputs = list(dict.fromkeys(inputs))
    doubted = {each[:2] for each in inputs if each.verdict}
    entries = [each._asdict() for each in inputs if each.verdict or each[:2] not in doubted]
    return {INPUTS: json.dumps(entries)} if entries else {}
