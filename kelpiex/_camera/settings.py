"""Defines the settings and the chip setup that the files of a run share, and the options that state them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from kelpiex._camera.programs import require_program
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds, whole_number

MAX_NFRAMES = 2**31 - 1
# Wide enough for any real setting, narrow enough to catch nanoseconds or hertz typed as seconds.
SECONDS_RANGE = {"shutter_s": (0.0, 10.0), "frame_period_s": (1e-7, 10.0), "clock_period_s": (1e-9, 1e-3)}


def is_close(first: float | None, second: float | None) -> bool:
    """Returns whether two values of a setting differ at most by the rounding of single precision."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return first == second


def are_known_to_differ(first: float | None, second: float | None) -> bool:
    """Tests whether both values are given and differ. None and NaN mean not given."""
    return not any(each is None or math.isnan(each) for each in (first, second)) and not is_close(
        first, second
    )


class Settings(NamedTuple):
    """The settings of a run. None means not given."""

    nframes: int | None = None
    shutter_s: float | None = None
    frame_period_s: float | None = None
    clock_period_s: float | None = None
    bias_voltage_v: float | None = None
    run_number: int | None = None
    time_reversed: bool | None = None  # no file records it; only True is ever given

    def given(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def close_to(self, other: "Settings") -> bool:
        return all(map(is_close, self, other))

    def checked(self) -> "Settings":
        values = self._asdict()
        if self.nframes is not None:
            values["nframes"] = whole_number("nframes", self.nframes, 1, MAX_NFRAMES)
        for name, (low, high) in SECONDS_RANGE.items():
            if values[name] is not None:
                values[name] = seconds(name, values[name], low, high)
        return Settings(**values)


class Note(NamedTuple):
    """Something skipped, dropped or assumed. `topic` is the name of the check that reports it."""

    topic: str
    text: str
    damage: str = ""  # the cause alone, where only salvage=True gets past it
    asked_for: bool = False  # it is no surprise, so the library records it without a warning
    fails: bool = False  # it fails its check, even one that only warns as a rule


@dataclass(frozen=True)
class Options:
    """The options with which the user opens a run."""

    program: str | None = None
    prefix: str | None = None
    read_as: str | None = None
    settings: Settings = Settings()  # noqa: RUF009 (immutable)
    header: bool | None = None
    salvage: bool = False
    growing: bool = False
    raw_only: bool = False  # archives are passed over

    def before(self, weaker: "Options") -> "Options":
        """Fills what is not given here from `weaker`, such as the options that an archive has stored."""
        return replace(
            self,
            program=self.program or weaker.program,
            read_as=self.read_as or weaker.read_as,
            settings=weaker.settings._replace(**self.settings.given()),  # type: ignore[arg-type]
            header=weaker.header if self.header is None else self.header,
        )

    @classmethod
    def of(
        cls,
        *,
        program: str | None = None,
        prefix: str | None = None,
        read_as: str | None = None,
        nframes: int | None = None,
        shutter_s: float | None = None,
        frame_period_s: float | None = None,
        clock_period_s: float | None = None,
        time_reversed: bool = False,
        header: bool | None = None,
        errors: str = "raise",
        salvage: bool = False,
        growing: bool = False,
    ) -> "Options":
        """Checks the keywords of `open_run`."""
        if errors not in ("raise", "salvage"):
            raise KelpieError(f"errors is {errors!r}. Use 'raise' or 'salvage'.")
        if header not in (None, True, False):
            raise KelpieError(f"header is {header!r}. Use None (detect), True (require) or False.")
        if time_reversed not in (None, True, False):
            raise KelpieError(
                f"time_reversed is {time_reversed!r}. Use True if a larger code is an earlier photon."
            )
        return cls(
            program=None if program is None else require_program("program", program),
            prefix=prefix,
            read_as=None if read_as is None else require_program("read_as", read_as),
            settings=Settings(
                nframes, shutter_s, frame_period_s, clock_period_s, time_reversed=bool(time_reversed) or None
            ).checked(),
            header=None if header is None else bool(header),
            salvage=bool(salvage) or errors == "salvage",
            growing=bool(growing),
        )


USUAL_CHIP_CONFIG = 2
CHIP_BITS = {
    "chip_debug": 0,
    "chip_artif_rdout": 2,
    "single_shot_noise": 4,
    "debug_last_row": 7,
    "external_frame_trigger": 8,
}
SYNTHETIC = "the readout is synthetic (chip_artif_rdout is set)"
_TEST_MODES = ("chip_debug", "single_shot_noise", "debug_last_row")


class Setup(NamedTuple):
    """The chip's configuration bits and firmware.

    Files that differ in these are different runs, and zeros are the usual setup.
    """

    chip_changes: int = 0  # the bits in which chip_config differs from the usual
    firmware_id: int = 0  # a CRC-32 of the firmware's name and hash

    @property
    def chip_config(self) -> int:
        return self.chip_changes ^ USUAL_CHIP_CONFIG

    def has(self, bit: str) -> bool:
        return bool(self.chip_config >> CHIP_BITS[bit] & 1)

    def notes(self, name: str, *, period_known: bool) -> list[Note]:
        notes = []
        if self.has("chip_artif_rdout"):
            text = f"{name}: {SYNTHETIC}, so it holds no photons."
            notes.append(Note("metadata", f"{text} Record it again with that bit off.", fails=True))
        if modes := [mode for mode in _TEST_MODES if self.has(mode)]:
            text = f"{name}: the chip was in a test mode ({', '.join(modes)}), whose effect is not known."
            notes.append(Note("metadata", text))
        if self.has("external_frame_trigger") and not period_known:
            text = f"{name}: each frame waited for an external trigger, so the frame period is unknown."
            notes.append(Note("trigger", f"{text} Pass frame_period_s for rates.", asked_for=True))
        return notes
