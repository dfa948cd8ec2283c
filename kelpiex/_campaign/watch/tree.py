"""Notices changes in the raw folders from sizes and times alone, without opening a file."""

import os
import time
from contextlib import suppress

from kelpiex._camera.metadata import FILENAMES
from kelpiex._camera.names import is_raw_name, is_scratch
from kelpiex._runs.acquisitions import QUIET_S
from kelpiex._util.errors import KelpieError
from kelpiex._util.paths import folders_under

_SHORTEST_PAUSE_S = 0.1
_LOOKING_SHARE = 0.1


class Tree:
    def __init__(self, root: str) -> None:
        self._root = root
        self._states: dict[str, int] = {}
        self._newest_ns: dict[str, int] = {}
        self._quiet_at: dict[str, float] = {}
        self._next_look = 0.0

    def changed(self) -> set[str]:
        """The folders that may hold other finished files than at the last call.

        A large tree is looked through less often. In between, only its newest folder is looked at.
        """
        start = time.monotonic()
        looks_at_all = start >= self._next_look
        folders = self._all_folders() if looks_at_all else self.newest_first()[:1]
        changed = {folder for folder in folders if self._has_changed(folder)}
        if looks_at_all:
            self._next_look = start + (time.monotonic() - start) / _LOOKING_SHARE
        # A last file can become finished by being left alone.
        quiet = {folder for folder, due in self._quiet_at.items() if due <= start}
        self._quiet_at = {folder: due for folder, due in self._quiet_at.items() if folder not in quiet}
        self._quiet_at |= dict.fromkeys(changed, time.monotonic() + QUIET_S + 0.5)
        return changed | quiet

    def next_change(self, patience_s: float) -> set[str]:
        """Empty if nothing changes in that time."""
        deadline = time.monotonic() + patience_s
        while True:
            start = time.monotonic()
            if (changed := self.changed()) or start >= deadline:
                return changed
            time.sleep(max(_SHORTEST_PAUSE_S, min(time.monotonic() - start, 1)))

    def newest_first(self) -> list[str]:
        """The folders that hold raw files."""
        return sorted(self._newest_ns, key=self._newest_ns.__getitem__, reverse=True)

    def _all_folders(self) -> list[str]:
        found = []
        with suppress(KelpieError):  # a network drive can be away for a while
            found = [folder for folder, _ in folders_under(self._root)]
        return list(dict.fromkeys([*found, *self._states]))

    def _has_changed(self, folder: str) -> bool:
        files = {}
        with suppress(OSError):
            for name in os.listdir(folder):
                if (is_raw_name(name) and not is_scratch(name)) or name.lower() in FILENAMES:
                    # Not scandir: on Windows it gives the size that a file had when it was created.
                    with suppress(OSError):
                        status = os.stat(os.path.join(folder, name))
                        files[name] = status.st_size, status.st_mtime_ns
        before = self._states.pop(folder, None)
        self._newest_ns.pop(folder, None)
        if times := [mtime_ns for name, (_, mtime_ns) in files.items() if is_raw_name(name)]:
            self._states[folder], self._newest_ns[folder] = hash(frozenset(files.items())), max(times)
        return self._states.get(folder) != before
