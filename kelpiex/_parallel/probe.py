"""Checks each worker when it arrives. It imports nothing heavy, so the answer is quick."""

import os

from kelpiex._util.version import __version__


def probe(paths: list[str]) -> tuple[str, list[str]]:
    """Returns this worker's version of kelpiex, and those of the paths that it cannot read."""
    return __version__, [path for path in paths if not os.access(path, os.R_OK)]
