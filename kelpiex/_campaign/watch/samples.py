"""Reduces each file to the singles and time differences that the live section shows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

import kelpiex as kx
from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._camera.programs import TIMESTAMP_PROGRAMS
from kelpiex._campaign.job import Job
from kelpiex._runs.entry import Entry
from kelpiex._util.errors import KelpieError

DEFAULT_WINDOW_S = 25e-9
PEAK_HALF_WIDTH_PS = 3000  # the tails of a real peak reach this far
_MOST_BINS = 400
_SIGNIFICANT = 5  # standard deviations that chance does not give anywhere in a window

Floats = NDArray[np.float64]
Groups = tuple[Sequence[tuple[int, int]], Sequence[tuple[int, int]]]


class Differences(NamedTuple):
    """A histogram of time differences, summed over the pairs of pixels."""

    delta_ps: Floats
    counts: Floats
    accidentals: Floats
    accidentals_variance: Floats

    @classmethod
    def total(cls, each: "Sequence[Differences]") -> "Differences":
        return cls(each[0].delta_ps, *np.sum([one[1:] for one in each], axis=0))

    def peak_bins(self) -> NDArray[np.bool_]:
        """Selects the bins around the most significant excess, or around zero where there is none."""
        near = abs(self.delta_ps[:, None] - self.delta_ps)
        narrow = near <= PEAK_HALF_WIDTH_PS / 3
        scale = self.counts.sum() / max(self.accidentals.sum(), 1)  # flicker lifts every bin
        sigmas = narrow @ (self.counts - scale * self.accidentals) / np.sqrt(narrow @ self.variance + 1)
        centre = sigmas.argmax() if sigmas.max() >= _SIGNIFICANT else len(near) // 2
        return np.asarray(near[centre] <= PEAK_HALF_WIDTH_PS)

    @property
    def variance(self) -> Floats:
        return self.counts + self.accidentals_variance

    def pairs_in(self, peak: NDArray[np.bool_]) -> tuple[float, float]:
        """Returns the counts above the accidentals, and their error.

        True pairs displace accidentals and flicker adds to them, so the sidebands give their scale.
        """
        (counts, accidentals, variance), (side_counts, side_accidentals, side_variance) = (
            [float(values[bins].sum()) for values in self[1:]] for bins in (peak, ~peak)
        )
        if side_accidentals <= accidentals:  # too few to improve on the shifted frames
            return counts - accidentals, (max(counts, 1) + variance) ** 0.5
        scale, share = side_counts / side_accidentals, accidentals / side_accidentals
        error = (
            max(counts, 1) + scale**2 * variance + share**2 * (side_counts + scale**2 * side_variance)
        ) ** 0.5
        return counts - scale * accidentals, error


class Sample(NamedTuple):
    """What the live section keeps of one file."""

    n_frames: int
    singles: dict[str, int]  # the hits of each group, or of the whole sensor
    differences: Differences | None
    notes: tuple[str, ...]


def sample_of(job: Job, entry: Entry, groups: Groups | None) -> tuple[Sample, xr.Dataset]:
    """Returns a file's sample and hitmap. The file is opened alone, so a damaged one hides no other."""
    alone = replace(job, listing=replace(job.listing, entries=[entry], whole_folder=False))
    ds, notes = alone.dataset(), [note.text for note in alone.run.notes if not note.asked_for]
    options = {"hitmap": {"drop_idle": job.choices.drop_idle}}
    results = None
    if groups and job.program in TIMESTAMP_PROGRAMS:
        try:
            both = options | {"coincidences": _coincidence_options(job, groups)}
            results = kx.analyse(ds, list(both), options=both).compute()
        except KelpieError as error:
            notes.append(f"No coincidences: {error}")
    if results is None:
        results = kx.analyse(ds, list(options), options=options).compute()

    hitmap = results["hitmap"].to_dataset()
    hits = hitmap.hits.transpose("row", "col").values
    singles = {"sensor": int(hits.sum())}
    if groups:
        pixels = (np.unique(group, axis=0).T for group in groups)
        singles = {name: int(hits[*each].sum()) for name, each in zip("AB", pixels, strict=True)}
    differences = _differences(results["coincidences"].to_dataset()) if "coincidences" in results else None
    results.children = {}  # parents and children keep each other, and so their arrays, alive
    return Sample(int(hitmap.n_frames.max()), singles, differences, tuple(notes)), hitmap


def _coincidence_options(job: Job, groups: Groups) -> dict[str, Any]:
    """Returns the run's own options, with bins that are wide enough for the counts of a few files."""
    choices = job.choices
    own = choices.options.get("coincidences", {})
    window_s = own.get("window_s") or choices.window or DEFAULT_WINDOW_S
    code_s = NOMINAL_CODE_PS * 1e-12
    calibration = own.get("calibration", choices.calibration)
    return {
        "a": groups[0],
        "b": groups[1],
        "pairing": own.get("pairing", choices.pairing),
        "wrap": own.get("wrap", choices.wrap),
        "window_s": window_s,
        "bin_s": (2 * int(window_s / code_s / _MOST_BINS) + 3) * code_s,
        "calibration": calibration and job.inputs.calibration(calibration)[0],
    }


def _differences(result: xr.Dataset) -> Differences:
    counts = result["counts"].transpose("lag", "pair", "delta").values[0].sum(axis=0).astype(np.float64)
    # A masked pair has no counts, and NaN accidentals.
    accidentals, variance = (
        np.nansum(result[name].transpose("pair", "delta").values ** power, axis=0)
        for name, power in (("background", 1), ("residual_error", 2))
    )
    return Differences(result["delta"].values, counts, accidentals, np.maximum(variance - counts, 0))
