"""The same work as dapkel does it, and the bare read."""

import mmap
import shutil
from concurrent.futures import ThreadPoolExecutor

from dapkel.functions import dcr_analysis, delta_t, hitmap_analysis, tdc_calibration
from dapkel.functions.unpack import unpack as dapkel_unpack
from dask.system import CPU_COUNT

from kelpiex._camera.blocks import TILE
from tests.benchmarks.data import CLOCK_PERIOD_S, GROUP_A, GROUP_B, NFRAMES, SHUTTER_S, files_of


def bare_read(folder):
    """The frames' bytes into a buffer that stays in the cache, on every core."""

    def read(paths):
        buffer = memoryview(mmap.mmap(-1, TILE * 2048))  # starts on a page, which is faster
        for path in paths:
            with open(path, "rb", buffering=0) as stream:
                for left in range(NFRAMES * 2048, 0, -len(buffer)):
                    stream.readinto(buffer[:left])

    paths = files_of(folder)
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(read, [paths[core::CPU_COUNT] for core in range(CPU_COUNT)]))


def _program(folder):
    return (
        {"mode": "count", "tag": "ORC"}
        if files_of(folder)[0].endswith("C1.bin")
        else {"mode": "timestamp", "tag": "ORT"}
    )


def hitmap(folder):
    return hitmap_analysis.compute_hitmap(str(folder), NFRAMES, **_program(folder))


def dcr(folder):
    return dcr_analysis.compute_dcr_32(
        str(folder), NFRAMES, open_shutter_time_s=SHUTTER_S, **_program(folder)
    )


def code_histogram(folder):
    return tdc_calibration.compute_code_histogram(files_of(folder), nframes=NFRAMES, n_codes=1450)


def coincidences(folder, **options):
    """With our window and bins; dapkel's default grid is larger, and slower."""
    options = {"apply_TDC_calibration": False} | options
    saved = delta_t.calculate_and_save_delta_counts(
        str(folder),
        [GROUP_A, GROUP_B],
        nframes=NFRAMES,
        open_shutter_time_s=CLOCK_PERIOD_S,
        support_s=CLOCK_PERIOD_S,
        subtract_background=True,
        **options,
    )
    counts = delta_t.load_delta_counts(counts_path=saved, pool=False)[0].copy()
    shutil.rmtree(folder / "processed")
    return counts


def calibrated_coincidences(folder):
    board = {"daughterboard_number": "D0", "motherboard_number": "M0", "spad": 0}
    return coincidences(folder, apply_TDC_calibration=True, grid_s=10e-12, **board)


def unpack(folder):
    for path in files_of(folder):
        arrays = dapkel_unpack(path, NFRAMES)
    return arrays[0]
