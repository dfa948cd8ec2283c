"""Finds the run that a user means by a path, a pattern, a list or a row of `find_runs`."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from kelpiex._camera.names import fold_case, is_archive_name, is_raw_name, on_disk, parse_name
from kelpiex._camera.settings import Options
from kelpiex._runs.listing import Listing, list_folder, list_tree
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.paths import absolute


def find_listing(source: Any, options: Options) -> Listing:
    """Returns the one run that `source` means.

    It is a file, folder, glob, list of files, or a row of `find_runs`.
    """
    listings = listings_of(source, options)
    where = os.fspath(source) if isinstance(source, str | os.PathLike) else listings and listings[0].folder
    if not listings and options.growing:
        raise KelpieError(f"{where or 'The list'} holds no finished raw file yet. Try again in a moment.")
    if not listings:
        raise KelpieError(
            f"{where or 'The list'} holds no raw .bin files. Give the folder that holds them; "
            "kx.find_runs searches the folders below."
        )
    left = pick(listings, options)
    latest = [each for each in left if not each.is_left_over]
    if len(left) == 1:
        return left[0]
    if len(latest) == 1 and len({(each.folder, fold_case(each.stem), each.settings) for each in left}) == 1:
        # No option tells the rerun from what it left over, so the rerun is taken, with a warning.
        latest[0].notes = [
            n._replace(asked_for=False) if n.topic == "left_over" else n for n in latest[0].notes
        ]
        return latest[0]
    choices = first_few(left or listings, 20, "\n  ")
    if left:
        pattern = os.path.join(left[0].folder, f"{left[0].stem}*.bin")
        raise KelpieError(
            f'{where} holds {len(left)} runs. Choose one with a pattern such as "{pattern}", with program= '
            "and prefix=, or with a row of kx.find_runs; xr.concat joins runs that belong together:"
            f"\n  {choices}"
        )
    raise KelpieError(
        f"{where} holds no run with program={options.program!r} and prefix={options.prefix!r}. "
        f"Choose one of these, and use read_as= if its tag is wrong:\n  {choices}"
    )


def find_listings(path: str, options: Options) -> list[Listing]:
    """Returns every chosen run in a folder and below it, or that of a file."""
    listings = list_tree(path, options) if os.path.isdir(path) else listings_of(path, options)
    if not listings:
        raise KelpieError(f"{path} holds no raw .bin files. Check the path.")
    if chosen := [listing for listing in listings if pick([listing], options)]:
        return chosen
    raise KelpieError(f"{path} holds no run with that program and prefix. `kelpiex ls` lists its runs.")


def pick(listings: list[Listing], options: Options) -> list[Listing]:
    if options.prefix is not None:
        # The exact prefix goes first, since "a" and "a " can lie side by side.
        wanted = fold_case(str(options.prefix))
        exact = [each for each in listings if fold_case(each.prefix).rstrip("_") == wanted.rstrip("_")]
        listings = exact or [
            each for each in listings if fold_case(each.prefix).strip("_ ") == wanted.strip("_ ")
        ]
    if options.program is None:
        return listings
    tagged = [listing for listing in listings if listing.program == options.program]
    return tagged or [listing for listing in listings if listing.program is None]


def listings_of(source: Any, options: Options) -> list[Listing]:
    if hasattr(source, "paths") and hasattr(source, "folder"):
        # The whole folder gives the run its notes, as long as it still holds exactly these files.
        names = [_below(source.folder, path) for path in source.paths]
        for listing in list_folder(os.path.realpath(source.folder), options):
            found = [_below(listing.folder, entry.file.path) for entry in listing.entries]
            if found == names or (options.growing and names[0] in found):
                return [listing]
        source = source.paths
    if isinstance(source, str | os.PathLike):
        path = absolute(source)
        if os.path.isdir(path):
            return list_folder(os.path.realpath(path), options)
        source = [_followed(path)] if os.path.lexists(path) else _expand(path)
    if not isinstance(source, Iterable):
        raise KelpieError(f"Cannot open {source!r}. Give a file, folder, glob, list or row of kx.find_runs.")

    by_folder: dict[str, list[str]] = defaultdict(list)
    real = cache(os.path.realpath)
    for item in source:
        if not isinstance(item, str | os.PathLike) or not os.path.isfile(on_disk(os.path.expanduser(item))):
            raise KelpieError(
                f"{item} is not a file. A list must name raw files; of kx.find_runs, pass one row."
            )
        folder, filename = os.path.split(os.path.expanduser(item))
        by_folder[real(folder)].append(filename)
    return [listing for folder, names in by_folder.items() for listing in list_folder(folder, options, names)]


def _below(folder: str, path: str) -> str:
    """Returns a file's name, after that of its archive."""
    return path.removeprefix(folder).lstrip(os.sep)


def _followed(path: str) -> str:
    """Follows a link such as `latest.bin` to its target, whose name and folder say what it holds."""
    target = os.path.realpath(path)
    own, its = (parse_name(os.path.basename(each)) for each in (path, target))
    return target if os.path.isfile(target) and its.program and (not own.program or own == its) else path


def _expand(pattern: str) -> list[str]:
    """Returns the files that match a pattern.

    Brackets in folder names are literal, so that `run[1]` never means `run1`. Case is ignored.
    """
    folders, name = os.path.split(pattern)
    real = cache(os.path.realpath)  # a pattern can reach one folder both by its name and by a link
    found = map(os.path.split, glob.glob(os.path.join(folders.replace("[", "[[]"), "*")))
    candidates = sorted(
        {
            os.path.join(real(folder), each)
            for folder, each in found
            if is_raw_name(each) or is_archive_name(each)
        }
    )
    for spelling in (name.replace("[", "[[]"), name):
        matches = [p for p in candidates if fnmatchcase(fold_case(os.path.basename(p)), fold_case(spelling))]
        if matches:
            return matches
    raise KelpieError(f"{pattern} does not exist and matches no .bin file. Check the path.")
