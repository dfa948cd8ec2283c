"""Merges the bins of a histogram of time differences, or narrows its window, without a new read."""

import math

import numpy as np
import xarray as xr

from kelpiex._engine.finished import variables_of
from kelpiex._engine.measurement import derived
from kelpiex._measurements.coincidences.coincidences import COINCIDENCES, coincidence_histogram
from kelpiex._schema.labelled import labelled
from kelpiex._schema.provenance import attrs_from
from kelpiex._schema.reasons import inheriting
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds


def rebin(
    coincidences: xr.Dataset, *, bin_s: float | None = None, window_s: float | None = None
) -> xr.Dataset:
    """Merge bins or narrow the window. The counts are those that `coincidences` would have given.

    Args:
        coincidences: A fresh or loaded result of `coincidences`.
        bin_s: The new width. It becomes the nearest odd number of old bins, which keeps zero at
            a centre and splits no bin.
        window_s: The largest bin centre to keep. By default, all bins that can be filled.

    Returns:
        A computed result of `coincidences`. What leaves the window is added to `outside`.

    Raises:
        KelpieError: The bins would be narrower, or the window wider, than they are.

    Examples:
        >>> _ = kx.simulate("fine", n_files=1, nframes=200, light=0.1, tail=False)
        >>> fine = kx.coincidences(kx.open_run("fine"), [(8, 8)], [(20, 20)], window_s=1e-9)
        >>> kx.rebin(fine, bin_s=375e-12).delta.values.tolist()
        [-749.0, -374.5, 0.0, 374.5, 749.0]
    """
    result = coincidence_histogram(coincidences)
    name, old_s = result.attrs.get("run", "The result"), float(result.bin_s)
    ratio = 1 if bin_s is None else seconds("bin_s", bin_s, 1e-13, 1e-3) / old_s
    if ratio < 0.99:
        raise KelpieError(
            f"{name}: bins of {old_s * 1e12:g} ps cannot be split. Run coincidences with that bin_s."
        )
    factor = 2 * math.floor(ratio / 2 + 1e-9) + 1
    width_ps = round(factor * old_s * 1e12, 9)
    exact = math.isclose(ratio, factor, rel_tol=0.01)
    notes = [] if exact else [f"bin_s is {width_ps:g} ps: the nearest odd number of old bins, {factor}."]

    offsets = np.rint(result.delta.values / (old_s * 1e12)).astype(np.int64)
    reach = int(min(-offsets[0], offsets[-1]))
    half_period_s = float(result.clock_period_s) / 2 if result.wrap else math.inf
    # Wrapped differences end at half a period, so outer bins that reach past it lack nothing.
    whole_period = (reach + 0.5) * old_s >= half_period_s
    half = (reach + factor // 2) // factor if whole_period else (reach - factor // 2) // factor
    window_s = None if window_s is None else seconds("window_s", window_s, 0, 1e-3)
    if window_s is not None and not (whole_period and window_s >= half_period_s):
        if window_s > (reach + 1) * old_s:
            raise KelpieError(
                f"{name}: the window is {reach * old_s * 1e9:g} ns and cannot grow. "
                "Run coincidences with that window_s."
            )
        half = min(half, math.floor(window_s * 1e12 / width_ps + 1e-9))
    if half < 0:
        raise KelpieError(
            f"{name}: the window holds no whole bin of {width_ps:g} ps about zero. Use a smaller bin_s."
        )

    new_bin = (offsets + factor // 2) // factor
    kept = np.flatnonzero(abs(new_bin) <= half)
    old = result.counts.values
    starts = np.flatnonzero(np.diff(new_bin[kept], prepend=-half - 1))
    counts = np.add.reduceat(old[..., kept[0] : kept[-1] + 1], starts, axis=-1)
    kept_sums = [
        name for name, field in COINCIDENCES.fields.items() if field.adds or name in ("contact", "code")
    ]
    sums = variables_of(result, kept_sums) | {
        "counts": counts,
        "outside": result.outside.variable + (old.sum(axis=-1) - counts.sum(axis=-1)),
        "delta": width_ps * np.arange(-half, half + 1),
        "bin_s": width_ps / 1e12,
        "window_s": half * width_ps / 1e12,
    }
    with np.errstate(divide="ignore", invalid="ignore"):
        values = derived(COINCIDENCES, sums).values
    attrs = attrs_from(result, *notes)
    rebinned = labelled(COINCIDENCES, variables_of(result, COINCIDENCES.fields) | values, attrs)
    return inheriting(rebinned, result)
