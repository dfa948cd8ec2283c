"""docs/api.md is made from the docstrings. `python -m tests.project.test_api_page` writes it."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import kelpiex as kx

PAGE = Path(__file__).parents[2] / "docs/api.md"
INTRODUCTION = """# API reference

These names, the `kelpie` engine of `xarray.open_dataset` and the `kelpiex` command are the whole public
surface. Modules that start with an underscore may change. The examples assume `import kelpiex as kx` and the
demo's folders. This page is generated from the docstrings, so `help(kx.dcr)` says the same.
"""
SECTIONS = {
    "Runs": "open_run find_runs explore mask_pixels save_mask gate drop_bursts events unpack simulate",
    "The sensor": "hitmap dcr crosstalk afterpulsing blinking flat_field full_sensor",
    "Pairs": "find_pairs pair_groups coincidences rebin fit_peak pair_statistics explain_peak",
    "Timing": "code_histogram calibrate_tdc calibrate_delays load_calibration average_calibrations "
    "arrival_histogram fit_arrivals",
    "Imaging and photon statistics": "joint_distribution project conditional_image g2 multiplicity",
    "Campaigns and scans": "analyse pool reprocess load_catalog load_scan fit_scan report",
    "Results": "plot save load validate",
    "Your own measurements": "sum_tiles measurement",
    "Errors": "KelpieError KelpieWarning",
}


def signature(name):
    """As the source spells it, which is the same under every Python, and without the types."""
    node = ast.parse(textwrap.dedent(inspect.getsource(getattr(kx, name)))).body[0]
    if isinstance(node, ast.ClassDef):
        return f"class kx.{name}({ast.unparse(node.bases[0])})"
    constants = inspect.unwrap(getattr(kx, name)).__globals__
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    call = f"kx.{name}({ast.unparse(node.args)})"
    call = re.sub(r"=([A-Z_]{2,})\b", lambda found: f"={constants[found[1]]!r}", call)
    return textwrap.fill(call, 100, subsequent_indent="    ", break_on_hyphens=False)


def description(name):
    text, *sections = re.split(r"^(\w+):\n", inspect.getdoc(getattr(kx, name)), flags=re.MULTILINE)
    parts = [text.strip()]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if heading == "Examples":
            parts.append(f"```pycon\n{body}\n```")
        elif heading in ("Args", "Raises"):
            label = "- " if heading == "Args" else "- Raises "
            listed = re.sub(r"^(\*{0,2}\w+(?:, \w+)*):", rf"{label}`\1`:", body, flags=re.MULTILINE)
            parts.append(listed.replace("\n    ", "\n  "))
        else:
            parts.append(f"**{heading}.** {body}")
    return "\n\n".join(parts)


def page():
    parts = [INTRODUCTION]
    parts += [
        f"- **{title}:** {', '.join(f'[{name}](#{name.lower()})' for name in names.split())}"
        for title, names in SECTIONS.items()
    ]
    for title, names in SECTIONS.items():
        parts.append(f"\n## {title}")
        parts += [
            f"\n### {name}\n\n```text\n{signature(name)}\n```\n\n{description(name)}"
            for name in names.split()
        ]
    return "\n".join(parts) + "\n"


def test_the_page_has_every_public_name_once():
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(set(kx.__all__) - {"__version__"})


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
