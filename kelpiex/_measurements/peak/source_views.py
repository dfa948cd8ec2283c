"""The rates of a source of photon pairs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from kelpiex._measurements.coincidences.views import stated_car
from kelpiex._style.style import BLUE, GREY, ORANGE, SKY, Caption, finish_chart, number, say, with_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BARS = {"pair_rate": ("pairs", ORANGE), "singles_b": ("singles B", SKY), "singles_a": ("singles A", BLUE)}


def _stated(result: xr.Dataset, name: str, scale: float = 1) -> str:
    return with_error(scale * number(result, name), scale * number(result, f"{name}_error"))


def dark_or_not(result: xr.Dataset) -> str:
    return "" if "dark_a_error" not in result.coords or result["dark_a_error"].any() else "no dark run"


def rates(ax: Axes, result: xr.Dataset) -> Caption:
    values, errors = ([number(result, name + suffix) for name in _BARS] for suffix in ("", "_error"))
    labels, colours = zip(*_BARS.values(), strict=True)
    bars = ax.barh(labels, np.nan_to_num(values), 0.6, xerr=np.nan_to_num(errors), color=colours, ecolor=GREY)
    texts = [_stated(result, name) if np.isfinite(number(result, name)) else "no peak" for name in _BARS]
    ax.bar_label(bars, texts, padding=4, fontsize="small")
    ax.margins(x=0.4)
    if not np.nansum(np.abs(values)):
        say(ax, "no hits")
    finish_chart(ax, "rate in the open shutter [1/s]", "")
    if np.isnan(number(result, "pair_rate")):
        return Caption("Pair source", "no significant peak")
    a, b = (_stated(result, f"efficiency_{arm}", 100) for arm in "ab")
    dark = f", {word}" if (word := dark_or_not(result)) else ""
    return Caption("Pair source", f"efficiency A {a} %, B {b} %{dark}\n{stated_car(result)}")
