"""Checks the limit that `ulimit -v` sets. It must run before NumPy is imported, which may abort under it."""

import sys

from kelpiex._util.errors import KelpieError

# The libraries and threads of a small campaign on two cores map 1.2 GB, of which they use a third.
_LEAST_BYTES = 1_300_000_000


def address_space() -> int:
    """Returns how many bytes this process may map."""
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            return limit
    return sys.maxsize


def require_address_space() -> None:
    if (limit := address_space()) < _LEAST_BYTES:
        raise KelpieError(
            f"This process may use {limit / 1e9:.2f} GB of address space (ulimit -v), and kelpiex needs at "
            f"least {_LEAST_BYTES / 1e9:g} GB, and more with many cores. Raise the limit, as with "
            "`ulimit -v unlimited`, or ask the batch system for more virtual memory."
        )
