"""Which views each kind of result has. docs/plots.md lists them, and a test compares the two."""

from collections.abc import Callable
from functools import partial

import xarray as xr

from kelpiex._plot import codes, crosstalk, maps, pairs, peak, quality, rates
from kelpiex._plot.style import Caption

# A view takes axes and a result. Its keywords are the options of `plot` that it accepts.
View = Callable[..., Caption]

_TIMING: dict[str, View] = {
    "peak": peak.peak,
    "counts": peak.counts,
    "residual": peak.residual,
    "window": peak.whole_window,
}
VIEWS: dict[str, dict[str, View]] = {
    "hitmap": {"map": maps.hitmap, "drift": rates.drift, "blinking": rates.blinking},
    "dcr": {"map": maps.dcr_map, "distribution": rates.dcr_distribution},
    "crosstalk": {"map": maps.crosstalk_map},
    "code_histogram": {"histogram": codes.code_histogram},
    "coincidences": _TIMING,
    "quality": {"verdicts": quality.verdicts},
    "calibrate_tdc": {
        "dnl": codes.dnl,
        "inl": codes.inl,
        "taps": codes.taps,
        "lap": codes.lap_map,
        "delay": codes.delay_map,
        "times": codes.code_times,
    },
    "fit_peak": _TIMING | {"centres": peak.centres},
    "find_pairs": {"pairs": pairs.on_hitmap, "crosstalk": crosstalk.by_offset},
}
# What a view draws, where a result of its kind may lack that.
_NEEDS = {"dnl": "dnl", "inl": "inl", "taps": "tap_width", "lap": "lap", "delay": "delay"}


def named_views(result: xr.Dataset) -> dict[str, View]:
    """Those that suit this result, the default first."""
    kind = result.attrs["analysis"]
    if kind == "full_sensor":
        kind = next((name for name in ("dcr", "crosstalk") if name in result), "hitmap")
    views = {name: view for name, view in VIEWS[kind].items() if name not in _NEEDS or _NEEDS[name] in result}
    if kind == "hitmap":
        by_file = "hits" in result and "file" in result["hits"].dims
        return {"drift": views["drift"]} | views if by_file else {"map": views["map"]}
    if kind == "fit_peak":
        if "centre" in result and "pair" in result["centre"].dims:
            return {"centres": views["centres"]} | views
        return _TIMING
    return views


def views_of(result: xr.Dataset) -> dict[str, View]:
    """The named views, and a map of each variable that is one."""
    views = named_views(result)
    return views | {
        str(name): partial(maps.any_map, name=str(name))
        for name, values in result.variables.items()
        if set(values.dims) == {"row", "col"} and name not in views
    }
