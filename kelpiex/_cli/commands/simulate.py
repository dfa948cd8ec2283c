from typing import Any

import click

from kelpiex._cli.options import Seconds, usage_errors


@click.command()
@click.argument("folder", type=click.Path(file_okay=False))
@click.option("--program", metavar="NAME", help="The program to simulate.  [default: ORT]")
@click.option("--prefix", help="The start of the file names.  [default: SIM]")
@click.option("--files", "n_files", type=int, help="How many files.  [default: 2]")
@click.option("--nframes", type=int, help="Frames in each file.  [default: 10000]")
@click.option("--shutter", "shutter_s", type=Seconds(), help="Open shutter time.  [default: 8us]")
@click.option(
    "--clock", "clock_period_s", type=Seconds(period=True), help="Reference clock.  [default: 10MHz]"
)
@click.option("--median-dcr", type=float, help="Dark counts a second in the median SPAD.  [default: 117]")
@click.option("--afterpulsing", type=float, help="The chance that a count is followed by an afterpulse.")
@click.option("--blinking-fraction", type=float, help="The share of pixels whose dark rate jumps.")
@click.option("--gain-spread", type=float, help="The relative spread of the pixels' sensitivity.")
@click.option("--light", type=float, help="Photons in each pixel and frame.")
@click.option("--pairs-per-frame", type=float, help="Photon pairs that reach the two spots in a frame.")
@click.option("--efficiency", type=float, help="The chance that a pair's photon is detected.  [default: 0.2]")
@click.option("--pair-field", type=click.Choice(["near", "far"]), help="Spread the pairs over a beam.")
@click.option("--pulse-period", "pulse_period_s", type=Seconds(period=True), help="A laser, such as 80MHz.")
@click.option("--locked/--free-running", default=True, help="Whether the laser follows the clock.")
@click.option("--decay", "decay_s", type=Seconds(), help="The lifetime of the light after a pulse.")
@click.option("--coherence", "coherence_s", type=Seconds(), help="Thermal light of this coherence time.")
@click.option("--flicker", type=float, help="The rms over the mean of the brightness of a frame.")
@click.option("--single-photons-per-frame", type=float, help="Photons of one emitter on the two spots.")
@click.option("--bursts", type=int, help="Garbage frames in each file.")
@click.option("--order", type=click.Choice(["reference", "linear"]), help="The true order of the TDC codes.")
@click.option("--metadata/--no-metadata", default=True, help="Whether to write metadata.json.")
@click.option("--seed", type=int, help="Chooses the photons.")
def simulate(folder: str, **keywords: Any) -> None:
    """Write a simulated run into FOLDER, as the camera would. kx.simulate has more options.

    \b
    Example:
      kelpiex simulate sim --program ORT --files 3 --pairs-per-frame 1
    """
    from kelpiex._simulator import simulate as simulator

    with usage_errors():
        truth = simulator.simulate(
            folder, **{name: value for name, value in keywords.items() if value is not None}
        )
    click.echo(f"Wrote a simulated run with {int(truth.hits.sum()):,} hits to {folder}.")
