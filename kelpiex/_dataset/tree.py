"""The runs below a folder, each under the path of its node in a DataTree."""

import os
from collections import Counter
from pathlib import PurePath

from kelpiex._camera.settings import Options
from kelpiex._runs.listing import Listing
from kelpiex._runs.source import find_listings
from kelpiex._util.paths import absolute


def listings_by_node(source: str | os.PathLike[str], options: Options) -> dict[str, Listing]:
    """A run is a leaf, since xarray would make its children share its frames."""
    root = absolute(source)
    listings = find_listings(root, options)
    folders = [
        PurePath(each.folder).relative_to(root).parts if os.path.isdir(root) else () for each in listings
    ]
    plain = [(*folder, each.stem or "run") for folder, each in zip(folders, listings, strict=True)]
    taken = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}
    taken |= {path for path, n_runs in Counter(plain).items() if n_runs > 1}
    nodes = {}
    for path, listing in zip(plain, listings, strict=True):
        while path in taken:
            path = (*path[:-1], f"{path[-1]}_{listing.first_index}")
        taken.add(path)
        nodes["/" + "/".join(path)] = listing
    return nodes
