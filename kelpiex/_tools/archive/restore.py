"""Writes the files that an archive holds back to disk, each tested against its checksum."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from kelpiex._archive.index import Index, index_of
from kelpiex._archive.reader import Original, archived_file, content_of, open_blocks
from kelpiex._camera.metadata import FILENAMES
from kelpiex._camera.names import (
    ARCHIVE_ENDING,
    UNFINISHED,
    is_archive_name,
    is_raw_name,
    is_scratch,
    parse_name,
)
from kelpiex._camera.reader import RawFile
from kelpiex._hdf5.publish import DiskFull, publishing, remove_partials
from kelpiex._runs.archived_folder import checksum_of
from kelpiex._runs.unfinished import unfinished_until_done
from kelpiex._tools.archive.plan import dated_name
from kelpiex._tools.archive.records import MERGED_BY, document_in, merged
from kelpiex._util.errors import KelpieError, first_few, warn
from kelpiex._util.interrupts import stop_if_asked
from kelpiex._util.paths import absolute, folders_under
from kelpiex._util.permissions import Access, access_of, mirror_folders
from kelpiex._util.progress import progress_bar


def restore_all(src: Path, out: Path, say: Callable[[str], None]) -> list[tuple[object, str, int, int]]:
    """Restores every archive at `src`.

    Returns for each its name, its status, and how many files were written and were already there.
    """
    rows, order, n_files = {}, {}, 0
    out, root = out.expanduser(), absolute(src if src.is_dir() else src.parent)
    folders = _archives(src, out)
    for path in folders:
        try:
            index = index_of(path)
            order[path] = -metadata_time(index)
            n_files += len(index.held)
        except KelpieError as error:
            say(f"Error: {error}")
        rows[path] = (os.path.relpath(path, src) if src.is_dir() else src, "failed", 0, 0)
    with progress_bar("Restoring", n_files, "file") as bar:
        for path in sorted(order, key=order.__getitem__):
            written, status = [], "done"
            try:
                mirror_folders(root, out, folders[path].relative_to(out))
                for is_new in restore(index_of(path), folders[path]):
                    written.append(is_new)
                    bar.update()
            except DiskFull:
                raise
            except KelpieError as error:
                say(f"Error: {error}")
                status = "failed"
            rows[path] = (rows[path][0], status, sum(written), len(written) - sum(written))
    return list(rows.values())


def _archives(src: Path, out: Path) -> dict[str, Path]:
    """Returns each archive, with the folder for its files."""
    root = absolute(src)
    if not src.is_dir():
        return {root: out}
    found = {
        os.path.join(folder, name): out / os.path.relpath(folder, root)
        for folder, names in folders_under(root)
        for name in sorted(filter(is_archive_name, names))
    }
    if not found:
        raise KelpieError(f"{src} holds no archive, whose name ends in {ARCHIVE_ENDING}. Check the path.")
    return found


def metadata_time(index: Index) -> int:
    """Returns the time of the archive's metadata.json. The archive with the newest is restored first."""
    return max((each.mtime_ns for name, each in index.held.items() if name.lower() in FILENAMES), default=0)


def restore(index: Index, folder: Path) -> Iterator[bool]:
    """Yields for each file whether it was written. Damage costs only the files that it lies in."""
    return _Restoring(index, folder).files()


class _InTheWay(KelpieError):
    """Another file has the name."""


class _Restoring:
    def __init__(self, index: Index, folder: Path) -> None:
        self._index, self._folder = index, folder
        self._access = access_of([index.path], folder)
        self._run = [n for n in index.held if is_raw_name(n) and not (parse_name(n).stray or is_scratch(n))]
        self._is_new = not all((folder / name).exists() for name in self._run) or any(
            (folder / f"{name}{UNFINISHED}").exists() for name in self._run[:1]
        )
        self._beside_other_data = self._met_damage = self._lost_a_time = False

    def files(self) -> Iterator[bool]:
        index, targets = self._index, [self._folder / name for name in self._run]
        markers = [name for name in index.held if name.endswith(UNFINISHED)]
        names = sorted((n for n in index.held if n not in markers), key=lambda n: n.lower() in FILENAMES)
        remove_partials(self._folder, index.held)
        lost: dict[str, KelpieError] = {}
        with unfinished_until_done(targets, self._access) if targets else nullcontext():
            for name in names:
                try:
                    yield self._metadata(name) if name.lower() in FILENAMES else self._file(name, name)
                except DiskFull:
                    raise
                except KelpieError as error:
                    lost[name] = error
                    self._beside_other_data |= isinstance(error, _InTheWay)
            if lost:
                causes = first_few(
                    [f"{name} is not restored. {error}" for name, error in lost.items()], 5, "\n"
                )
                raise KelpieError(f"{causes}\nNot restored from {index.path}: {', '.join(lost)}.")
        for name in markers:
            yield self._file(name, name)
        if index.damage or self._met_damage:
            warn(f"{index.path} is damaged, but all its files are restored. Archive them again.")
        if self._lost_a_time:
            warn(f"The disk of {self._folder} refuses to set times, so its files have the time of restoring.")

    def _file(self, name: str, new_name: str) -> bool:
        member, target = self._index.members[name], self._folder / new_name
        if os.path.lexists(target):
            if self._is_restored(name, target):
                return False
            raise _InTheWay(f"{target} exists and differs, and is never overwritten. Choose another --out.")
        with open_blocks(self._index.path) as blocks:
            chunks = (chunk.data for chunk in Original(blocks, member).checked_chunks())
            self._write(target, chunks, member.mtime_ns, self._access & self._index.access_of(name))
        self._met_damage |= blocks.used_spare
        return True

    def _is_restored(self, name: str, target: Path) -> bool:
        member = self._index.members[name]
        if not target.is_file() or (status := target.stat()).st_size != member.size:
            return False
        return checksum_of(RawFile(str(target), status.st_size, status.st_mtime_ns)) == member.checksum

    def _write(
        self, target: Path, chunks: Iterable[Any], mtime_ns: int, access: Access, *, overwrite: bool = False
    ) -> None:
        with publishing(target, overwrite=overwrite) as partial:
            access.create(partial)
            with open(partial, "wb") as stream:
                for chunk in chunks:
                    stop_if_asked()
                    stream.write(chunk)
            try:
                os.utime(partial, ns=(mtime_ns, mtime_ns))
            except OSError:
                self._lost_a_time = True

    def _metadata(self, name: str) -> bool:
        """Restores metadata.json.

        Beside another version it gets a name of its own, and that version gets the records that it lacks.
        """
        index, target = self._index, self._folder / name
        if not os.path.lexists(target) or self._is_restored(name, target):
            return self._file(name, name)
        own = target.with_stem(f"{target.stem} ({os.path.basename(index.path).removesuffix(ARCHIVE_ENDING)})")
        if os.path.lexists(own) and not self._is_restored(name, own):
            own = own.with_name(dated_name(own.name, index.members[name].mtime_ns))
        remove_partials(self._folder, [own.name])
        if is_written := self._file(name, own.name):
            warn(f"{target} differs from the one in {index.path}, which is restored as {own.name}.")
        if target.is_file() and not self._beside_other_data:
            self._add_records(name, target)
        return is_written

    def _add_records(self, name: str, target: Path) -> None:
        try:
            present, time_ns = target.read_bytes(), target.stat().st_mtime_ns
        except OSError as error:
            raise KelpieError(f"Cannot read {target}: {error.strerror}. Check its permissions.") from error
        archived = content_of(archived_file(self._index, name))
        if not (both := merged(present, archived, self._run, overrule=self._is_new)):
            return
        access, kept = access_of([target], self._folder), ""
        if MERGED_BY not in (document_in(present) or ()):
            copy = dated_name(name, time_ns, os.listdir(self._folder))
            remove_partials(self._folder, [copy])
            self._write(target.with_name(copy), [present], time_ns, access)
            kept = f" What it held before is kept as {copy}."
        access &= self._access & self._index.access_of(name)
        self._write(target, [both], max(time_ns, self._index.members[name].mtime_ns), access, overwrite=True)
        warn(f"{target} has gained the records of the files in {self._index.path}.{kept}")
