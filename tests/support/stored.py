"""Files that released versions wrote."""

import tarfile
from pathlib import Path

FORMATS = Path(__file__).parents[1] / "formats"


def version_1(folder):
    """Unpacks `results-v1-all.h5` and the output folder `campaign-v1`."""
    with tarfile.open(FORMATS / "version-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
