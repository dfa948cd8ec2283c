"""Computes the result of one job, beside others."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

import dask
import xarray as xr

import kelpiex as kx
from kelpiex._campaign.job import Job
from kelpiex._campaign.result_file import Groups
from kelpiex._engine.registry import KINDS
from kelpiex._errors import KelpieError
from kelpiex._layout.labelled import labelled, notes_with
from kelpiex._measurements.coincidences import Pixels

MEMORY_BUDGET = 600_000_000
# Beside a result there are the sums that it is made of, and a copy for the file.
_COPIES = 3
_CODE_SUMS_BYTES = 70_000_000
_PAIR_SEARCH_BYTES = 300_000_000


class MemoryBudget:
    """Holds a run back until its result fits beside the others. One that never would, runs alone."""

    def __init__(self, n_bytes: int = MEMORY_BUDGET) -> None:
        self._total = self._free = n_bytes
        self._closed = False
        self._changed = threading.Condition()

    @contextmanager
    def room_for(self, n_bytes: int) -> Iterator[None]:
        n_bytes = min(n_bytes, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free >= n_bytes)
            if self._closed:
                raise CancelledError
            self._free -= n_bytes
        try:
            yield
        finally:
            with self._changed:
                self._free += n_bytes
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


@contextmanager
def computed(job: Job, budget: MemoryBudget, reads: Counter[str]) -> Iterator[Groups]:
    """The groups of the results file, within the budget. `reads` is told of the tasks that read files."""
    ds, choices = job.dataset(), job.choices
    analyses, notes = job.analyses, job.skipped
    groups: dict[str, xr.Dataset] = {}
    a: Pixels | None = choices.a
    b: Pixels | None = choices.b
    if job.finds_pairs:
        with budget.room_for(_PAIR_SEARCH_BYTES):
            groups["find_pairs"] = kx.find_pairs(ds, calibration=job.inputs.calibration(choices)[0])
        if a is None and "coincidences" in analyses:
            try:
                a, b = kx.pair_groups(groups["find_pairs"])
            except KelpieError as error:
                analyses.remove("coincidences")
                notes.append(f"Skipped coincidences: {error}")

    options = {"either": job.partners[0].dataset()} if "crosstalk" in analyses else {}
    if "coincidences" in analyses:
        options |= choices.coincidence_options()
        options |= {"a": a, "b": b, "calibration": job.inputs.calibration(choices)[0]}  # type: ignore[dict-item]
    lazy = kx.analyse(ds, analyses, drop_idle=choices.drop_idle, **options)  # type: ignore[arg-type]
    graph = lazy["hitmap"].to_dataset().hits.data.dask
    reads.update(key[0] for key in graph if isinstance(key, tuple) and key[0].startswith("fold-"))

    with budget.room_for(_COPIES * lazy.nbytes + ("time_series" in ds) * _CODE_SUMS_BYTES):
        groups = _compute(lazy) | groups
        if "coincidences" in groups:
            try:
                groups["fit_peak"] = kx.fit_peak(groups["coincidences"])
            except KelpieError as error:
                notes.append(f"Skipped fit_peak: {error}")
        groups["hitmap"] = groups["hitmap"].assign_attrs(notes=notes_with(groups["hitmap"], *notes))
        try:
            yield groups
        finally:
            groups.clear()  # the memory must be free when the budget says so


def _compute(lazy: xr.DataTree) -> dict[str, xr.Dataset]:
    """Like `lazy.compute()`, which copies every array, into a tree that only the garbage collector frees."""
    results = {str(name): node.to_dataset() for name, node in lazy.children.items()}
    chunks = {
        name: {key: array.data.to_delayed(optimize_graph=False).item() for key, array in result.items()}
        for name, result in results.items()
    }
    (arrays,) = dask.compute(chunks)
    return {
        name: labelled(KINDS[result.attrs["analysis"]], arrays[name] | dict(result.coords), result.attrs)
        for name, result in results.items()
    }
