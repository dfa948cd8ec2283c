"""One run of a campaign, with all that decides its result."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import get_args

import numpy as np
import xarray as xr
from numpy.typing import NDArray

import kelpiex as kx
from kelpiex._backend.masks import sensor_mask
from kelpiex._backend.open_run import chunked_dataset
from kelpiex._campaign.recipes.choices import Analysis, Choices
from kelpiex._campaign.recipes.patterns import values_in
from kelpiex._errors import KelpieError, first_few
from kelpiex._layout.labelled import notes_with
from kelpiex._measurements.common.code_times import calibration_id
from kelpiex._raw.listing import Listing
from kelpiex._raw.programs import EITHER_OF_BOTH, TIMESTAMP_PROGRAMS
from kelpiex._raw.run import Run, resolve
from kelpiex._raw.settings import Options
from kelpiex._store.catalog import Scan

# Starts every fingerprint, so that even the bytes of a damaged result say whose it is.
MARK = "kelpiex-reprocess:"
ALWAYS = ("hitmap", "quality")
MAX_DRIFT_FILES = 1000  # 40 kB each


class Inputs:
    """The masks and calibrations of a campaign, each read once and before any work."""

    def __init__(self) -> None:
        self._masks: dict[str, tuple[NDArray[np.bool_], list[str]]] = {}
        self._calibrations: dict[Path, tuple[xr.Dataset, str]] = {}

    def read(self, choices: Choices) -> None:
        self.mask(choices)
        self.calibration(choices)

    def mask(self, choices: Choices) -> tuple[NDArray[np.bool_], list[str]]:
        key = repr(choices.mask)
        if key not in self._masks:
            self._masks[key] = sensor_mask(choices.mask or [])
        return self._masks[key]

    def calibration(self, choices: Choices) -> tuple[xr.Dataset | None, str]:
        """With a text that changes whenever its effect could."""
        if choices.calibration is None:
            return None, ""
        if choices.calibration not in self._calibrations:
            table = kx.load_calibration(choices.calibration)
            identity = f"{calibration_id(table)} {table.model.item()} {float(table.clock_period_s)}"
            self._calibrations[choices.calibration] = table, identity
        return self._calibrations[choices.calibration]


@dataclass(eq=False)
class Job:
    name: str  # the folder below the root and the stem of the files, which patterns match
    listing: Listing
    choices: Choices
    options: Options
    inputs: Inputs
    result: str = ""  # the path of its results file within the output folder
    partners: list["Job"] = field(default_factory=list)  # the "either" runs that could be its own

    @property
    def folder(self) -> PurePosixPath:
        return PurePosixPath(self.name).parent

    @property
    def program(self) -> str | None:
        return self.options.read_as or self.listing.program or self.options.program

    @property
    def paths(self) -> list[str]:
        return [entry.file.path for entry in self.listing.entries]

    @property
    def scan(self) -> Scan:
        template = self.choices.scan_from_name
        return self.choices.scan | ((template and values_in(self.name, template)) or {})

    @property
    def scan_notes(self) -> list[str]:
        template = self.choices.scan_from_name
        fits = not template or values_in(self.name, template)
        return (
            [] if fits else [f"The name does not fit scan_from_name = {template!r}, so it gives no values."]
        )

    @cached_property
    def run(self) -> Run:
        if self.program is None:
            raise KelpieError(
                f"The name of {self.paths[0]} does not say whether it holds counts or timestamps. "
                "State the program with --program, or with read_as in the recipe."
            )
        return resolve(self.listing, self.options)

    def dataset(self) -> xr.Dataset:
        ds = chunked_dataset(self.run)
        mask, notes = self.inputs.mask(self.choices)
        ds = ds.assign_attrs(notes=notes_with(ds, *notes))
        return kx.mask_pixels(ds, mask) if mask.any() else ds

    @property
    def analyses(self) -> list[str]:
        return [name for name, obstacle in self._wanted.items() if not obstacle]

    @property
    def skipped(self) -> list[str]:
        return [f"Skipped {name}: {obstacle}" for name, obstacle in self._wanted.items() if obstacle]

    @property
    def finds_pairs(self) -> bool:
        return self.choices.find_pairs and self.program in TIMESTAMP_PROGRAMS

    @cached_property
    def _wanted(self) -> dict[str, str]:
        """The analyses that were asked for or suit the run, each with what stands in its way, if anything."""
        asked, n_files = self.choices.analyses, len(self.run.files)
        timestamps, has_groups = self.program in TIMESTAMP_PROGRAMS, self.choices.a or self.choices.find_pairs
        by_default = {"drift": n_files > 1, "coincidences": bool(has_groups or self.choices.calibration)}
        suits = {
            "crosstalk": self.program in EITHER_OF_BOTH,
            "code_histogram": timestamps,
            "coincidences": timestamps,
        }
        wanted = {
            name: ""
            for name in get_args(Analysis)
            if suits.get(name, True)
            and (by_default.get(name, True) if asked is None else name in (*ALWAYS, *asked))
        }
        obstacles = {
            "dcr": ""
            if self.run.settings.shutter_s
            else "shutter_s is unknown or 0. Give it with --shutter.",
            "crosstalk": self._partner_obstacle() if "crosstalk" in wanted else "",
            "coincidences": "" if has_groups else "there are no pixel groups. Give a and b, or find_pairs.",
        }
        if asked is None and n_files > MAX_DRIFT_FILES:
            obstacles["drift"] = f"the run has over {MAX_DRIFT_FILES:,} files. Name it in analyses to get it."
        return {name: obstacles.get(name, "") for name in wanted}

    def _partner_obstacle(self) -> str:
        if not self.partners:
            return f"the folder holds no {EITHER_OF_BOTH[str(self.program)]} run with the same prefix."
        if len(self.partners) > 1:
            names = first_few([partner.result for partner in self.partners])
            return f"the partner could be any of {names}. Give each pair its own prefix or folder."
        try:
            kx.crosstalk(both=self.dataset(), either=self.partners[0].dataset())  # lazy: only its checks run
        except KelpieError as error:
            return " ".join(str(error).splitlines())
        return ""

    def _frames_identity(self) -> tuple[object, ...]:
        run, (mask, mask_notes) = self.run, self.inputs.mask(self.choices)
        stated = run.program, tuple(run.settings), run.run_id, run.start_time
        return run.token, stated, run.notes, np.flatnonzero(mask).tolist(), mask_notes

    @cached_property
    def fingerprint(self) -> str:
        """Covers what the result depends on, and nothing else: a new calibration redoes no dark run."""
        choices = self.choices
        parts: list[object] = [kx.__version__, self._frames_identity(), self._wanted, choices.drop_idle]
        if "crosstalk" in self.analyses:
            parts.append(self.partners[0]._frames_identity())
        if "coincidences" in self.analyses:
            parts += [choices.a, choices.b, choices.coincidence_options()]
        if "coincidences" in self.analyses or self.finds_pairs:
            parts += [self.finds_pairs, self.inputs.calibration(choices)[1]]
        return MARK + hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
