"""What a recipe names beside the runs."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

import kelpiex as kx
from kelpiex._campaign.recipes.choices import Choices
from kelpiex._campaign.recipes.modules import OwnAnalysis, load
from kelpiex._dataset.masks import sensor_mask
from kelpiex._engine import registry
from kelpiex._engine.kind import Kind
from kelpiex._engine.snapshot import Snapshot
from kelpiex._measurements.common.code_times import calibration_id
from kelpiex._schema.provenance import Provenance
from kelpiex._util.errors import KelpieError


class Inputs:
    """The masks, calibrations and modules of a campaign, each read once and before any work."""

    def __init__(self) -> None:
        self.kinds = registry.analyses()  # the user's own follow ours
        self.own: dict[str, Snapshot] = {}  # the user's measurements, as they were when the command began
        self._loaded: dict[tuple[str, Any], str] = {}  # the names of those, by how they were given
        self._folders: dict[Path, None] = {}  # those of the recipe
        self._file_digests: dict[tuple[Any, ...], str] = {}
        self._masks: dict[str, tuple[NDArray[np.bool_], list[str]]] = {}
        self._calibrations: dict[Path, tuple[xr.Dataset, str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker has the built-in kinds itself, and must look at the files itself."""
        return vars(self) | {"kinds": {}, "_file_digests": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.kinds = registry.analyses() | {name: each.copy().kind for name, each in self.own.items()}

    def read(self, choices: Choices) -> None:
        self.mask(choices)
        self.named(choices)
        for path in (choices.calibration, *(its.get("calibration") for its in choices.options.values())):
            if path:
                self.calibration(path)

    def named(self, choices: Choices) -> list[Kind]:
        """Those in `analyses`, and those that have a switch of their own name."""
        kinds = [self._kind(name) for name in choices.analyses or ()]
        return kinds + [
            kind
            for name, kind in self.kinds.items()
            if not self.is_own(name) and getattr(choices, name, 0) is True
        ]

    def is_own(self, analysis: str) -> bool:
        return analysis in self.own

    def _kind(self, name: str | OwnAnalysis) -> Kind:
        if isinstance(name, str):
            return self.kinds[name]
        key = str(name), name.snapshot and name.snapshot.identity
        if key not in self._loaded:
            kind, snapshot = load(name)
            if kind.analysis in self.kinds:
                raise KelpieError(
                    f"Cannot run {name}: another analysis is called {kind.analysis}. Rename it."
                )
            self._loaded[key], self.kinds[kind.analysis] = kind.analysis, kind
            self.own[kind.analysis] = snapshot
            self._folders |= dict.fromkeys(name.folders)
        return self.kinds[self._loaded[key]]

    def code_identity(self, kind: Kind, options: Mapping[str, Any]) -> list[str]:
        """Of a user's measurement, and of the files that its options name. Ours have only a version."""
        if not self.is_own(kind.analysis):
            return []
        paths = _paths_in([value for _, value in sorted((kind.options | dict(options)).items())])
        places = (os.path.join(folder, path) for path in paths for folder in (Path(), *self._folders))
        files = dict.fromkeys(self._file_digest(place) for place in places if os.path.isfile(place))
        return [self.own[kind.analysis].identity, *files]

    def _file_digest(self, path: str) -> str:
        try:
            status = os.stat(path)
            key = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if key not in self._file_digests:
                with open(path, "rb") as stream:
                    self._file_digests[key] = hashlib.file_digest(stream, "sha256").hexdigest()
            return self._file_digests[key]
        except OSError:
            return "unreadable"  # the measurement will say so, if it needs the file

    def mask(self, choices: Choices) -> tuple[NDArray[np.bool_], list[str]]:
        key = repr(choices.mask)
        if key not in self._masks:
            masks, notes = zip(*map(sensor_mask, choices.mask or [[]]), strict=True)
            self._masks[key] = np.any(masks, axis=0), [note for its in notes for note in its]
        return self._masks[key]

    def calibration(self, path: Path) -> tuple[xr.Dataset, str]:
        """The table, and a text that changes whenever its effect could."""
        if path not in self._calibrations:
            table = kx.load_calibration(path)
            verdicts = [each.verdict for each in Provenance.of(table).inputs if each.verdict]
            identity = (
                f"{calibration_id(table)} {table.model.item()} {float(table.clock_period_s)} {verdicts}"
            )
            self._calibrations[path] = table, identity
        return self._calibrations[path]


def _paths_in(value: Any) -> Iterator[str]:
    """Every text in an option, since any may name a file."""
    if isinstance(value, str | Path):
        yield os.path.expanduser(value)
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(each)
