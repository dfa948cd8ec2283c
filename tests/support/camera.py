"""Writes files as the acquisition program does: one after another, in place, under their final names."""

import json
import os
import time
from datetime import UTC, datetime

from tests import naive


class Acquisition:
    def __init__(self, folder, nframes, n_requested, *, stem="SPDC_ORT", **stated):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._stem, self.n_written = folder, stem, 0
        started = datetime.now(UTC).isoformat()
        self._record = naive.record(*stem.split("_"), n_requested, nframes, started_utc=started, **stated)
        path = folder / "metadata.json"
        self._earlier = json.loads(path.read_text(encoding="utf-8"))["runs"] if path.exists() else []

    @property
    def next_path(self):
        return self._folder / f"{self._stem}{self.n_written + 1}.bin"

    def begin(self, data):
        """The next file has its full size, and half of its data."""
        with open(self.next_path, "wb") as stream:
            stream.write(data[: len(data) // 2])
            stream.truncate(len(data))

    def write(self, data):
        time.sleep(0.02)  # file times move in steps
        self.next_path.write_bytes(data)
        self.n_written += 1
        if self.n_written == 1:
            self.close("running")

    def close(self, status="completed"):
        record = self._record | {"status": status, "n_files_written": self.n_written}
        naive.write_metadata(self._folder, *self._earlier, record, name="metadata.tmp")
        os.replace(self._folder / "metadata.tmp", self._folder / "metadata.json")
