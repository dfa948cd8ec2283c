"""Refuses requests that cannot be meant or cannot fit."""

from collections.abc import Mapping
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np

from kelpiex._util.address_space import address_space
from kelpiex._util.errors import KelpieError, TooLarge
from kelpiex._util.units import parse_seconds

_ALWAYS_FITS = 100_000_000  # Python itself takes more; such a request is spared a slow import


def readable_size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:,.1f} MB"


def require_memory(n_bytes: int, what: str, remedy: str) -> None:
    if n_bytes <= _ALWAYS_FITS:
        return
    import distributed

    # The machine's, or less in a container or a batch job.
    limit = min(distributed.system.MEMORY_LIMIT, address_space()) // 2
    if n_bytes > limit:
        raise TooLarge(
            f"{what} needs {readable_size(n_bytes)}, more than half of the memory at hand "
            f"({readable_size(limit)}). {remedy}"
        )


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if _is_number(value):
        whole = isinstance(value, Integral) or float(value).is_integer()
        if whole and low <= float(value) <= high:
            return int(float(value))
    raise KelpieError(f"{name} is {value!r}. Give a whole number from {low:,} to {high:,}.")


def _is_number(value: object) -> TypeGuard[Real]:
    """Tests for a real number. NumPy's durations are refused, since they would lose their unit."""
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def seconds(name: str, value: Any, low: float, high: float) -> float:
    """Converts a number of seconds, a text such as "5ns" or a timedelta to seconds.

    A period may be "10MHz".
    """
    number = value
    if isinstance(value, str):
        try:
            number = parse_seconds(value, period="period" in name)
        except KelpieError as error:
            raise KelpieError(f"{name}: {error}") from None
    elif isinstance(value, timedelta):
        # Only pandas keeps nanoseconds, and its total_seconds rounds them away.
        number = getattr(value, "to_timedelta64", lambda: np.timedelta64(value))()
    if isinstance(number, np.timedelta64) and np.datetime_data(number.dtype)[0] not in ("generic", "M", "Y"):
        number = number / np.timedelta64(1, "s")
    if _is_number(number) and low <= float(number) <= high:
        return float(number)
    raise KelpieError(
        f"{name} is {value!r}. Give a time in seconds from {low:g} to {high:g}; 200 ns is 200e-9."
    )


def in_seconds(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Converts each `_s` argument that is text or a timedelta to seconds. The caller checks the range."""
    return {
        name: seconds(name, value, -np.inf, np.inf)
        if name.endswith("_s") and isinstance(value, str | timedelta | np.timedelta64)
        else value
        for name, value in arguments.items()
    }
