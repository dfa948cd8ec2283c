"""Saves bad pixels in the acquisition program's mask format."""

import os
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._backend.masks import sensor_mask
from kelpiex._layout.labelled import as_result
from kelpiex._raw.masks import mask_text
from kelpiex._store.publish import publishing


def save_mask(
    path: str | os.PathLike[str],
    bad: Any,
    *,
    daughterboard: str | None = None,
    motherboard: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a JSON mask that `mask_pixels` and the acquisition program read.

    Args:
        path: The file to write.
        bad: A DCR result, whose hot and already masked pixels are bad; or what `mask_pixels` takes.
        daughterboard: The board's name, such as `"D0"`.
        motherboard: Likewise, such as `"M0"`.
        overwrite: Replaces a file that is there.
    """
    if isinstance(bad, xr.Dataset | xr.DataTree):
        result = as_result(bad, "dcr")
        bad = result.hot | result.masked
    text = mask_text(np.argwhere(sensor_mask(bad)[0]), daughterboard, motherboard)
    with publishing(path, overwrite=overwrite) as partial:
        partial.write_text(text, encoding="utf-8")
