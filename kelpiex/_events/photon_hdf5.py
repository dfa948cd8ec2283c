"""Writes hits as Photon-HDF5, the exchange format of photon counting. docs/events.md gives the mapping."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, PIXELS, SIDE
from kelpiex._camera.metadata import frame_overhead_s
from kelpiex._events.events import Columns, Stream
from kelpiex._hdf5.streams import new_hdf5
from kelpiex._schema.described import as_json
from kelpiex._schema.spec import storable_text
from kelpiex._util.errors import KelpieError, warn
from kelpiex._util.interrupts import stop_if_asked
from kelpiex._util.version import __version__

_FORMAT = {"format_name": "Photon-HDF5", "format_version": "0.5"}
_TTTRLIB_DETECTORS = 128
_MOST_BINS = 2**16 - 1  # readers hold a nanotime in 16 bits
_FINEST_BIN_PS = 10
_CHUNK = 2**16
_MOST_PHOTONS = 2**22
_PULSED = (
    "The format allows nanotimes only with a pulsed source, so the reference clock is entered as that "
    "source, whatever the light was."
)


class _Bins(NamedTuple):
    """`time_ps` is `zero_ps + width_ps * nanotime`, to half a bin."""

    width_ps: float
    zero_ps: float
    number: int


def write_photon_hdf5(path: Path, stream: Stream, *, compress: bool) -> int:
    frames, pixels = stream.frames, stream.pixels
    if not frames.settings["frame_period_s"]:
        raise KelpieError(
            f"{frames.name} has no known frame period, which is the unit of Photon-HDF5's timestamps. "
            "Pass --frame-period, such as 9.7us, or export to .parquet."
        )
    if len(pixels) > _TTTRLIB_DETECTORS:
        warn(
            f"The file has {len(pixels):,} detectors, and tttrlib silently reads every number above "
            f"{_TTTRLIB_DETECTORS - 1} as {_TTTRLIB_DETECTORS - 1}. For tttrlib, choose at most "
            f"{_TTTRLIB_DETECTORS} with --pixels."
        )
    bins = _bins_of(stream)
    offsets = np.append(0, np.cumsum(frames.files.last + 1))
    detector_of = np.zeros(PIXELS, np.uint8 if len(pixels) <= 256 else np.uint16)
    detector_of[pixels] = np.arange(len(pixels))
    counts, n_untimed, n_bins_used = np.zeros(len(pixels), np.int64), 0, 0

    with new_hdf5(path) as file:
        types = {"timestamps": np.int64, "detectors": detector_of.dtype} | (
            {"nanotimes": np.uint16} if bins else {}
        )
        packing = {"compression": "gzip", "compression_opts": 1, "shuffle": True} if compress else {}
        datasets = {
            name: file.create_dataset(
                f"photon_data/{name}", (0,), type, maxshape=(None,), chunks=(_CHUNK,), **packing
            )
            for name, type in types.items()
        }
        for hits in stream.batches:
            photons = {
                "timestamps": offsets[hits["file"]] + hits["frame"],
                "detectors": detector_of[SIDE * hits["row"] + hits["col"]],
            }
            if bins:
                photons["nanotimes"] = np.rint((hits["time_ps"] - bins.zero_ps) / bins.width_ps)
                if not (timed := np.isfinite(hits["time_ps"])).all():
                    n_untimed += int((~timed).sum())
                    photons = {name: values[timed] for name, values in photons.items()}
                n_bins_used = max(n_bins_used, int(photons["nanotimes"].max(initial=0)) + 1)
            for part in [photons] if bins else _repeated(photons, hits["count"]):
                counts += np.bincount(part["detectors"], minlength=len(pixels))
                for name, values in part.items():
                    _append(datasets[name], values)

        # The TDC starts again with each period of the clock, but no nanotime may lie outside the range.
        if bins and (clock_s := frames.settings["clock_period_s"]):
            n_bins = math.ceil(round((clock_s * 1e12 - bins.zero_ps) / bins.width_ps, 6))
            bins = bins._replace(number=max(min(n_bins, bins.number), n_bins_used))
        notes = (
            [f"{n_untimed:,} hits have no time in the calibration, and are left out."] if n_untimed else []
        )
        _describe(
            file,
            _fields(stream, bins, counts, offsets) | {"user/kelpiex/about": as_json(stream.about(*notes))},
        )
    for note in notes:
        warn(note)
    return int(counts.sum())


def _bins_of(stream: Stream) -> _Bins | None:
    """Chooses the bins of the nanotimes.

    Without a calibration, a nanotime is the code, or counts the codes backwards if time is reversed.
    """
    times = stream.table.times
    if times is None:
        return None
    if not stream.table.calibration:
        return _Bins(NOMINAL_CODE_PS, float(np.nanmin(times[:, 1:])) - NOMINAL_CODE_PS, MAX_CODE + 1)
    # A pixel's delay can put its first codes before zero.
    zero_ps = math.floor(np.fmin.reduce(times, axis=None, initial=0))
    span_ps = np.fmax.reduce(times, axis=None, initial=0) - zero_ps
    width_ps = max(_FINEST_BIN_PS, math.ceil(span_ps / (_MOST_BINS - 1)))
    return _Bins(float(width_ps), float(zero_ps), math.ceil(span_ps / width_ps) + 1)


def _repeated(photons: Columns, count: NDArray[np.int32]) -> Iterator[Columns]:
    """Yields a row for each counted photon, a few million at a time."""
    step = max(1, _MOST_PHOTONS // int(count.max()))
    for rows in (slice(start, start + step) for start in range(0, len(count), step)):
        yield {name: values[rows].repeat(count[rows]) for name, values in photons.items()}


def _append(dataset: h5py.Dataset, values: NDArray[Any]) -> None:
    start = len(dataset)
    dataset.resize((start + len(values),))
    dataset[start:] = values.astype(dataset.dtype, copy=False)
    stop_if_asked()


def _fields(stream: Stream, bins: _Bins | None, counts: Any, offsets: Any) -> dict[str, Any]:
    settings, source = stream.frames.settings, stream.frames.attrs.get("frame_period_s_source")
    period_s, pixels = float(settings["frame_period_s"]), stream.pixels
    period_s += frame_overhead_s(period_s, settings["shutter_s"], source)
    fields: dict[str, Any] = _FORMAT | {
        "description": f"{stream.description} A timestamp counts frames, through all files without a gap.",
        "acquisition_duration": offsets[-1] * period_s,
        "photon_data/timestamps_specs/timestamps_unit": period_s,
        "setup/num_pixels": len(pixels),
        # The standard demands these. The camera knows nothing of the optics before it.
        **{f"setup/num_{name}": 1 for name in ("spots", "spectral_ch", "polarization_ch", "split_ch")},
        "setup/modulated_excitation": 0,
        "setup/excitation_alternated": np.zeros(1, np.uint8),
        "setup/excitation_cw": np.array([bins is None], np.uint8),
        "setup/lifetime": int(bins is not None),
        "setup/detectors/id": np.arange(len(pixels)),
        "setup/detectors/id_hardware": pixels,
        "setup/detectors/position": np.stack([pixels % SIDE, pixels // SIDE], axis=1),
        "setup/detectors/counts": counts,
        **{f"identity/{name}": text for name, text in _FORMAT.items()},
        "identity/format_url": "http://photon-hdf5.org/",
        "identity/software": "kelpiex",
        "identity/software_version": __version__,
        "identity/creation_time": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}",
        "user/kelpiex/file_offsets": offsets,
    }
    if bins:
        clock_s = stream.frames.settings["clock_period_s"]
        fields["description"] += f" {_PULSED}"
        fields |= {
            "setup/laser_repetition_rates": [1 / clock_s if clock_s else np.nan],
            "photon_data/nanotimes_specs/tcspc_unit": bins.width_ps * 1e-12,
            "photon_data/nanotimes_specs/tcspc_num_bins": bins.number,
            "photon_data/nanotimes_specs/tcspc_range": bins.number * bins.width_ps * 1e-12,
            "user/kelpiex/nanotime_zero_ps": bins.zero_ps,
        }
    return fields


def _describe(file: h5py.File, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        file[name] = _fixed_text(value) if isinstance(value, str) else value
    file.attrs.update({name: _fixed_text(text) for name, text in _FORMAT.items()})
    for name, title in _TITLES.items():
        if name in file:
            file[name].attrs["TITLE"] = _fixed_text(title)


def _fixed_text(text: str) -> np.bytes_:
    """Encodes text at a fixed length.

    The standard's readers use PyTables, which has no text of variable length.
    """
    return np.bytes_(storable_text(text).encode())


# The titles that version 0.5 of the standard prescribes for the nodes that we write. They are its words,
# and a file is valid only if it repeats them to the letter.
_TITLES = {
    "/": "A file format for photon-counting detector based single-molecule spectroscopy experiments.",
    "/acquisition_duration": "Measurement duration in seconds.",
    "/description": "A user-defined comment describing the data file.",
    "/format_name": "Name of the file format.",
    "/format_version": "Version for the Photon-HDF5 format.",
    "/photon_data": "Group containing arrays of photon-data.",
    "/photon_data/timestamps": (
        "Array of photon timestamps. Units specified in timestamps_units (defined in timestamps_specs/)."
    ),
    "/photon_data/detectors": "Array of pixel IDs for each timestamp.",
    "/photon_data/nanotimes": (
        "TCSPC photon arrival time (nanotimes). Units and other specifications are in nanotimes_specs group."
    ),
    "/photon_data/timestamps_specs": "Specifications for timestamps.",
    "/photon_data/timestamps_specs/timestamps_unit": "Value of 1-unit timestamp-increment in seconds.",
    "/photon_data/nanotimes_specs": "Group for nanotime-specific data.",
    "/photon_data/nanotimes_specs/tcspc_unit": (
        "Value of 1-unit nanotime-increment in seconds (TCSPC bin size)."
    ),
    "/photon_data/nanotimes_specs/tcspc_num_bins": "Number of TCSPC bins.",
    "/photon_data/nanotimes_specs/tcspc_range": "TCSPC full-scale range in seconds.",
    "/setup": "Information about the experimental setup.",
    "/setup/num_pixels": "Total number of detector pixels.",
    "/setup/num_spots": 'Number of excitation (or detection) "spots" in the sample.',
    "/setup/num_spectral_ch": "Number of distinct spectral bands which are acquired.",
    "/setup/num_polarization_ch": "Number of distinct polarization states which are acquired.",
    "/setup/num_split_ch": (
        "Number of distinct detection channels detecting the same spectral band and polarization. This "
        "value is > 1 when using a non-polarizing beam splitter."
    ),
    "/setup/modulated_excitation": (
        "True (i.e. 1) if there is any form of excitation modulation of excitation wavelength (as in "
        "us-ALEX or PAX) or polarization. This field is also True for pulse-interleaved excitation (PIE) or"
        " ns-ALEX measurements."
    ),
    "/setup/excitation_alternated": (
        "New in version 0.5. Indicates whether each excitation source is alternated (True, or 1) or not "
        "alternated (False, or 0)."
    ),
    "/setup/excitation_cw": (
        "For each excitation source, this field indicates whether excitation is continuous wave (CW), True "
        "(i.e. 1), or pulsed, False (i.e. 0)."
    ),
    "/setup/laser_repetition_rates": "Repetition rates in Hz for each laser. CW lasers have a value of 0.",
    "/setup/lifetime": (
        "True (i.e. 1) if the measurement includes a nanotimes array of photon arrival times with respect "
        "to a laser pulse (as in TCSPC measurements)."
    ),
    "/setup/detectors": (
        "Metadata relative to each detector's pixel. Each field is an array with size equal to the number "
        "of the detectors."
    ),
    "/setup/detectors/id": "Detector IDs as they appear on /photon_data/detectors.",
    "/setup/detectors/id_hardware": "Original IDs assigned by the acquisition hardware to each detector.",
    "/setup/detectors/counts": "Total number of counts detected by each detector.",
    "/setup/detectors/position": (
        "2-D array of integers containing the X-Y coordinates of each pixel in the array."
    ),
    "/identity": "Information about the Photon-HDF5 data file.",
    "/identity/creation_time": "Creation time of the current Photon-HDF5 file.",
    "/identity/software": "Name of the software used to create the current Photon-HDF5 file.",
    "/identity/software_version": "Version of the software used to create current the Photon-HDF5 file.",
    "/identity/format_name": "Name of the file format.",
    "/identity/format_version": "Version for the Photon-HDF5 format.",
    "/identity/format_url": "Official URL for the Photon-HDF5 format.",
}
