"""Keeps a run that was copied in part from looking like a whole one, and tidies up after a killed copy."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kelpiex._camera.names import UNFINISHED
from kelpiex._hdf5.publish import publishing
from kelpiex._util.permissions import Access

_PARTIAL = re.compile(r"(.*)\.[0-9a-f]{12}\.partial", re.DOTALL)
_SHORTEST_CUT_NAME = 190  # in bytes


@contextmanager
def unfinished_until_done(targets: Sequence[Path], access: Access) -> Iterator[None]:
    """Puts a marker file beside these raw files while the block writes them. A kill or an error leaves it."""
    marker = targets[0].with_name(targets[0].name + UNFINISHED)
    remove_partials(marker.parent, [marker.name])
    missing = [target for target in targets if not target.exists()]
    is_ours = bool(missing) and not marker.exists()
    if is_ours:
        with publishing(marker, overwrite=True) as partial:
            access.create(partial)
    try:
        yield
    except BaseException:
        if is_ours and not any(target.exists() for target in missing):
            with suppress(OSError):
                marker.unlink()
        raise
    if marker.exists():
        marker.unlink()


def remove_partials(folder: Path, names: Collection[str]) -> None:
    """Deletes what a killed command left of the files with these names."""
    with suppress(OSError):
        for filename in os.listdir(folder):
            if filename.endswith(".partial") and filename not in names and (match := _PARTIAL.fullmatch(filename)):
                is_cut = len(os.fsencode(match[1])) >= _SHORTEST_CUT_NAME
                if match[1] in names or (is_cut and any(name.startswith(match[1]) for name in names)):
                    (folder / filename).unlink()
