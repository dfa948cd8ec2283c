"""What a recipe names beside the runs."""

from pathlib import Path

import numpy as np
import xarray as xr
from numpy.typing import NDArray

import kelpiex as kx
from kelpiex._campaign.recipes.choices import Choices
from kelpiex._campaign.recipes.modules import Modules, OwnAnalysis
from kelpiex._dataset.masks import sensor_mask
from kelpiex._engine import registry
from kelpiex._engine.kind import Kind
from kelpiex._measurements.common.code_times import calibration_id
from kelpiex._schema.provenance import inputs_of
from kelpiex._util.errors import KelpieError


class Inputs:
    """The masks, calibrations and modules of a campaign, each read once and before any work."""

    def __init__(self) -> None:
        self.kinds = registry.analyses()  # the user's own follow ours
        self.modules = Modules()
        self._own: set[str] = set()
        self._masks: dict[str, tuple[NDArray[np.bool_], list[str]]] = {}
        self._calibrations: dict[Path, tuple[xr.Dataset, str]] = {}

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
        return analysis in self._own

    def _kind(self, name: str | OwnAnalysis) -> Kind:
        if isinstance(name, str):
            return self.kinds[name]
        kind = self.modules.kind_of(name)
        if self.kinds.setdefault(kind.analysis, kind) is not kind:
            raise KelpieError(f"Cannot run {name}: another analysis is called {kind.analysis}. Rename it.")
        self._own.add(kind.analysis)
        return kind

    def mask(self, choices: Choices) -> tuple[NDArray[np.bool_], list[str]]:
        key = repr(choices.mask)
        if key not in self._masks:
            masks, notes = zip(*map(sensor_mask, choices.mask or [[]]), strict=True)
            self._masks[key] = np.any(masks, axis=0), [note for its in notes for note in its]
        return self._masks[key]

    def calibration(self, path: Path) -> tuple[xr.Dataset, str]:
        """With a text that changes whenever its effect could."""
        if path not in self._calibrations:
            table = kx.load_calibration(path)
            doubts = [each.verdict for each in inputs_of(table) if each.verdict]
            identity = f"{calibration_id(table)} {table.model.item()} {float(table.clock_period_s)} {doubts}"
            self._calibrations[path] = table, identity
        return self._calibrations[path]
