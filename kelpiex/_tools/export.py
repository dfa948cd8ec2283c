"""Opens a run and writes its hits to a file, for `kelpiex export`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kelpiex as kx
from kelpiex._events.export import export_run, writer_for
from kelpiex._util.errors import KelpieError
from kelpiex._util.progress import progress_bar


class NoPixels(KelpieError):
    """A mistake of usage, not one in the data."""


def require_target(out: Path, inputs: Iterable[Path | None], *, overwrite: bool) -> None:
    writer_for(out)
    if out.exists() and not overwrite:
        raise KelpieError(f"{out} exists. Choose another --out, or pass --overwrite.")
    if out.exists() and any(each and out.samefile(each) for each in inputs):
        raise KelpieError(f"{out} is an input of this command, and is left alone. Choose another --out.")


def export_source(
    src: Path,
    out: Path,
    opening: Mapping[str, Any],
    chosen: NDArray[np.bool_] | None,
    masks: Sequence[Path],
    calibration: Path | None,
    **writing: bool,
) -> tuple[int, int]:
    """Exports the `chosen` pixels that no mask holds. Returns the numbers of rows and of frames."""
    ds, left_out = kx.open_run(src, **opening), [*masks, *([] if chosen is None else [~chosen])]
    for each in left_out:
        ds = kx.mask_pixels(ds, each)
    if left_out and ds.masked.all():
        raise NoPixels("No pixel is left to export. Choose other --pixels, or another --mask.")
    times = kx.load_calibration(calibration) if calibration else None
    with progress_bar("Exporting", ds.sizes["frame"], "frame", unit_scale=True) as bar:
        return export_run(ds, out, calibration=times, on_frames=bar.update, **writing), ds.sizes["frame"]
