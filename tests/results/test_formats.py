"""The documented layout is the real one, and files of released versions keep opening.

Run as a module, this rewrites the tables of docs/results-format.md.
"""

from pathlib import Path

import kelpiex as kx
from kelpiex._results.catalog_layout import CATALOG
from kelpiex._results.layout import RESULTS
from kelpiex._schema.shared import FILES, SETTINGS

PAGE = Path(__file__).parents[2] / "docs" / "results-format.md"
MARK = "<!-- The tables below are written by `python -m tests.results.test_formats`. -->\n"
RELEASED = Path(__file__).parents[1] / "formats"


def table(title, fields):
    lines = [
        f"\n### {title}\n",
        "| path | type | dims | units | meaning | optional |",
        "|---|---|---|---|---|---|",
    ]
    for name, field in fields.items():
        kind = f"enum: {', '.join(field.type)}" if isinstance(field.type, tuple) else field.type
        dims = ", ".join([*([f"[{field.leading}]"] if field.leading else []), *field.dims])
        meaning = "; ".join([field.long_name, *field.attrs.values()])
        cells = (f"`{field.path(name)}`", kind, dims, field.units or "", meaning, field.optional or "")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def tables():
    common = {
        name: field
        for name, field in (SETTINGS | FILES).items()
        if all(kind.fields.get(name) == field for kind in RESULTS.kinds.values())
    }
    own = {
        name: {key: f for key, f in kind.fields.items() if key not in common}
        for name, kind in RESULTS.kinds.items()
    }
    catalog = {f"The catalogue's group `{name}`": kind.fields for name, kind in CATALOG.kinds.items()}
    sections = {"Every result": common} | {f"`{name}`": fields for name, fields in own.items()} | catalog
    return "".join(table(title, fields) for title, fields in sections.items()) + renamed()


def renamed():
    lines = ["\n## Renamed from version 1\n", "| group | stored as | appears as |", "|---|---|---|"]
    for name, kind in RESULTS.kinds.items():
        lines += [f"| `{name}` | `{old}` | `{new}` |" for old, new in kind.migration.renamed.items()]
    return "\n".join(lines) + "\n"


def test_the_page_lists_the_layout():
    assert PAGE.read_text(encoding="utf-8").partition(MARK)[2] == tables()


def test_version_1_of_the_catalogue_opens_whole():
    runs = kx.load_catalog(RELEASED / "catalog-v1.h5")
    assert runs.status.tolist() == ["done", "failed"]
    assert (runs.n_frames[0], runs.bias_v[0], len(runs.files[0])) == (4000, 19, 2)
    assert "is empty" in runs.error[1]


def test_version_1_of_the_header_opens_whole():
    ds = kx.open_run(RELEASED / "header-v1_ORT1.bin")
    assert (ds.sizes["frame"], ds.run_number, ds.shutter_s, ds.clock_period_s) == (2, 12, 8e-6, 1e-7)
    assert ds.attrs["run_id"] == "simulated-1"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables(), encoding="utf-8")
