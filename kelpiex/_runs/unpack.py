"""Decodes one file into plain arrays, for scripts written against dapkel."""

import os

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.blocks import TILE, tiles
from kelpiex._camera.frame import PIXELS, SIDE, Field, decode
from kelpiex._camera.settings import Options
from kelpiex._runs.run import resolve
from kelpiex._runs.source import find_listing
from kelpiex._util.errors import warn
from kelpiex._util.limits import require_memory


def unpack(
    filepath: str | os.PathLike[str], nframes: int, compute_time_series: bool = True
) -> tuple[NDArray[np.float64] | None, NDArray[np.float64]]:
    """Decode the first frames of one file, as dapkel's function of this name does.

    A header is skipped. Only one of the two arrays means anything for a given program;
    `open_run` picks it for you.

    Args:
        filepath: A raw `.bin` file.
        nframes: How many frames to decode.
        compute_time_series: False skips the time codes.

    Returns:
        `time_series` (None if skipped) and `photon_counts`, float64 of shape (32, 32, nframes).

    Examples:
        >>> _ = kx.simulate("short", n_files=1, nframes=100, tail=False)
        >>> from pathlib import Path
        >>> time_series, _ = kx.unpack(next(Path("short").glob("*.bin")), 100)
        >>> time_series.shape
        (32, 32, 100)
    """
    options = Options.of(nframes=nframes)
    run = resolve(find_listing([filepath], options), options)
    (file,) = run.files
    for note in run.notes:
        if note.topic != "metadata":  # no setting is used here
            warn(note.text)

    fields: list[Field] = ["photon_counts", "time_series"] if compute_time_series else ["photon_counts"]
    require_memory(8 * PIXELS * file.nframes * len(fields), f"Unpacking {file.path}", "Use kx.open_run.")
    arrays = {field: np.empty((file.nframes, SIDE, SIDE)) for field in fields}
    scratch = np.empty((TILE, SIDE, SIDE), np.int16)
    for start, words in tiles(file, 0, file.nframes):
        for field, array in arrays.items():
            decode(words, field, scratch[: len(words)])
            array[start : start + len(words)] = scratch[: len(words)]
    views = {field: array.transpose(1, 2, 0) for field, array in arrays.items()}
    return views.get("time_series"), views["photon_counts"]
