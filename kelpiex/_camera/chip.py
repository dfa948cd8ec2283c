"""How the chip was set up: its configuration bits and its firmware."""

from typing import NamedTuple

from kelpiex._camera.settings import Note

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
    """Files that differ in this are different runs. Zeros are the usual setup."""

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
