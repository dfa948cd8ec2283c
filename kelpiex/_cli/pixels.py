"""Pixels as they are typed after a flag."""

import re
from itertools import product
from typing import Any

import click

_BLOCK = re.compile(r"([0-9]{1,2})(?:-([0-9]{1,2}))?,([0-9]{1,2})(?:-([0-9]{1,2}))?")


def parse_pixels(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
    pixels: list[tuple[int, int]] = []
    for word in re.findall(r"[^\s;]+", re.sub(r"\s*,\s*", ",", " ".join(texts))):
        ends = _BLOCK.fullmatch(word)
        spans = [range(int(ends[i]), int(ends[i + 1] or ends[i]) + 1) for i in (1, 3)] if ends else []
        if not spans or not all(spans):
            raise click.BadParameter(f"{word!r} is no pixel. Write ROW,COL as 8,9, or a block as 8-9,20-22.")
        pixels += product(spans[0], spans[1])
    return list(dict.fromkeys(pixels)) if texts else None
