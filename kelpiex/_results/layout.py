"""The whole layout of `kelpiex-results`, assembled from the kinds.

docs/results-format.md lists it, and a test compares the two. Raise the version only when a dataset
is removed, renamed or changes meaning, and give the reason here and in that page. New datasets are
optional.
"""

from kelpiex._archive.layout import ARCHIVE
from kelpiex._engine.registry import KINDS
from kelpiex._results.catalog_layout import CATALOG
from kelpiex._schema.spec import Format

RESULTS = Format("kelpiex-results", version=1, kinds=KINDS)
FORMATS = (RESULTS, CATALOG, ARCHIVE)
