"""Keeps a run that was copied in part from looking like a whole, shorter one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kelpiex._camera.names import UNFINISHED
from kelpiex._hdf5.publish import publishing


@contextmanager
def unfinished_until_done(targets: Sequence[Path]) -> Iterator[None]:
    """Marks the run of these raw files while the block writes them. A kill or an error leaves the mark."""
    mark = targets[0].with_name(targets[0].name + UNFINISHED)
    missing = [target for target in targets if not target.exists()]
    marks_it = bool(missing) and not mark.exists()
    if marks_it:
        with publishing(mark, overwrite=True) as partial:
            partial.touch()
    try:
        yield
    except BaseException:
        if marks_it and not any(target.exists() for target in missing):
            with suppress(OSError):
                mark.unlink()
        raise
    if mark.exists():
        mark.unlink()
