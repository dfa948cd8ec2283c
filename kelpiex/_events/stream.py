"""Describes an export, in any format: the hits, and what a reader must know about them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import SATURATED, SIDE
from kelpiex._engine.frames import Frames
from kelpiex._events.columns import Columns, Table
from kelpiex._schema.provenance import Provenance
from kelpiex._util.version import __version__

_PHASE = (
    "A time is a phase within one period of the reference clock, not the time since the frame began. "
    "A pixel records only its first photon in a frame."
)
_COUNTS = f"Photons are counted in each frame, and have no time within it. A count stops at {SATURATED}."
_GAPS = "Files are not contiguous: an unknown time passes between one file and the next."


class Stream(NamedTuple):
    frames: Frames
    table: Table
    batches: Iterator[Columns]
    provenance: Provenance

    @property
    def pixels(self) -> NDArray[np.int64]:
        """The exported pixels, as 32 * row + col, in rising order."""
        return np.sort(self.table.pixels[~self.frames.masked.values.ravel()])

    @property
    def description(self) -> str:
        meaning = _PHASE if self.frames.is_timestamps else _COUNTS
        return f"Hits of the Kelpie SPAD camera in the run {self.frames.name}. {meaning} {_GAPS}"

    def about(self, *notes: str) -> dict[str, Any]:
        """Returns the record of the run that the file carries as JSON."""
        frames, files = self.frames, self.frames.files.coords
        return {
            "kelpiex_version": __version__,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            **self.provenance.noting(*self.table.notes, *notes).attrs(frames.attrs),
            "description": self.description,
            "settings": frames.settings,
            "calibration": self.table.calibration or None,
            "pixels": np.stack(np.divmod(self.pixels, SIDE), axis=1),
            "file_path": files["file_path"],
            "file_frames": files["file_frames"],
        }
