"""One run of a campaign, with all that decides its result."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import xarray as xr

import kelpiex as kx
from kelpiex._camera.programs import TIMESTAMP_PROGRAMS
from kelpiex._camera.settings import Options
from kelpiex._campaign.inputs import Inputs
from kelpiex._campaign.recipes.analyses import Other, Wanted, wanted_for
from kelpiex._campaign.recipes.choices import Choices
from kelpiex._campaign.recipes.patterns import scan_in
from kelpiex._dataset.dataset import settings_of
from kelpiex._dataset.open_run import chunked_dataset
from kelpiex._engine.kind import Situation
from kelpiex._results.catalog import Scan
from kelpiex._runs.identity import Identity, identity_of
from kelpiex._runs.listing import Listing
from kelpiex._runs.run import Run, resolve
from kelpiex._schema.provenance import attrs_from
from kelpiex._util.errors import KelpieError

# It starts every fingerprint, so that even the bytes of a damaged result show that reprocess wrote it.
SIGNATURE = "kelpiex-reprocess:"
_PLAIN = (str, int, float, tuple, list, range)


@dataclass(eq=False)
class Job:
    name: str  # the folder below the root and the stem of the files, which patterns match
    listing: Listing
    choices: Choices
    options: Options
    inputs: Inputs
    result: str = ""  # the path of its results file within the output folder
    is_input: bool = False  # another run may take it, and then needs sums that its own result does not
    # For each analysis and keyword that takes another run: the runs that could be meant.
    candidates: dict[tuple[str, str], list["Job"]] = field(default_factory=dict)

    @property
    def folder(self) -> PurePosixPath:
        return PurePosixPath(self.name).parent

    @property
    def program(self) -> str | None:
        return self.listing.program_under(self.options)

    @property
    def paths(self) -> list[str]:
        return [entry.file.path for entry in self.listing.entries]

    @property
    def scan(self) -> Scan:
        stated = self.choices.is_dark
        lighting: Scan = {} if stated is None else {"is_dark": "yes" if stated else "no"}
        return self.choices.scan | scan_in(self.name, self.choices.scan_from_name)[0] | lighting

    @property
    def scan_notes(self) -> list[str]:
        return scan_in(self.name, self.choices.scan_from_name)[1]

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
        ds = ds.assign_attrs(attrs_from(ds, *notes))
        ds = kx.mask_pixels(ds, mask) if mask.any() else ds
        ds = ds.assign_coords(valid=True) if self.choices.keep_all_frames else ds
        most = self.choices.drop_bursts
        if most is True and self.program not in TIMESTAMP_PROGRAMS:
            note = "No bursts are left out: for counts, drop_bursts must give the most that a frame may have."
            return ds.assign_attrs(attrs_from(ds, note))
        return kx.drop_bursts(ds, max_hits=None if most is True else most) if most else ds

    def situation(self, given: Collection[str], *, named: bool) -> Situation:
        timestamps, settings = self.program in TIMESTAMP_PROGRAMS, settings_of(self.run)
        return Situation(self.program, timestamps, settings, len(self.run.files), given, named, campaign=True)

    @cached_property
    def wanted(self) -> dict[str, Wanted]:
        return wanted_for(self)

    @property
    def analyses(self) -> list[str]:
        return [name for name in self.inputs.kinds if name in self.wanted and not self.wanted[name].obstacle]

    @property
    def skipped(self) -> list[str]:
        return [f"Skipped {name}: {each.obstacle}" for name, each in self.wanted.items() if each.obstacle]

    @property
    def others(self) -> list[Other]:
        return [other for each in self.wanted.values() for other in each.others]

    @property
    def code_identities(self) -> dict[str, list[str]]:
        """Of the user's own analyses, with the files that their options name as those are now."""
        own = {name: each for name, each in self.wanted.items() if self.inputs.is_own(name)}
        return {name: self.inputs.code_identity(each.kind, each.options) for name, each in own.items()}

    @cached_property
    def file_identities(self) -> list[Identity]:
        return [identity_of(file) for file in self.run.files]

    @cached_property
    def data_identity(self) -> Identity:
        """Of the run as its analyses see it, without the masked pixels and the dropped frames."""
        mask, _ = self.inputs.mask(self.choices)
        frames = [self.choices.keep_all_frames, self.choices.drop_bursts]
        return Identity.of([np.flatnonzero(mask).tolist(), *frames], self.run.identity)

    @cached_property
    def identity(self) -> Identity:
        """Covers what the result depends on, and nothing else: a new calibration redoes no dark run."""
        inputs = (other.job.data_identity for other in self.others)
        return Identity.of(self._described(self.wanted), self.data_identity, *inputs)

    def identity_of(self, other: Other) -> Identity:
        """Of the result that this job takes from another run."""
        return Identity.of(self._described(other), other.job.data_identity)

    @property
    def fingerprint(self) -> str:
        """The identity as a result stores it."""
        return f"{SIGNATURE}{self.identity}"

    def has_fingerprint(self, stored: str) -> bool:
        return self.identity == Identity.parse(stored.removeprefix(SIGNATURE))

    def _described(self, value: Any) -> Any:
        """The analyses with their versions and options, as JSON can hold them."""
        if isinstance(value, dict):
            return {key: self._described(each) for key, each in value.items()}
        if isinstance(value, Wanted):
            defaults = {key: each for key, each in value.kind.options.items() if isinstance(each, _PLAIN)}
            options = defaults | value.options
            if not self.inputs.is_own(value.kind.analysis):
                # A keyword that a later release adds, at its default, changes no result.
                options = {key: each for key, each in options.items() if each != defaults.get(key)}
            if value.obstacle:
                return None
            code = self.inputs.code_identity(value.kind, value.options)
            return [value.kind.version, self._described(options), value.provider, *code]
        if isinstance(value, Other):
            return [value.analysis, self._described(value.wanted)]
        return self.inputs.calibration(value)[1] if isinstance(value, Path) else value
