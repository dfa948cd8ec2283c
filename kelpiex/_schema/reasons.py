"""Reads and writes `nan_reason`, the coordinate in which a result says why it withholds a number.

It is no attribute, because a lazy result learns the reason only when it is computed. It holds one text, and
each line is "topic: sentence". The topics in `FAULTS` concern the frames themselves, so they pass on to
whatever is pooled or made from the result. All other lines are found anew by each derivation.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._schema.labelled import variable
from kelpiex._schema.shared import CHECKED

FAULTS = ("readout", "program", "tdc_stuck", "clock", "saturation")
_LEFT_OUT = [name for name, field in CHECKED.items() if field.adds]


def reasons_of(result: xr.Dataset | xr.DataTree) -> list[str]:
    """The lines of `nan_reason`. This computes a lazy result."""
    texts = result.variables["nan_reason"].values.flat if "nan_reason" in result else ()
    return list(dict.fromkeys(line for text in texts for line in str(text).splitlines()))


def faults_of(*results: Any) -> list[str]:
    """The reasons for which these results hold no answer at all. Whatever is no result is passed over."""
    lines = [line for each in results if isinstance(each, xr.Dataset) for line in reasons_of(each)]
    return [line for line in dict.fromkeys(lines) if line.partition(":")[0] in FAULTS]


def explained(result: xr.Dataset, topic: str, sentence: str) -> xr.Dataset:
    """Add the cause of a NaN or a bound, and its remedy."""
    return _stating(result, [f"{topic}: {sentence}"])


def withheld(result: xr.Dataset, faults: Iterable[str], *, keep: Collection[Any] = ()) -> xr.Dataset:
    """State these faults. If there is one, every float variable but those in `keep` becomes NaN."""
    if faults := list(faults):
        floats = {name: each.variable for name, each in result.data_vars.items() if each.dtype.kind == "f"}
        result = result.assign(
            {
                name: each.copy(data=np.full(each.shape, np.nan, each.dtype))
                for name, each in floats.items()
                if name not in keep
            }
        )
    return _stating(result, faults)


def inheriting(result: xr.Dataset, source: xr.Dataset, /, **others: Any) -> xr.Dataset:
    """Finish a result that was made from the computed result `source`, and perhaps from others.

    It gets the numbers of frames that were left out of `source`, and is withheld if any input has a fault.
    """
    left_out = {name: variable(CHECKED[name], source[name]) for name in _LEFT_OUT if name in source}
    lacking = {name: each for name, each in left_out.items() if not each.equals(result.variables.get(name))}
    return withheld(result.assign(lacking) if lacking else result, faults_of(source, *others.values()))


def _stating(result: xr.Dataset, lines: Iterable[str]) -> xr.Dataset:
    text = "\n".join(dict.fromkeys([*reasons_of(result), *lines]))
    if "nan_reason" in result.coords and result.variables["nan_reason"].values.tolist() == [text]:
        return result  # assigning takes milliseconds in a result of many variables
    return result.assign_coords(nan_reason=variable(CHECKED["nan_reason"], text))
