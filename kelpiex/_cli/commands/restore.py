"""`kelpiex restore`."""

import os
from pathlib import Path

import click

from kelpiex._cli.table import print_table
from kelpiex._cli.workers import say
from kelpiex._util.errors import KelpieError


@click.command()
@click.argument("src", type=click.Path(exists=True, path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="For the files.")
def restore(src: Path, out: Path) -> None:
    """Give back the raw files of the archives at SRC, byte for byte, with their names and times.

    No raw file is overwritten. Of a damaged archive, the sound files are restored and the lost ones
    named. Run the command again to go on after an interruption.

    \b
    Example:
      kelpiex restore archive --out raw
    """
    from kelpiex._archive.index import index_of
    from kelpiex._hdf5.publish import DiskFull
    from kelpiex._tools.archive import restore as restoring
    from kelpiex._util.paths import absolute
    from kelpiex._util.permissions import mirror_folders
    from kelpiex._util.progress import progress_bar

    rows, order, n_files = {}, {}, 0
    out, root = out.expanduser(), absolute(src if src.is_dir() else src.parent)
    folders = _archives(src, out)
    for path in folders:
        try:
            index = index_of(path)
            order[path] = -restoring.metadata_time(index)
            n_files += len(index.held)
        except KelpieError as error:
            say(f"Error: {error}")
        rows[path] = (os.path.relpath(path, src) if src.is_dir() else src, "failed", 0, 0)
    with progress_bar("Restoring", n_files, "file") as bar:
        for path in sorted(order, key=order.__getitem__):
            written, status = [], "done"
            try:
                mirror_folders(root, out, folders[path].relative_to(out))
                for is_new in restoring.restore(index_of(path), folders[path]):
                    written.append(is_new)
                    bar.update()
            except DiskFull:
                raise
            except KelpieError as error:
                say(f"Error: {error}")
                status = "failed"
            rows[path] = (rows[path][0], status, sum(written), len(written) - sum(written))
    print_table(("archive", "status", "files written", "already there"), rows.values())
    raise SystemExit(int(any(row[1] == "failed" for row in rows.values())))


def _archives(src: Path, out: Path) -> dict[str, Path]:
    """Each archive, with the folder for its files."""
    from kelpiex._camera.names import ARCHIVE_ENDING, is_archive_name
    from kelpiex._util.paths import absolute, folders_under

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
