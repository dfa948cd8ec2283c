"""Validates the keywords of `simulate`, and builds the scene that they describe."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from kelpiex._camera.frame import PIXELS, SIDE
from kelpiex._camera.masks import pixel_list
from kelpiex._camera.programs import field_of, require_program
from kelpiex._camera.replay import BLOCK
from kelpiex._simulator.photons import Scene
from kelpiex._simulator.sensor import Blinking, Sensor
from kelpiex._simulator.source import Beam, Source
from kelpiex._util.errors import KelpieError

_Count = Annotated[int, Field(ge=0)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Time = Annotated[float, Field(gt=0, le=1e-3)]
_Spread = Annotated[float, Field(ge=0, le=1e-6)]
_PerFrame = Annotated[float, Field(ge=0, le=1000)]
_Width = Annotated[float, Field(ge=0, le=1000)]
_Period = Annotated[float, Field(ge=1e-12, le=1e-3)]


class Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    folder: Path
    program: str
    prefix: Annotated[str, Field(pattern=r"^[^/\\]*$")]
    n_files: Annotated[int, Field(ge=1)]
    nframes: Annotated[int, Field(ge=1)]
    first_index: _Count
    shutter_s: _Time
    clock_period_s: _Time
    bias_voltage_v: float | None
    temperature_c: Annotated[float, Field(ge=-200, le=100)] | None
    breakdown_voltage_v: Annotated[float, Field(ge=0, le=21)] | None
    dead_time_s: _Spread
    afterpulsing: Annotated[float, Field(ge=0, le=0.5)]
    afterpulse_delay_s: _Time
    blinking_fraction: _Share
    blinking_dwell_frames: Annotated[float, Field(ge=1)]
    gain_spread: Annotated[float, Field(ge=0, le=0.3)]
    median_dcr: Annotated[float, Field(ge=0, le=1e6)]
    hot_fraction: _Share
    light: Any
    pairs_per_frame: _PerFrame
    efficiency: _Share
    polarisers_deg: tuple[float, float] | None
    visibility: _Share
    spot_a: Any
    spot_b: Any
    jitter_s: _Spread
    delay_rms_s: _Spread
    order: Literal["reference", "linear"]
    crosstalk: _Share
    neighbour_crosstalk: _Share
    pulse_period_s: _Period | None
    locked: bool
    pulse_delay_s: Annotated[float, Field(ge=0, le=1e-3)] | None
    pulse_width_s: _Spread
    decay_s: Any
    coherence_s: Annotated[float, Field(ge=0, le=1e-3)]
    flicker: Annotated[float, Field(ge=0, le=10)]
    flicker_frames: Annotated[int, Field(ge=1, le=BLOCK)]
    single_photons_per_frame: _PerFrame
    bursts: _Count
    pair_field: Literal["near", "far"] | None
    beam_width: _Width
    correlation_width: _Width
    beam_centres: tuple[tuple[float, float], tuple[float, float]]
    arm_mask: Any
    idle_frames: _Count
    tail: bool
    metadata: bool
    sensor_seed: _Count
    seed: _Count

    @property
    def n_idle(self) -> int:
        return min(self.idle_frames, self.nframes - 1)

    def sensor(self) -> tuple[Sensor, dict[str, tuple[NDArray[np.float64], str]]]:
        drawn = Sensor.draw(self.sensor_seed, self.median_dcr, self.hot_fraction, self.delay_rms_s)
        return drawn.at(self.sensor_seed, self.temperature_c, self.bias_voltage_v, self.breakdown_voltage_v)

    def gain(self) -> NDArray[np.float64]:
        gain = np.random.default_rng([self.sensor_seed, 23]).normal(1, self.gain_spread, PIXELS).clip(0)
        return np.asarray(gain / gain.mean())

    def _blinking(self) -> Blinking | None:
        chosen, is_high = np.random.default_rng([self.sensor_seed, 24]).random((2, PIXELS))
        pixels = np.flatnonzero(chosen < self.blinking_fraction)
        return Blinking(pixels, self.blinking_dwell_frames, is_high[pixels] < 0.5) if len(pixels) else None

    def _passing(self) -> tuple[float, float]:
        """The chance that one photon of a pair passes its polariser, and that its partner then does too."""
        if self.polarisers_deg is None:
            return 1.0, 1.0
        between = np.radians(self.polarisers_deg[0] - self.polarisers_deg[1])
        return 0.5, (1 + self.visibility * float(np.cos(2 * between))) / 2

    def scene(self) -> Scene:
        a, b = (pixel_list(name, getattr(self, name)).dot([SIDE, 1]) for name in ("spot_a", "spot_b"))
        period_s = self.pulse_period_s
        delay_s = (period_s or 0) / 5 if self.pulse_delay_s is None else self.pulse_delay_s
        pulses = (period_s, self.locked, delay_s, self.pulse_width_s)
        mask, centres = self._image("arm_mask", 1), np.array(self.beam_centres)
        beam = Beam(self.pair_field == "far", self.beam_width, self.correlation_width, centres, mask)
        scene = Scene(
            sensor=self.sensor()[0],
            program=require_program("program", self.program),
            shutter_s=self.shutter_s,
            clock_period_s=self.clock_period_s,
            light=self._image("light", 1000) * self.gain(),
            pairs_per_frame=self.pairs_per_frame,
            spots=(a, b),
            efficiency=self.efficiency,
            jitter_s=self.jitter_s,
            crosstalk=self.crosstalk,
            neighbour_crosstalk=self.neighbour_crosstalk,
            order=self.order,
            source=Source(*pulses, self.coherence_s, self.flicker, self.flicker_frames),
            decay_s=self._image("decay_s", 1e-3),
            single_photons_per_frame=self.single_photons_per_frame,
            beam=beam if self.pair_field else None,
            passing=self._passing(),
            dead_time_s=self.dead_time_s,
            afterpulsing=self.afterpulsing,
            afterpulse_delay_s=self.afterpulse_delay_s,
            blinking=self._blinking(),
        )
        if cause := self._contradiction(scene, masked=bool((mask < 1).any())):
            raise KelpieError(f"Cannot simulate into {self.folder}. {cause}")
        return scene

    def _image(self, name: str, most: float) -> NDArray[np.float64]:
        """One value for each flat pixel."""
        value = getattr(self, name)
        try:
            image = np.asarray(value, np.float64)
        except (TypeError, ValueError):
            image = np.array(np.nan)
        if image.shape not in ((), (SIDE, SIDE)) or not ((image >= 0) & (image <= most)).all():
            shown = "such an array" if image.shape else repr(value)
            raise KelpieError(
                f"Cannot simulate into {self.folder}. {name} is {shown}: "
                f"give a number from 0 to {most:g}, or a ({SIDE}, {SIDE}) array of them."
            )
        return np.broadcast_to(image, (SIDE, SIDE)).ravel()

    def _contradiction(self, scene: Scene, *, masked: bool) -> str | None:
        emitter, laser, decay_s = self.single_photons_per_frame, self.pulse_period_s, scene.decay_s.max()
        lit = bool(scene.light.any() or self.pairs_per_frame or emitter)
        causes = {
            "spot_a and spot_b each need a pixel. For no pairs, leave pairs_per_frame at 0.": not all(
                map(len, scene.spots)
            ),
            "Nothing shines. Give light, pairs_per_frame or single_photons_per_frame.": (
                not scene.source.is_steady and not lit
            ),
            "coherence_s makes light thermal, so it needs light above 0, and a time of 1 ps or more.": (
                self.coherence_s and (not scene.light.any() or self.coherence_s < 1e-12)
            ),
            f"{scene.program} is simulated with steady light only. Choose another program.": (
                "S0S" in scene.program and not scene.source.is_steady
            ),
            "decay_s needs a laser or an emitter. Give pulse_period_s.": decay_s and not (laser or emitter),
            "An emitter has one lifetime. Give decay_s as a number.": emitter and np.ptp(scene.decay_s),
            "An emitter needs pulse_period_s, or else decay_s and no flicker.": (
                emitter and not laser and (not decay_s or self.flicker)
            ),
            "An emitter gives at most one photon a pulse or lifetime. Lower single_photons_per_frame.": (
                emitter * (laser or decay_s) > self.shutter_s * (1 + 1e-9 if laser else 1)
            ),
            "breakdown_voltage_v needs bias_voltage_v, and is simulated for dark runs only.": (
                self.breakdown_voltage_v is not None and (lit or self.bias_voltage_v is None)
            ),
            "gain_spread scales light. Give light.": self.gain_spread and not scene.light.any(),
            "polarisers_deg needs pairs. Give pairs_per_frame.": (
                self.polarisers_deg and not self.pairs_per_frame
            ),
            "dead_time_s is simulated for count programs only. Choose one, such as S0C.": (
                self.dead_time_s and field_of(scene.program) != "photon_counts"
            ),
            "pair_field needs pairs. Give pairs_per_frame.": self.pair_field and not self.pairs_per_frame,
            "arm_mask needs a beam. Give pair_field.": masked and not self.pair_field,
            "correlation_width can be twice beam_width at most. Lower it.": (
                self.correlation_width > 2 * self.beam_width
            ),
            "A file has fewer frames than bursts. Lower bursts.": self.bursts > self.nframes - self.n_idle,
        }
        return next((cause for cause, holds in causes.items() if holds), None)
