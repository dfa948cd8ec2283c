"""The acquisition program's pixel mask file."""

import json
import os

import numpy as np
from numpy.typing import NDArray

from kelpiex._errors import KelpieError
from kelpiex._raw.frame import SIDE

MAX_BYTES = 10_000_000
_KEY = f"{SIDE}x{SIDE}"


def pixel_list(name: str, pixels: object) -> NDArray[np.int64]:
    """Checks a list of (row, col), and returns it with the shape (n, 2)."""
    expected = f"Give a list of (row, col), whole numbers from 0 to {SIDE - 1}."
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


def read_mask(path: str | os.PathLike[str]) -> tuple[NDArray[np.int64], int]:
    """The bad macropixels, and the number of entries in the 64 x 64 list, which is not used."""
    try:
        with open(path, "rb") as stream:
            if os.path.getsize(path) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
            document = json.load(stream)
    except (OSError, ValueError, RecursionError) as error:
        raise KelpieError(f"Cannot read the mask {path}: {error}. Save it again as JSON.") from error
    masks = document.get("masks") if isinstance(document, dict) else None
    masks = {key.strip().lower(): value for key, value in masks.items()} if isinstance(masks, dict) else {}
    if masks.get(_KEY) is None:
        raise KelpieError(
            f'{path} has no list under "masks", "{_KEY}". Add one. A 64x64 mask is not used, '
            "because the order of its SPADs is unconfirmed."
        )
    per_spad = masks.get("64x64")
    return pixel_list(f"The mask {path}", masks[_KEY]), len(per_spad) if isinstance(per_spad, list) else 0


def mask_text(pixels: NDArray[np.int64], daughterboard: str | None, motherboard: str | None) -> str:
    masks = {_KEY: pixels.tolist(), "64x64": []}
    return json.dumps({"daughterboard": daughterboard, "motherboard": motherboard, "masks": masks}) + "\n"
