"""Which figures of a results file the page shows: every view that has a caption, once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xarray as xr

from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import analyses
from kelpiex._report.images import Picture, picture
from kelpiex._results.layout import RESULTS


class Group(NamedTuple):
    name: str
    kind: Kind | None  # None for a user's own
    result: xr.Dataset
    has_usual_name: bool  # so that its captions need not say it

    def captioned(self, caption: str) -> str:
        return caption if self.has_usual_name else f"{caption}: {self.name}"


def groups_of(tree: xr.DataTree) -> list[Group]:
    groups = []
    for node in tree.descendants:
        name, kind = node.relative_to(tree), RESULTS.kind_of(node.attrs)
        if isinstance(kind, Kind):
            # A second analysis of a kind, as the drift is of the hitmap, goes with the group of the first.
            is_usual = kind.name in tree.children and (name == kind.name or name in analyses())
            groups.append(Group(name, kind, node.to_dataset(), is_usual))
        elif node.has_data:
            groups.append(Group(name, None, node.to_dataset(), False))
    return groups


def pictures_of(groups: Sequence[Group]) -> tuple[list[Picture], list[str]]:
    """With a note on each that cannot be drawn."""
    pictures, notes = [], []
    for caption, result, view in _chosen(groups):
        try:
            pictures.append(picture(caption, result, view=view))
        except Exception as error:  # a valid file may hold any numbers, and the rest of the page is needed
            notes.append(f"The figure {caption!r} cannot be drawn. {error}")
    return pictures, notes


def _chosen(groups: Sequence[Group]) -> Iterator[tuple[str, xr.Dataset, str | None]]:
    offered = [
        (group, (group.kind.name, name), view)
        for group in sorted(groups, key=lambda group: group.kind.rank if group.kind else 0)
        if group.kind
        for name, view in group.kind.display.views.items()
        if view.caption and view.suits(group.result)
    ]
    there = {(group.result.attrs.get("run"), which) for group, which, _ in offered}
    # Where two analyses of a run draw the same, the later one stays: a fit shows its histogram too.
    distinct = {
        (view.draw, group.result.attrs.get("run"), group.has_usual_name or group.name): (group, name, view)
        for group, (_, name), view in offered
        if (group.result.attrs.get("run"), view.unless) not in there
    }
    for group, name, view in distinct.values():
        yield group.captioned(view.caption), group.result, name
    for name, kind, result, _ in groups:
        if kind is None and any(values.ndim for values in result.data_vars.values()):
            yield name, result, None
