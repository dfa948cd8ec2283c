"""Keeps a run that was copied in part from looking like a whole, shorter one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kelpiex._camera.names import UNFINISHED
from kelpiex._hdf5.publish import publishing, remove_partials
from kelpiex._util.permissions import Access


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
