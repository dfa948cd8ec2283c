"""Keeps the fits that a recipe asks for up to date, in the folder `fits` of the results."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import xarray as xr

from kelpiex._campaign.output import FITS
from kelpiex._campaign.recipes.choices import Fit
from kelpiex._campaign.recipes.modules import OwnAnalysis, described, imported
from kelpiex._campaign.result_file import require_ours
from kelpiex._hdf5.publish import DiskFull
from kelpiex._hdf5.reader import open_file, text_attrs
from kelpiex._hdf5.writer import write_file
from kelpiex._results.catalog import load_catalog
from kelpiex._results.layout import RESULTS
from kelpiex._runs.identity import digest
from kelpiex._scans.fit_scan import fit_scan
from kelpiex._scans.load_scan import load_scan
from kelpiex._scans.stored import status_of
from kelpiex._util.errors import KelpieError, KelpieWarning
from kelpiex._util.version import __version__

_SIGNATURE = "kelpiex-fit:"


def write_fits(fits: Sequence[Fit], out: Path, say: Callable[[str], None]) -> list[str]:
    """Returns why each fit that cannot be made has failed. A fit of results that have changed is removed."""
    stored = {path: _fingerprint_in(path) for path in sorted((out / FITS).glob("*.h5"))}
    if not fits and not any(stored.values()):
        return []
    runs = load_catalog(out)
    of_runs = _SIGNATURE + digest(
        [runs.status.tolist(), [[each, status_of(out / each)] for each in runs.result]]
    )
    outdated = {path for path, its in stored.items() if its and not its.startswith(of_runs)}
    failures = []
    for fit in fits:
        path = out / FITS / f"{fit.stem}.h5"
        fingerprint = of_runs + digest([__version__, repr(fit)])
        # A user's function may have changed under its name.
        if stored.get(path) == fingerprint and isinstance(fit.model, str):
            continue
        try:
            overwrite = require_ours(path, _SIGNATURE)
            outdated |= {path} if overwrite else set()
            groups = {"fit": _fitted(fit, out, say)}
            write_file(path, RESULTS, groups, overwrite=overwrite, attrs={"fingerprint": fingerprint})
            outdated.discard(path)
        except DiskFull:
            raise
        except Exception as error:  # a user's function may raise anything
            cause = error if isinstance(error, KelpieError) else described(error)
            failures.append(f"The fit {fit.stem} cannot be made. {cause}")
    for path in sorted(outdated):
        with suppress(OSError):
            os.remove(path)
            say(f"Warning: {path} was out of date and is not made again, so it is removed.")
    return failures


def _fitted(fit: Fit, out: Path, say: Callable[[str], None]) -> xr.Dataset:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KelpieWarning)  # each is a note of the fit too
        scan = load_scan(out, fit.result, by=[fit.along, *fit.by], match=fit.match, ignore=fit.ignore)
    model = imported(fit.model) if isinstance(fit.model, OwnAnalysis) else fit.model
    result = fit_scan(scan, fit.variable or fit.result, model, along=fit.along, fixed=fit.fixed)
    if all(reasons := result["nan_reason"].values.ravel().tolist()):
        say(f"Warning: the fit {fit.stem} has no value. {reasons[0].partition(' ')[2]}")
    return result


def _fingerprint_in(path: Path) -> str:
    """Empty for a file that is not a recipe's fit."""
    with suppress(KelpieError), open_file(path, RESULTS) as (file, _):
        found = text_attrs(file).get("fingerprint", "")
        return found if found.startswith(_SIGNATURE) else ""
    return ""
