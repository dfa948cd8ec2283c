"""Prints the warnings and errors of a campaign's runs, each once."""

import re
from collections.abc import Callable

from kelpiex._util.errors import first_few

# A number, or a list of numbers or pixels such as "(1, 15), (2, 3), and 60 more".
_NUMBERS = re.compile(r"\(?-?[0-9](?:[-0-9.,() ]|e[-+]?[0-9]|and [0-9,]+ more)*")


class Messages:
    """The runs of a scan share their warnings. So each is printed for the first run that has it.

    `close` names the other runs. Two warnings are the same if they differ only in their numbers, and two
    errors if they are equal.
    """

    def __init__(self, say: Callable[[str], None], *, for_each_run: bool = False) -> None:
        self._say, self._for_each_run = say, for_each_run
        self._runs: dict[tuple[str, ...], str] = {}  # the first run of each message
        self._printed: set[tuple[str, str]] = set()
        self._alike: dict[tuple[str, str], dict[str, None]] = {}  # by the level and the first run

    def tell(self, result: str, text: str, *, is_error: bool = False) -> None:
        run, level = result.removesuffix(".h5"), "Error" if is_error else "Warning"
        key = (level, text if is_error else _NUMBERS.sub("#", text), run if self._for_each_run else "")
        if (first := self._runs.setdefault(key, run)) != run:
            self._alike.setdefault((level, first), {})[run] = None
        elif (run, text) not in self._printed:
            self._printed.add((run, text))
            self._say(f"{level}: {run}: {text}")

    def close(self) -> None:
        for (level, first), runs in self._alike.items():
            what = "the same error as" if level == "Error" else "warnings like those of"
            self._say(f"{level}: {first_few(list(runs))}: {what} {first}. The catalogue has each run's own.")
        self._alike.clear()
