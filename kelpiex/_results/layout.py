"""The whole layout of `kelpiex-results`, assembled from the kinds.

docs/results-format.md lists it, and a test compares the two. Raise the version only when a dataset
is removed, renamed or changes meaning, and give the reason here and in that page. New datasets are
optional.

In version 2 a variable's plain name holds the best estimate. What version 1 stored under such a name is now
`<name>_uncorrected`. Each kind's `migration` says how its old groups are read.
"""

import xarray as xr

from kelpiex._archive.layout import ARCHIVE
from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import KINDS
from kelpiex._results.catalog_layout import CATALOG
from kelpiex._schema.spec import Format

RESULTS = Format("kelpiex-results", version=2, kinds=KINDS, migrates=True)
FORMATS = (RESULTS, CATALOG, ARCHIVE)


def kind_of(result: xr.Dataset) -> Kind | None:
    """None for a result of the user's own."""
    return kind if isinstance(kind := RESULTS.kind_of(result.attrs), Kind) else None
