"""Finds the Dask client that is in use."""

import sys
from typing import Any


def active_client() -> Any:
    """Returns the Dask client that computations go to, if there is one. It does not import `distributed`."""
    if "distributed" not in sys.modules:
        return None
    import distributed  # waits, if another thread is still importing it

    try:
        client = distributed.default_client()
    except ValueError:
        return None
    return None if client.status == "closed" else client
