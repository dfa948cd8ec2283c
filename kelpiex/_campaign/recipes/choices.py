"""Defines and validates the keys of a recipe, which are also the flags of `kelpiex reprocess`."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import xarray as xr
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from kelpiex._camera.frame import PIXELS, SATURATED
from kelpiex._camera.masks import is_boolean, pixel_list
from kelpiex._camera.programs import require_program
from kelpiex._camera.settings import MAX_NFRAMES, SECONDS_RANGE, Options
from kelpiex._campaign.recipes.modules import OwnAnalysis
from kelpiex._campaign.recipes.patterns import placeholders
from kelpiex._engine import registry
from kelpiex._engine.snapshot import Snapshot
from kelpiex._engine.user_measurement import Measurement
from kelpiex._measurements.coincidences.coincidences import MAX_LAG
from kelpiex._parallel.batch_jobs import BatchJobs
from kelpiex._physics.fitting.scan_models import MODELS
from kelpiex._results.catalog_layout import COLUMNS, LIST_COLUMNS
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds
from kelpiex._util.units import names_pixels, parse_seconds

MAX_PLACEHOLDERS = 6
SINGLE_QUOTES = r"Between double quotes a backslash is an escape. Use single quotes, as in 'C:\Users\me'."


def _checked(check: Any) -> BeforeValidator:
    """Lets pydantic collect our own refusals with its own."""

    def validator(value: Any, info: ValidationInfo) -> Any:
        try:
            return check(value, info)
        except (KelpieError, OverflowError) as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(validator)


def _time(value: Any, info: ValidationInfo, *, limits: tuple[float, float], period: bool = False) -> float:
    number = parse_seconds(value, period=period) if isinstance(value, str) else value
    return seconds("it", number, *limits)


def _pixels(value: Any, info: ValidationInfo) -> list[tuple[int, int]]:
    return [(row, col) for row, col in pixel_list("it", value).tolist()]


def _path(value: Any, info: ValidationInfo) -> Path | None:
    if isinstance(value, xr.Dataset):
        raise ValueError("Save it with kx.save, and give the path of that file.")
    if not isinstance(value, str) or "\0" in value:
        raise ValueError('Give a path in quotes, or "" for none.')
    if not set(value).isdisjoint("\b\t\n\f\r"):
        raise ValueError(f"{value!r} is no path. {SINGLE_QUOTES}")
    folder = (info.context or {}).get("folder", "")
    return Path(folder, os.path.expanduser(value.replace("\\", "/"))) if value else None


def _mask(value: Any, info: ValidationInfo) -> Any:
    """Masks that add up: each is a path or a group of pixels."""
    if is_boolean(value) or (isinstance(value, list) and not any(isinstance(each, str) for each in value)):
        return [_pixels(value, info)]
    masks = (
        _pixels(each, info) if isinstance(each, str) and names_pixels(each) else _path(each, info)
        for each in (value if isinstance(value, list) else [value])
    )
    return list(filter(None, masks))


def _bursts(value: Any, info: ValidationInfo) -> bool | int:
    if not isinstance(value, int) or (type(value) is int and not 1 <= value <= PIXELS * SATURATED):
        raise ValueError("Give true, false, or the most hits that a frame may have.")
    return value


def _analysis(name: Any, info: ValidationInfo) -> str | OwnAnalysis:
    if isinstance(name, str) and name in registry.analyses():
        return name
    if isinstance(name, Measurement):
        return OwnAnalysis(name.__module__, name.kind.analysis, (), Snapshot.of(name))
    if callable(name):
        raise ValueError("Name an analysis in quotes, or put @kx.measurement above your own function.")
    module, _, function = str(name).partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), function)) or module.endswith(".py"):
        raise ValueError(
            f"{name!r} is no analysis. Choose from {', '.join(registry.analyses())}, or name the "
            'measurement brightness of your mylab.py as "mylab:brightness".'
        )
    return OwnAnalysis(module, function, tuple((info.context or {}).get("modules", ())))


def _options(table: Any, info: ValidationInfo) -> dict[str, Any]:
    """Which keywords there are is known only once the user's modules are loaded."""
    if not isinstance(table, dict):
        raise ValueError("Give a table of keywords for each analysis, as in [defaults.options.dcr].")
    options = dict(table)
    for keyword, value in table.items():
        try:
            if keyword == "calibration":
                options[keyword] = _path(value, info)
            elif keyword.endswith("_s") and isinstance(value, str):
                options[keyword] = parse_seconds(value, period="period" in keyword) if value else None
        except (KelpieError, ValueError) as error:
            raise ValueError(f"{keyword}: {error}") from None
    return options


def _scan_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError(f"{name!r} cannot name a scan variable. Use letters, digits and underscores.")
    if name in COLUMNS or name in LIST_COLUMNS:
        raise ValueError(f"The catalogue has a column {name} already. Choose another name, such as bias_v.")
    return name


def _scan_value(value: Any, info: ValidationInfo) -> float | str:
    if isinstance(value, str) or (type(value) in (int, float) and abs(value) < 1e300):
        return value if isinstance(value, str) else float(value)
    raise ValueError("Give a finite number, or text in quotes.")


def _template(template: str) -> str:
    names = [_scan_name(name) for name in placeholders(template)]
    if template and (not 0 < len(set(names)) == len(names) <= MAX_PLACEHOLDERS or "}{" in template):
        raise ValueError(
            f"Name 1 to {MAX_PLACEHOLDERS} different variables in braces, with text between them, "
            'as in "DCR_{bias_v}V".'
        )
    return template


_Program = Annotated[str, _checked(lambda value, info: require_program("it", value))]
_Pixels = Annotated[list[tuple[int, int]], _checked(_pixels), Field(min_length=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Choices(_Table):
    """Each field is a key of a recipe. None means not given."""

    skip: bool = False
    read_as: _Program | None = None
    nframes: Annotated[int, Field(ge=1, le=MAX_NFRAMES)] | None = None
    shutter: Annotated[float | None, _checked(partial(_time, limits=SECONDS_RANGE["shutter_s"]))] = None
    frame_period: Annotated[
        float | None, _checked(partial(_time, limits=SECONDS_RANGE["frame_period_s"], period=True))
    ] = None
    clock: Annotated[
        float | None, _checked(partial(_time, limits=SECONDS_RANGE["clock_period_s"], period=True))
    ] = None
    time_reversed: bool = False
    header: bool | None = None
    salvage: bool = False
    keep_all_frames: bool = False
    drop_idle: bool = False
    drop_bursts: Annotated[bool | int, _checked(_bursts)] = False
    mask: Annotated[list[Path | list[tuple[int, int]]], _checked(_mask)] = []
    analyses: list[Annotated[str | OwnAnalysis, _checked(_analysis)]] | None = None
    options: dict[str, Annotated[dict[str, Any], _checked(_options)]] = {}
    compress: bool = False

    a: _Pixels | None = None
    b: _Pixels | None = None
    find_pairs: bool = False
    groups_from: str = ""
    calibration: Annotated[Path | None, _checked(_path)] = None
    pairing: Literal["all", "one_to_one"] = "all"
    max_lag: Annotated[int, Field(ge=0, le=MAX_LAG)] = 8
    window: Annotated[float | None, _checked(partial(_time, limits=(0, 1e-3)))] = None
    bin: Annotated[float | None, _checked(partial(_time, limits=(1e-13, 1e-3)))] = None
    wrap: bool = False
    delay: Annotated[float | None, _checked(partial(_time, limits=(-1e-3, 1e-3)))] = None

    is_dark: bool | None = None
    scan: dict[Annotated[str, AfterValidator(_scan_name)], Annotated[float | str, _checked(_scan_value)]] = {}
    scan_from_name: Annotated[str, AfterValidator(_template)] = ""

    def overridden_by(self, other: "Choices") -> Self:
        """Scan variables and options add up; any other key that `other` gives replaces this one's."""
        given = {key: getattr(other, key) for key in other.model_fields_set & Choices.model_fields.keys()}
        if given.get("groups_from"):  # the two ways to give the groups replace each other
            given = {"a": None, "b": None} | given
        elif given.get("a") or given.get("b"):
            given["groups_from"] = ""
        options = self.options | {
            name: self.options.get(name, {}) | its for name, its in other.options.items()
        }
        return self.model_copy(update=given | {"scan": self.scan | other.scan, "options": options})

    def opening(self, program: str | None = None) -> Options:
        return Options.of(
            program=program,
            read_as=self.read_as,
            nframes=self.nframes,
            shutter_s=self.shutter,
            frame_period_s=self.frame_period,
            clock_period_s=self.clock,
            time_reversed=self.time_reversed,
            header=self.header,
            errors="salvage" if self.salvage else "raise",
        )


class Rule(Choices):
    match: Annotated[str, Field(min_length=1)]


def _model(model: Any, info: ValidationInfo) -> Any:
    if callable(model) or (isinstance(model, str) and model in MODELS):
        return model
    module, _, function = str(model).partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), function)):
        raise ValueError(
            f"{model!r} is no model. Choose from {', '.join(MODELS)}, or name the function line of your "
            'mylab.py as "mylab:line".'
        )
    return OwnAnalysis(module, function, tuple((info.context or {}).get("modules", ())))


_Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Fit(_Table):
    """The arguments of `load_scan` and `fit_scan`. `by` need not repeat `along`."""

    result: str
    variable: str = ""  # by default that of the result's name
    model: Annotated[Any, _checked(_model)]
    along: str
    by: _Names = []
    match: _Names = []
    ignore: _Names = []
    fixed: dict[str, float] = {}
    name: Annotated[str, Field(pattern=r"^[\w+-]{0,100}$")] = ""

    @property
    def stem(self) -> str:
        """Of its file."""
        return self.name or re.sub(r"\W", "_", f"{self.variable or self.result}_against_{self.along}")


def _with_own_files(fits: list[Fit]) -> list[Fit]:
    if shared := [stem for stem, n in Counter(fit.stem.casefold() for fit in fits).items() if n > 1]:
        raise ValueError(f"Two fits are called {shared[0]}. Give each its own name.")
    return fits


class Recipe(_Table):
    defaults: Choices = Choices()
    runs: list[Rule] = []
    fits: Annotated[list[Fit], AfterValidator(_with_own_files)] = []
    cluster: BatchJobs = BatchJobs()
