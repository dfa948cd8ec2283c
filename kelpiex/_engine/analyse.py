"""Several measurements from one read."""

from collections.abc import Callable, Sequence
from typing import Any

import xarray as xr

from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.measurement import Measurement, evaluate
from kelpiex._errors import KelpieError
from kelpiex._measurements.code_histogram import plan_code_histogram
from kelpiex._measurements.coincidences import Pixels, plan_coincidences
from kelpiex._measurements.crosstalk import crosstalk
from kelpiex._measurements.dcr import plan_dcr
from kelpiex._measurements.hitmap import plan_hitmap
from kelpiex._measurements.quality.quality import plan_quality

ANALYSES = ("hitmap", "dcr", "crosstalk", "code_histogram", "coincidences", "drift", "quality")


def analyse(
    ds: xr.Dataset,
    analyses: Sequence[str] | None = None,
    *,
    either: xr.Dataset | None = None,
    a: Pixels | None = None,
    b: Pixels | None = None,
    drop_idle: bool = False,
    **coincidence_options: Any,
) -> xr.DataTree:
    """Run several analyses in one read of the files.

    Args:
        ds: A run.
        analyses: Any of `"hitmap"`, `"dcr"`, `"crosstalk"`, `"code_histogram"`, `"coincidences"`,
            `"drift"` (the hitmap by file) and `"quality"` (the verdicts of `kelpiex check`). By
            default, all but `"drift"` that the run and the other arguments allow.
        either: The partner of a "both" run, for cross-talk.
        a: The pixels of group A, for coincidences.
        b: Those of group B.
        drop_idle: Leaves idle frames out of the live time.
        **coincidence_options: The other options of `coincidences`.

    Returns:
        A lazy DataTree with one result for each analysis. Its `compute()` is the one read.
    """
    frames = frames_of(ds)
    if (a is None) != (b is None) or (coincidence_options and a is None):
        raise KelpieError("Coincidences need both groups of pixels. Pass a= and b=.")
    if analyses is None:
        analyses = suitable(frames, has_partner=either is not None, has_groups=a is not None)
    analyses = list(dict.fromkeys([analyses] if isinstance(analyses, str) else analyses))
    if not analyses or not set(analyses) <= set(ANALYSES):
        raise KelpieError(f"analyses is {analyses}. Choose from {', '.join(ANALYSES)}.")
    if "crosstalk" in analyses and either is None:
        raise KelpieError(f"{frames.name}: cross-talk needs the partner run. Pass it as either=.")

    plans: dict[str, Callable[[], Measurement]] = {
        "hitmap": lambda: plan_hitmap(frames, drop_idle=drop_idle),
        "dcr": lambda: plan_dcr(frames, drop_idle=drop_idle),
        "crosstalk": lambda: plan_hitmap(frames, drop_idle=drop_idle),
        "code_histogram": lambda: plan_code_histogram(frames),
        "coincidences": lambda: plan_coincidences(frames, _given(a), _given(b), **coincidence_options),
        "drift": lambda: plan_hitmap(frames, by_file=True, drop_idle=drop_idle),
        "quality": lambda: plan_quality(frames, drop_idle=drop_idle),
    }
    results = dict(zip(analyses, evaluate(frames, [plans[name]() for name in analyses]), strict=True))
    if "crosstalk" in results and either is not None:
        results["crosstalk"] = crosstalk(both=results["crosstalk"], either=either, drop_idle=drop_idle)
    return xr.DataTree.from_dict(results)


def _given(pixels: Pixels | None) -> Pixels:
    return [] if pixels is None else pixels


def suitable(frames: Frames, *, has_partner: bool, has_groups: bool) -> list[str]:
    allowed = {
        "hitmap": True,
        "dcr": bool(frames.settings["shutter_s"]),
        "crosstalk": has_partner,
        "code_histogram": frames.is_timestamps,
        "coincidences": has_groups,
        "quality": True,
    }
    return [name for name, suits in allowed.items() if suits]
