"""The whole layout of `kelpiex-results`. docs/results-format.md lists it, and a test compares the two.

Raise the version only when a dataset is removed, renamed or changes meaning, and give the
reason here and in that page. New datasets are optional.
"""

from dataclasses import replace
from typing import Any

from kelpiex._layout.spec import Field, Format, Kind, close, coordinate, parameter

MAP = ("row", "col")
PAIR = ("pair",)
FILE = ("file",)
MODELS = ("taps", "dense")
ORDERS = ("reference", "linear")
BACKGROUNDS = ("measured", "triangle")
VERDICTS = ("pass", "skip", "warn", "fail")

SETTINGS = {
    "program": parameter("text", "program"),
    "shutter_s": parameter("float64", "open shutter time", "s"),
    "frame_period_s": parameter("float64", "frame period", "s"),
    "clock_period_s": parameter("float64", "reference clock period", "s"),
    "bias_voltage_v": parameter("float64", "bias voltage", "V"),
    "run_number": parameter("int64", "run number"),
    "start_time": parameter("time", "start of the run (UTC)"),
    "readout_mode": parameter(("full_frame", "windowed"), "readout mode"),
}
FILES = {
    "file": coordinate("int64", FILE, "file"),
    "file_path": coordinate("text", FILE, "path of the file"),
    "file_frames": coordinate("int64", FILE, "frames used"),
    "file_first_frame": coordinate("int64", FILE, "first frame used"),
    "file_last_frame": coordinate("int64", FILE, "last frame used"),
}
PIXELS = {
    "row": coordinate("int64", ("row",), "row", "pixel"),
    "col": coordinate("int64", ("col",), "column", "pixel"),
    "masked": coordinate("bool", MAP, "masked pixel"),
}
PAIRS = {
    "pair": coordinate("int64", PAIR, "pixel pair"),
    "row_a": coordinate("int64", PAIR, "row of pixel A", "pixel"),
    "col_a": coordinate("int64", PAIR, "column of pixel A", "pixel"),
    "row_b": coordinate("int64", PAIR, "row of pixel B", "pixel"),
    "col_b": coordinate("int64", PAIR, "column of pixel B", "pixel"),
}
CODE = {"code": coordinate("int64", ("code",), "TDC code")}
DELTA = {
    "delta": coordinate(
        "float64", ("delta",), "time difference", "ps", attrs={"convention": "t_B - t_A at the bin's centre"}
    )
}
CALIBRATION_USED = {
    "calibration_id": parameter("text", "hash of the calibration's table"),
    "calibration_model": parameter(MODELS, "model of the calibration"),
    "calibration_order": parameter(ORDERS, "code order of the calibration"),
}
_HITS = {
    "hits": Field("int64", MAP, "hits"),
    "n_frames": Field("int64", MAP, "frames observed"),
    "idle_frames": Field("int64", (), "idle frames"),
    "saturated_frames": Field("int64", MAP, "frames with a saturated counter", optional="counts"),
    "drop_idle": parameter("bool", "idle frames are left out"),
}
_PROVENANCE = SETTINGS | FILES


def _by_file(fields: dict[str, Field]) -> dict[str, Field]:
    return {name: replace(f, leading="file") if f.role == "data" else f for name, f in fields.items()}


HITMAP = Kind(
    _by_file(
        _HITS
        | {
            "rate": Field("float64", MAP, "hit rate in camera time", "1/s"),
            "hits_per_frame": Field("float64", MAP, "hits per frame"),
            "occupancy": Field("float64", MAP, "occupancy", optional="timestamps"),
        }
    )
    | PIXELS
    | _PROVENANCE,
    {
        "hits and n_frames are not negative": lambda r: (r.hits >= 0).all() and (r.n_frames >= 0).all(),
        "hits_per_frame is hits / n_frames": lambda r: close(r.hits_per_frame, r.hits / r.n_frames),
        "rate is hits / (n_frames * frame_period_s)": lambda r: close(
            r.rate, r.hits / (r.n_frames * r.frame_period_s)
        ),
    },
)

DCR = Kind(
    _HITS
    | {
        "dcr": Field("float64", MAP, "dark count rate", "1/s"),
        "dcr_error": Field("float64", MAP, "error of the dark count rate", "1/s"),
        "dcr_lower": Field("float64", MAP, "lower end of the 68 % interval", "1/s"),
        "dcr_upper": Field("float64", MAP, "upper end of the 68 % interval", "1/s"),
        "dcr_corrected": Field(
            "float64", MAP, "dark count rate without pile-up", "1/s", optional="timestamps"
        ),
        "dcr_corrected_error": Field(
            "float64", MAP, "error of the corrected rate", "1/s", optional="timestamps"
        ),
        "hot": Field("bool", MAP, "hot pixel"),
        "median_dcr": Field("float64", (), "median dark count rate", "1/s"),
        "mean_dcr": Field("float64", (), "mean dark count rate", "1/s"),
        "hot_fraction": Field("float64", (), "share of hot pixels"),
    }
    | PIXELS
    | _PROVENANCE,
    {
        "hits and n_frames are not negative": HITMAP.relations["hits and n_frames are not negative"],
        "dcr is hits / (n_frames * shutter_s)": lambda r: close(r.dcr, r.hits / (r.n_frames * r.shutter_s)),
        "dcr lies in its interval": lambda r: not ((r.dcr < r.dcr_lower) | (r.dcr > r.dcr_upper)).any(),
    },
)

CROSSTALK = Kind(
    {
        "crosstalk": Field("float64", MAP, "cross-talk probability"),
        "crosstalk_error": Field("float64", MAP, "error of the cross-talk probability"),
        "pooled_crosstalk": Field("float64", (), "cross-talk probability without hot pixels"),
        "pooled_crosstalk_error": Field("float64", (), "error of the pooled probability"),
        "hot": Field("bool", MAP, "hot pixel"),
        "both_hits": Field("int64", MAP, "counts of both SPADs"),
        "both_frames": Field("int64", MAP, "frames of the 'both' run"),
        "either_hits": Field("int64", MAP, "counts of either SPAD"),
        "either_frames": Field("int64", MAP, "frames of the 'either' run"),
        "either_shutter_s": parameter("float64", "open shutter time of the 'either' run", "s"),
        "drop_idle": _HITS["drop_idle"],
    }
    | PIXELS
    | _PROVENANCE,
    {
        "crosstalk is the ratio of the two rates": lambda r: close(
            r.crosstalk,
            (r.both_hits / r.both_frames / r.shutter_s.fillna(1))
            / (r.either_hits / r.either_frames / r.either_shutter_s.fillna(1)),
        )
    },
)

CODE_HISTOGRAM = Kind(
    {
        "code_counts": Field("int64", (*MAP, "code"), "hits"),
        "outside": Field("int64", MAP, "hits above the largest code"),
        "n_frames": _HITS["n_frames"],
    }
    | CODE
    | PIXELS
    | _PROVENANCE,
    {
        "code_counts are not negative": lambda r: (r.code_counts >= 0).all(),
        "a pixel has at most one hit a frame": lambda r: (
            r.code_counts.sum("code") + r.outside <= r.n_frames
        ).all(),
    },
)

COINCIDENCES = Kind(
    {
        "counts": Field("int64", ("lag", "pair", "delta"), "time differences"),
        "n_frames": Field("int64", ("lag", "pair"), "frame pairs observed"),
        "outside": Field("int64", ("lag", "pair"), "differences outside the window or the calibration"),
        "background": Field("float64", ("pair", "delta"), "accidentals from shifted frames"),
        "residual": Field("float64", ("pair", "delta"), "coincidences above accidentals"),
        "residual_error": Field("float64", ("pair", "delta"), "error of the residual"),
        "lag": coordinate(
            "int64", ("lag",), "frame lag", attrs={"convention": "B is this many frames after A"}
        ),
        "window_s": parameter("float64", "largest bin centre", "s"),
        "bin_s": parameter("float64", "bin width", "s"),
        "wrap": parameter("bool", "differences are modulo the clock period"),
        "pairing": parameter(("all", "one_to_one"), "pairing"),
    }
    | PAIRS
    | DELTA
    | CALIBRATION_USED
    | _PROVENANCE,
    {
        "counts are not negative": lambda r: (r.counts >= 0).all(),
        "a pair has at most one difference a frame": lambda r: (
            r.counts.sum("delta") + r.outside <= r.n_frames
        ).all(),
        "residual is lag 0 less the background": lambda r: close(
            r.residual, r.counts.isel(lag=0) - r.background
        ),
    },
)

QUALITY = Kind(
    {
        "check": coordinate("text", ("check",), "check"),
        "verdict": Field(VERDICTS, ("check",), "verdict"),
        "message": Field("text", ("check",), "what the check found"),
        "stuck": Field("bool", MAP, "pixel whose TDC never stopped", optional="timestamps"),
    }
    | PIXELS
    | _PROVENANCE
)

CALIBRATE_TDC = Kind(
    {
        "code_time": Field("float64", (*MAP, "code"), "time of the code, less the pixel's delay", "ps"),
        "dead": Field("bool", MAP, "pixel without times"),
        "favoured_order": Field((*ORDERS, "undecided"), (), "code order that the histogram's edge favours"),
        "tap_width": Field("float64", (*MAP, "tap"), "width of the tap", "ps", optional="taps"),
        "lap": Field("float64", MAP, "time of one lap of the ring", "ps", optional="taps"),
        "tap": coordinate("int64", ("tap",), "code modulo 8", optional="taps"),
        "hits": Field("int64", MAP, "hits", optional="measured"),
        "dnl": Field("float64", (*MAP, "code"), "width over the mean width, less 1", optional="measured"),
        "inl": Field("float64", (*MAP, "code"), "running sum of the DNL, in codes", optional="measured"),
        "delay": Field("float64", MAP, "delay of the pixel", "ps", optional="delays"),
        "delay_error": Field("float64", MAP, "error of the delay", "ps", optional="delays"),
        "delay_group": Field("int64", MAP, "set of pixels that pairs connect, or -1", optional="delays"),
        "model": parameter(MODELS, "model"),
        "order": parameter(ORDERS, "code order"),
    }
    | CODE
    | {dim: PIXELS[dim] for dim in MAP}
    | _PROVENANCE,
    {
        "dead pixels, and no others, have no times": lambda r: (
            r.code_time.isnull().all("code") == r.dead
        ).all()
    },
)


def _with_error(name: str, long_name: str, units: str | None = None, **more: Any) -> dict[str, Field]:
    return {
        name: Field("float64", (), long_name, units, **more),
        f"{name}_error": Field("float64", (), f"error of the {long_name}", units, **more),
    }


_PEAK = (
    {
        "peak_found": Field("bool", (), "a significant peak was fitted"),
        "significance": Field("float64", (), "significance in sigmas, allowing for the search"),
    }
    | _with_error("centre", "centre", "ps")
    | _with_error("sigma", "standard deviation", "ps")
    | _with_error("fwhm", "full width at half maximum", "ps")
    | _with_error("area", "area of the fitted peak")
    | _with_error("sigma_wide", "standard deviation of the wide Gaussian", "ps", optional="two_gaussians")
    | _with_error("wide_share", "wide Gaussian's share of the area", optional="two_gaussians")
    | _with_error("background_scale", "scale of the background")
    | _with_error("n_coincidences", "excess in the coincidence window")
    | _with_error("car", "ratio of excess to accidentals")
    | {
        "window_start": Field("float64", (), "start of the coincidence window", "ps"),
        "window_stop": Field("float64", (), "end of the coincidence window", "ps"),
        "reduced_chi2": Field("float64", (), "chi-square over its degrees of freedom"),
        "p_value": Field("float64", (), "chance of a worse fit"),
        "counts": Field("int64", ("delta",), "time differences in the same frame"),
        "background": Field("float64", ("delta",), "fitted accidentals"),
        "model": Field("float64", ("delta",), "fitted peak and accidentals"),
    }
)

FIT_PEAK = Kind(
    {name: replace(f, leading="pair") for name, f in _PEAK.items()}
    | {
        "background_model": parameter(BACKGROUNDS, "shape of the background"),
        "bin_s": COINCIDENCES.fields["bin_s"],
        "wrap": COINCIDENCES.fields["wrap"],
    }
    | PAIRS
    | DELTA
    | CALIBRATION_USED
    | _PROVENANCE,
    {"a centre is given where a peak was found": lambda r: (r.centre.notnull() == r.peak_found).all()},
)

_OFFSETS = ("row_offset", "col_offset")

FIND_PAIRS = Kind(
    {
        "counts": Field("int64", PAIR, "coincidences in the same frame"),
        "accidentals": Field("float64", PAIR, "accidentals from shifted frames"),
        "excess": Field("float64", PAIR, "coincidences above accidentals"),
        "excess_error": Field("float64", PAIR, "error of the excess"),
        "significance": Field("float64", PAIR, "significance in sigmas, allowing for the search"),
        "n_tested": Field("int64", (), "pixel pairs tested"),
        "n_crosstalk_pairs": Field("int64", (), "significant pairs of neighbours, which are not listed"),
        "hits": _HITS["hits"],
        "n_frames": _HITS["n_frames"],
        "crosstalk": Field("float64", _OFFSETS, "chance that a hit fires the pixel at this offset"),
        "crosstalk_error": Field("float64", _OFFSETS, "error of the cross-talk probability"),
        "row_offset": coordinate("int64", _OFFSETS[:1], "row offset", "pixel"),
        "col_offset": coordinate("int64", _OFFSETS[1:], "column offset", "pixel"),
        "window_s": parameter("float64", "largest time difference", "s"),
        "max_lag": parameter("int64", "last frame lag"),
        "min_significance": parameter("float64", "least significance of a listed pair"),
        "crosstalk_radius": parameter("int64", "largest offset that counts as cross-talk", "pixel"),
    }
    | PAIRS
    | PIXELS
    | CALIBRATION_USED
    | _PROVENANCE,
    {"excess is counts less accidentals": lambda r: close(r.excess, r.counts - r.accidentals)},
)

# Counts are floats here, since a SPAD that was not measured is NaN.
FULL_SENSOR = Kind(
    {
        name: replace(kind.fields[name], type="float64", leading=None, optional=label)
        for label, kind, names in (
            ("hitmap", HITMAP, ("hits", "n_frames", "hits_per_frame", "rate")),
            ("dcr", DCR, ("dcr", "dcr_error", "dcr_lower", "dcr_upper")),
            ("dcr_timestamps", DCR, ("dcr_corrected", "dcr_corrected_error")),
            ("crosstalk", CROSSTALK, ("crosstalk", "crosstalk_error")),
        )
        for name in names
    }
    | {name: replace(DCR.fields[name], optional="dcr") for name in ("hot", "median_dcr", "mean_dcr")}
    | {
        "spad": coordinate("int64", MAP, "number of the SPAD in its macropixel"),
        "quantity": parameter(("hitmap", "dcr", "crosstalk"), "analysis that the map is made of"),
    }
    | PIXELS
    | _PROVENANCE
)

RESULTS = Format(
    "kelpiex-results",
    version=1,
    kinds={
        "hitmap": HITMAP,
        "dcr": DCR,
        "crosstalk": CROSSTALK,
        "code_histogram": CODE_HISTOGRAM,
        "coincidences": COINCIDENCES,
        "quality": QUALITY,
        "calibrate_tdc": CALIBRATE_TDC,
        "fit_peak": FIT_PEAK,
        "find_pairs": FIND_PAIRS,
        "full_sensor": FULL_SENSOR,
    },
)
