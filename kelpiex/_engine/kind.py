"""Describes a kind of result by its datasets and three records.

The engine reads `Computation`, campaigns read `Choice` (as `analyse` does for its defaults), and plots and
reports read `Display`.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import pandas as pd
import xarray as xr

from kelpiex._camera.masks import is_boolean, pixel_list
from kelpiex._schema.spec import Layout
from kelpiex._util.limits import in_seconds
from kelpiex._util.units import names_pixels

_PIXEL_GROUPS = ("a", "b", "pixels")


class Situation(NamedTuple):
    """What decides whether an analysis is run. It is known without reading a frame."""

    program: str | None
    timestamps: bool
    settings: Mapping[str, Any]  # None where not given
    n_files: int
    given: Collection[str]  # the keywords that have a value
    named: bool = False  # the user asked for this analysis
    campaign: bool = False  # `reprocess` runs more unasked than `analyse` does


def always(_: object) -> bool:
    return True


def never(_: object) -> bool:
    return False


def has_timestamps(run: Situation) -> bool:
    return run.timestamps


class View(NamedTuple):
    """One way to draw a result.

    `draw(ax, result)` gives a `Caption`, and its keywords are the options of `plot` that it accepts.
    """

    draw: Callable[..., Any]
    caption: str = ""  # in the report, which leaves out a view without one
    suits: Callable[[xr.Dataset], bool] = always
    unless: tuple[str, str] | None = None  # a kind and its view, beside which the report leaves this out
    wide: bool = False  # it draws two panels side by side


class Headline(NamedTuple):
    """A scalar that stands in the catalogue and the report, with its `_error` if the result has one."""

    variable: str
    heading: str
    percent: bool = False
    scanned: bool = False  # the report draws it against the settings that vary
    meaning: str = ""  # a sentence that the report puts wherever it shows the value
    qualifier: Callable[[xr.Dataset], str] = lambda result: ""  # a word beside the value, as "uncalibrated"
    suits: Callable[[xr.Dataset], bool] = always


@dataclass(frozen=True, kw_only=True, eq=False)
class Computation:
    """How the engine gets a result: by `plan` or by `make`. A kind with neither is only stored."""

    version: int = 1  # raised when its numbers are corrected, so that campaigns redo it
    plan: Callable[..., Any] | None = None  # (frames, *, options) -> Plan
    make: Callable[..., xr.Dataset] | None = None  # (the result that it follows, else the run, *, options)
    follows: str | None = None
    lazy: bool = True  # False where the shape of the result depends on the data
    # From the variables that add up, and the parameters, to the whole result. With it, a kind pools.
    derive: Callable[[xr.Dataset], xr.Dataset] | None = None
    needs: Callable[[Situation], str | None] = lambda run: None  # what is lacking, and the remedy


@dataclass(frozen=True, kw_only=True, eq=False)
class Choice:
    """When a campaign runs a measurement, and where it finds its options."""

    suits: Callable[[Situation], bool] = always  # a campaign leaves it out of other runs without a word
    by_default: Callable[[Situation], bool] = never
    required: bool = False  # every result of a campaign has it
    # Every keyword can be set under a recipe's [options.NAME]. These also have a key that kinds share.
    recipe_keys: Mapping[str, str] = field(default_factory=dict)
    partner: tuple[str, Mapping[str, str]] | None = None  # a keyword that takes a run, and its program
    # A recipe can name a run for a keyword that takes a Dataset. These get that run's result of an analysis.
    takes: Mapping[str, str] = field(default_factory=dict)
    provides: tuple[tuple[str, ...], Callable[[xr.Dataset], Any]] | None = None  # keywords for other kinds


@dataclass(frozen=True, kw_only=True, eq=False)
class Display:
    """How plots, the catalogue and the report show a result."""

    views: Mapping[str, View] = field(default_factory=dict)  # the first that suits is the default
    together: View | None = None  # draws the scalars of a list of results, such as those of one folder
    headlines: Mapping[str, Headline] = field(default_factory=dict)  # by the catalogue's column
    title: str = ""  # of its headlines in the report's data sheet
    listings: Mapping[str, Callable[[xr.Dataset], pd.DataFrame]] = field(default_factory=dict)  # by caption
    # The report shows a "dark" kind for dark runs only, and a "lit" kind tells it that a run is none.
    lighting: Literal["any", "dark", "lit"] = "any"


@dataclass(frozen=True, kw_only=True, eq=False)
class Kind(Layout):
    """A kind of result: its datasets, and how it is computed, chosen and shown."""

    rank: int = 100  # analyses and groups are listed by rank, then by name
    alias: str = ""  # the name of the analysis, for a second way to make another kind's result
    computation: Computation = Computation()
    choice: Choice = Choice()
    display: Display = Display()

    @property
    def analysis(self) -> str:
        return self.alias or self.name

    @property
    def follows(self) -> str | None:
        """The analysis whose result this one starts from, if it does not start from the run."""
        return self.computation.follows

    @property
    def reads_frames(self) -> bool:
        """Whether it has sums of its own."""
        return self.computation.plan is not None

    @property
    def version(self) -> int:
        return self.computation.version

    def obstacle(self, run: Situation) -> str | None:
        """Returns why it cannot be computed for this run, and the remedy."""
        return self.computation.needs(run)

    def parsed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options in one form, however they were typed: times in seconds, and pixels as lists."""
        options = in_seconds(options)
        for name in _PIXEL_GROUPS if self.fields else ():  # a user's function may mean anything by these
            value = options.get(name)
            if names_pixels(value) if isinstance(value, str) else is_boolean(value):
                options[name] = [(row, col) for row, col in pixel_list(name, value).tolist()]
        return options

    @cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        """The parameters that its options fill."""
        function = self.computation.plan or self.computation.make
        keywords = list(inspect.signature(function).parameters.values())[1:] if function else []
        return {each.name: each for each in keywords if each.kind != each.VAR_KEYWORD}

    @cached_property
    def options(self) -> dict[str, Any]:
        """The default of each option. A required one has `inspect.Parameter.empty`."""
        return {name: each.default for name, each in self.keywords.items()}
