"""Refuses requests that cannot be meant or cannot fit."""

from numbers import Integral, Real

from kelpiex._util.errors import KelpieError

_ALWAYS_FITS = 100_000_000  # Python itself takes more; such a request is spared a slow import


def readable_size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:,.1f} MB"


def require_memory(n_bytes: int, what: str, remedy: str) -> None:
    if n_bytes <= _ALWAYS_FITS:
        return
    import distributed

    limit = distributed.system.MEMORY_LIMIT // 2  # the machine's, or less in a container or a batch job
    if n_bytes > limit:
        raise KelpieError(
            f"{what} needs {readable_size(n_bytes)}, more than half of the memory at hand "
            f"({readable_size(limit)}). {remedy}"
        )


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, Real) and not isinstance(value, bool):
        whole = isinstance(value, Integral) or float(value).is_integer()
        if whole and low <= float(value) <= high:
            return int(float(value))
    raise KelpieError(f"{name} is {value!r}. Give a whole number from {low:,} to {high:,}.")


def seconds(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high:
        return float(value)
    raise KelpieError(
        f"{name} is {value!r}. Give a time in seconds from {low:g} to {high:g}; 200 ns is 200e-9."
    )
