"""Defines the interface of a sum over frames, which every measurement starts from."""

from typing import Any, Protocol

from kelpiex._engine.tally import Totals
from kelpiex._tiles.tile import Grid, Tile


class Sum(Protocol):
    """A frozen dataclass of what is to be counted. Equal sums are made once, so it holds nothing of the run.

    Its totals must be the same however the frames are cut into tiles and tasks. One that depends on the
    order of the files, and has no dimension `file`, says so with `in_file_order = True`.
    """

    @property
    def lookahead(self) -> int:
        """The largest lag that it needs. A tile may hold more frames than that, for another sum."""

    def start(self, grid: Grid, n_files: int) -> Any:
        """The counters of one task, which has far fewer than 2**32 frames."""

    def add(self, state: Any, tile: Tile) -> None: ...

    def totals(self, state: Any) -> Totals: ...
