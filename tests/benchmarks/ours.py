"""Each piece of work as kelpiex does it, from opening the run to the computed result."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import xarray as xr

import kelpiex as kx
from tests.benchmarks.data import CLOCK_PERIOD_S, GROUP_A, GROUP_B, NFRAMES, files_of, open_run


def dapkel_calibration():
    package = Path(find_spec("dapkel").submodule_search_locations[0])
    table = package / "params/calibration_data/D0_M0_TDC_LUT_SPAD0_S0.npy"
    return kx.load_calibration(table, clock_period_s=CLOCK_PERIOD_S)


def hitmap(folder):
    return kx.hitmap(open_run(folder)).compute().hits.values


def dcr(folder):
    return kx.dcr(open_run(folder)).compute().dcr_uncorrected.values  # as dapkel gives it


def code_histogram(folder):
    return kx.code_histogram(open_run(folder)).compute().code_counts.values


def coincidences(folder):
    return kx.coincidences(open_run(folder), GROUP_A, GROUP_B).compute().counts.values


def calibrated_coincidences(folder):
    return (
        kx.coincidences(open_run(folder), GROUP_A, GROUP_B, calibration=dapkel_calibration())
        .compute()
        .counts.values
    )


def find_pairs(folder):
    return kx.find_pairs(open_run(folder))


def four_together(folder):
    names = ["hitmap", "dcr", "code_histogram", "coincidences"]
    return kx.analyse(open_run(folder), names, a=GROUP_A, b=GROUP_B).compute()


def reprocess(folder, analyses):
    from kelpiex._cli import main

    flags = ["--nframes", "10000", "--shutter", "8us", "--clock", "10MHz", "--analyses", ",".join(analyses)]
    if "coincidences" in analyses:
        flags += ["--a", "7-10,7-10", "--b", "20-23,20-23"]
    with tempfile.TemporaryDirectory() as out:
        try:
            main(["reprocess", str(folder), "--out", out, *flags])
        except SystemExit as end:
            if end.code:
                raise


def plain_sum(folder):
    return open_run(folder).photon_counts.sum("frame").values


def unpack(folder):
    for path in files_of(folder):
        arrays = kx.unpack(path, NFRAMES)
    return arrays[0]


def _through_xarray(folder):
    return xr.open_dataset(folder, engine="kelpie", chunks={}, nframes=NFRAMES, clock_period_s=CLOCK_PERIOD_S)


def hitmap_of_slice(folder):
    # Reversing the columns makes a slice that still holds every frame, so it can be compared.
    return kx.hitmap(open_run(folder).isel(col=slice(None, None, -1))).compute().hits.values[:, ::-1]


def hitmap_through_xarray(folder):
    return kx.hitmap(_through_xarray(folder)).compute().hits.values


def coincidences_through_xarray(folder):
    return kx.coincidences(_through_xarray(folder), GROUP_A, GROUP_B).compute().counts.values
