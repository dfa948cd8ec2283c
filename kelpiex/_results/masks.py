"""Saves bad pixels in the acquisition program's mask format."""

import os
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._camera.masks import mask_text
from kelpiex._dataset.masks import sensor_mask
from kelpiex._hdf5.publish import publishing
from kelpiex._schema.labelled import as_result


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
        overwrite: Replaces the 32 x 32 list of a mask that is there. Its 64 x 64 list stays, and so do
            its boards' names unless you give others.

    Examples:
        >>> kx.save_mask("D0_M0.json", [(3, 20)], daughterboard="D0", motherboard="M0")
        >>> kx.save_mask("D0_M0.json", [(7, 25)], overwrite=True)
        >>> from pathlib import Path
        >>> print(Path("D0_M0.json").read_text().strip())
        {"daughterboard": "D0", "motherboard": "M0", "masks": {"32x32": [[7, 25]], "64x64": []}}
    """
    if isinstance(bad, xr.Dataset | xr.DataTree):
        result = as_result(bad, "dcr")
        bad = result.hot | result.masked
    boards = {"daughterboard": daughterboard, "motherboard": motherboard}
    text = mask_text(path, np.argwhere(sensor_mask(bad)[0]), boards)
    with publishing(path, overwrite=overwrite) as partial:
        partial.write_text(text, encoding="utf-8")
