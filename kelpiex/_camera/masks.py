"""Parses groups of pixels in each form that users give them, and the acquisition program's mask file."""

import json
import os
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._util.errors import KelpieError
from kelpiex._util.units import parse_pixels

# Text such as "8-9,8-9", a boolean map of the sensor, or a list of (row, col).
PixelGroup = str | ArrayLike

MAX_BYTES = 10_000_000
_KEY = f"{SIDE}x{SIDE}"


def pixel_list(name: str, pixels: object) -> NDArray[np.int64]:
    """Returns the (row, col) of a `PixelGroup`, with the shape (n, 2). A map gives them row by row."""
    expected = (
        f'Give a list of (row, col), whole numbers from 0 to {SIDE - 1}; text such as "8-9,8-9"; '
        "or a boolean map."
    )
    if isinstance(pixels, str):
        try:
            pixels = parse_pixels(pixels)
        except KelpieError as error:
            raise KelpieError(f"{name}: {error}") from None
    elif is_boolean(pixels):
        pixels = _flagged(name, pixels)
    if _is_rows_and_columns(pixels):
        raise KelpieError(
            f"{name} is a pair of arrays, as from np.where, which could be rows and columns or two pixels. "
            "Give np.argwhere(flags) as it is, or list(zip(rows, cols))."
        )
    try:
        array = np.array(list(pixels))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise KelpieError(f"{name} is not a list of pixels. {expected}") from None
    if array.shape == (0,):
        return np.empty((0, 2), np.int64)
    if array.ndim != 2 or array.shape[1] != 2 or array.dtype.kind not in "iuf":
        raise KelpieError(f"{name} is not a list of pixels. {expected}")
    outside = ~np.isin(array, np.arange(SIDE)).all(axis=1)
    if outside.any():
        raise KelpieError(f"{name} holds {tuple(array[outside][0].tolist())}, which is no pixel. {expected}")
    return array.astype(np.int64)


def is_boolean(values: Any) -> bool:
    try:
        return bool((values if hasattr(values, "dtype") else np.asarray(values)).dtype == bool)
    except ValueError:  # ragged
        return False


def _flagged(name: str, flags: Any) -> NDArray[np.int64]:
    """Returns the pixels that are True in a map.

    A labelled map may be transposed, or show a part of the sensor.
    """
    if set(getattr(flags, "dims", ())) == {"row", "col"}:
        flags = flags.transpose("row", "col")
        if {"row", "col"} <= set(getattr(flags, "coords", ())):
            labels = [flags[dim].values for dim in flags.dims]
            if any((each >= SIDE).any() for each in labels):
                raise KelpieError(
                    f"{name} has rows or columns past {SIDE - 1}, as a map of single SPADs has. "
                    "Give one flag for each of 32 x 32 pixels, such as the hot of this run's own DCR."
                )
            rows, cols = np.nonzero(flags.values)
            return np.unique(np.column_stack([labels[0][rows], labels[1][cols]]), axis=0)
    if np.shape(flags) != (SIDE, SIDE):
        raise KelpieError(
            f"{name} has the shape {np.shape(flags)}. Give one flag for each of 32 x 32 pixels."
        )
    return np.argwhere(np.asarray(flags))


def _is_rows_and_columns(pixels: object) -> bool:
    if not isinstance(pixels, tuple | list) or len(pixels) != 2:
        return False
    return any(isinstance(each, range) for each in pixels) or all(
        getattr(each, "ndim", 0) == 1 for each in pixels
    )


def _document(path: str | os.PathLike[str]) -> Any:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            if os.fstat(stream.fileno()).st_size > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
            return json.load(stream)
    except (OSError, ValueError, RecursionError) as error:
        raise KelpieError(f"Cannot read the mask {path}: {error}. Save it again as JSON.") from error


def read_mask(path: str | os.PathLike[str]) -> tuple[NDArray[np.int64], int]:
    """Returns the bad macropixels, and the number of entries in the 64 x 64 list, which is not used."""
    document = _document(path)
    masks = document.get("masks") if isinstance(document, dict) else None
    masks = {key.strip().lower(): value for key, value in masks.items()} if isinstance(masks, dict) else {}
    if masks.get(_KEY) is None:
        raise KelpieError(
            f'{path} has no list under "masks", "{_KEY}". Add one. A 64x64 mask is not used, '
            "because the order of its SPADs is unconfirmed."
        )
    per_spad = masks.get("64x64")
    return pixel_list(f"The mask {path}", masks[_KEY]), len(per_spad) if isinstance(per_spad, list) else 0


def mask_text(path: str | os.PathLike[str], pixels: NDArray[np.int64], boards: dict[str, str | None]) -> str:
    """Returns the text of a mask file with these pixels and boards.

    All else in the file at `path` is kept.
    """
    document: dict[str, Any] = dict.fromkeys(boards) | {"masks": {"64x64": []}}
    with suppress(KelpieError):
        before = _document(path)
        if isinstance(before, dict) and isinstance(before.get("masks"), dict):
            document |= before
    others = {key: value for key, value in document["masks"].items() if key.strip().lower() != _KEY}
    document |= {key: name for key, name in boards.items() if name is not None}
    return json.dumps(document | {"masks": {_KEY: pixels.tolist()} | others}) + "\n"
