"""Draws the figure that opens each page, by running the page's first block of Python.

Run it in a folder where `kelpiex demo demo` has run. Name pages to draw only theirs.
The page `archive` is drawn only by name, after its commands have run.
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

IMAGES = Path(__file__).resolve().parent
PAGES = ["sensor", "pair-source", "timing", "imaging", "photon-statistics", "scans", "explore"]

for name in sys.argv[1:] or PAGES:
    text = (IMAGES.parent / f"{name}.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    for hint in plt.gcf().texts:
        hint.set_visible("still picture" not in hint.get_text())
    plt.savefig(IMAGES / re.search(r"\(images/(.*?)\)", text)[1], dpi=90)
    plt.close("all")
