"""What kelpiex raises and warns with."""

import warnings
from collections.abc import Sequence


class KelpieError(Exception):
    """Bad input. The message names the file, the cause and the remedy."""


class KelpieWarning(UserWarning):
    """Something was skipped, dropped or assumed. The result's `notes` say so too."""


def warn(message: str) -> None:
    warnings.warn(message, KelpieWarning, stacklevel=3)


def first_few(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Keeps a message about 10,000 files readable."""
    shown = separator.join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"
