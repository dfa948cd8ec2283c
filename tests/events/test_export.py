"""What `kelpiex export` writes is read back by others as the naive list of hits."""

import json
import warnings

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import kelpiex as kx
from kelpiex._events.events import Table
from tests import naive
from tests.events.naive_events import N_FRAMES, naive_events

BLOCK = {"rows": range(2, 10), "cols": range(4, 20)}  # 128 pixels
FLAG = ("--pixels", "2-9,4-19")


@pytest.fixture(autouse=True)
def many_batches(monkeypatch):
    monkeypatch.setattr("kelpiex._events.export._BATCH_HITS", 1000)
    monkeypatch.setattr("kelpiex._events.photon_hdf5._MOST_PHOTONS", 999)


@pytest.fixture
def export(cli, raw, tmp_path):
    def run(name, *flags, program="ORT"):
        result = cli("export", raw[0], "--program", program, "--out", tmp_path / name, *flags)
        assert result.exit_code == 0, result.stderr
        return tmp_path / name, result.stderr

    return run


def photons_of(path):
    """By the documented layout, with plain h5py."""
    with h5py.File(path) as file:
        data, offsets = file["photon_data"], file["user/kelpiex/file_offsets"][:]
        number = np.searchsorted(offsets, data["timestamps"][:], "right") - 1
        col, row = file["setup/detectors/position"][:][data["detectors"][:]].T
        table = pd.DataFrame(
            {"file": number, "frame": data["timestamps"][:] - offsets[number], "row": row, "col": col}
        )
        if "nanotimes" in data:
            unit_ps = data["nanotimes_specs/tcspc_unit"][()] * 1e12
            table["time_ps"] = file["user/kelpiex/nanotime_zero_ps"][()] + unit_ps * data["nanotimes"][:]
            assert data["nanotimes"][:].max() < data["nanotimes_specs/tcspc_num_bins"][()]
        return table, json.loads(file["user/kelpiex/about"][()])


@pytest.mark.parametrize(("program", "name"), [("ORT", "code"), ("S0C", "count")])
def test_parquet_holds_every_hit_and_says_what_they_mean(export, raw, program, name):
    before = sorted(raw[0].iterdir())
    path, said = export("hits.PARQUET", *["--compress"] * (program == "ORT"), program=program)
    pd.testing.assert_frame_equal(pd.read_parquet(path), naive_events(raw[1][program], name))
    assert pq.ParquetFile(path).num_row_groups >= 3
    about = json.loads(pq.read_schema(path).metadata[b"kelpiex"])
    assert (about["settings"]["shutter_s"], about["file_frames"]) == (8e-6, [N_FRAMES] * 3)
    assert ("a phase" in about["description"]) == (program == "ORT")
    assert "not contiguous" in about["description"]
    assert (said, sorted(raw[0].iterdir()), list(path.parent.iterdir())) == ("", before, [path])


def test_chosen_pixels_with_calibrated_times(export, raw, calibration):
    expected = naive_events(raw[1]["ORT"], **BLOCK, times=calibration[1])
    path, _ = export("hits.parquet", *FLAG, "--calibration", calibration[0])
    pd.testing.assert_frame_equal(pd.read_parquet(path), expected)

    path, said = export("hits.h5", *FLAG, "--calibration", calibration[0], "--compress")
    table, about = photons_of(path)
    timed = expected.dropna().drop(columns="code").reset_index(drop=True)
    pd.testing.assert_frame_equal(table, timed, check_dtype=False, rtol=0, atol=5.001)
    lost = f"{len(expected) - len(timed)} hits have no time"
    assert lost in said
    assert lost in about["notes"]
    assert "tttrlib" not in said


def test_photon_hdf5_of_all_pixels_warns_of_tttrlib(export, raw):
    path, said = export("hits.hdf5")
    expected = naive_events(raw[1]["ORT"]).drop(columns="code")
    pd.testing.assert_frame_equal(photons_of(path)[0], expected, check_dtype=False, rtol=1e-12)
    assert "1,024 detectors, and tttrlib" in said
    with h5py.File(path) as file:
        assert all(words in file["description"][()] for words in (b"a phase", b"not contiguous"))
        assert file["acquisition_duration"][()] == pytest.approx(900 * 9.735e-6)


def test_counts_become_a_row_a_photon(export, raw):
    hits = naive_events(raw[1]["S0C"], "count", **BLOCK)
    expected = hits.loc[hits.index.repeat(hits.pop("count"))].reset_index(drop=True)
    assert len(expected) > len(hits)
    pd.testing.assert_frame_equal(
        photons_of(export("c.h5", *FLAG, program="S0C")[0])[0], expected, check_dtype=False
    )


@pytest.mark.slow
@pytest.mark.parametrize(("program", "flags"), [("ORT", ()), ("ORT", (*FLAG, "--compress")), ("S0C", FLAG)])
def test_phconvert_finds_it_valid(export, program, flags):
    hdf5, tables = (pytest.importorskip(name) for name in ("phconvert.hdf5", "tables"))
    path, _ = export("hits.h5", *flags, program=program)
    with warnings.catch_warnings(action="error"), tables.open_file(path) as file:
        hdf5.assert_valid_photon_hdf5(
            file, warnings=False, skip_measurement_specs=True, require_rootformat=True
        )


@pytest.mark.parametrize(
    ("program", "clock", "rate_hz"), [("ORT", "5MHz", 5e6), ("ORT", "50MHz", 5e7), ("S0C", "5MHz", None)]
)
def test_the_setup_has_what_the_standard_makes_mandatory(export, raw, program, clock, rate_hz):
    """phconvert's validator leaves these rules out for a file without measurement_specs."""
    with h5py.File(export("hits.h5", *FLAG, "--clock", clock, program=program)[0]) as file:
        setup = file["setup"]
        numbers = {
            f"num_{name}" for name in ("spectral_ch", "polarization_ch", "split_ch", "spots", "pixels")
        }
        assert numbers | {"modulated_excitation", "excitation_alternated"} <= set(setup)
        assert (setup["lifetime"][()], *setup["excitation_cw"]) == ((1, 0) if rate_hz else (0, 1))
        if rate_hz:
            assert list(setup["laser_repetition_rates"]) == pytest.approx([rate_hz])
            specs = {name: value[()] for name, value in file["photon_data/nanotimes_specs"].items()}
            assert specs["tcspc_range"] == pytest.approx(specs["tcspc_unit"] * specs["tcspc_num_bins"])
            largest_s = 74.9e-12 * naive_events(raw[1]["ORT"], **BLOCK).code.max()
            assert 0 < specs["tcspc_range"] - max(1 / rate_hz, largest_s) < 75e-12


def test_tttrlib_reads_the_same_photons(export, raw):
    tttrlib = pytest.importorskip("tttrlib")
    read = tttrlib.TTTR(str(export("hits.h5", *FLAG)[0]), "PHOTON-HDF5")
    expected = naive_events(raw[1]["ORT"], **BLOCK)
    np.testing.assert_array_equal(read.macro_times, N_FRAMES * expected.file + expected.frame)
    np.testing.assert_array_equal(read.micro_times, expected.code)
    np.testing.assert_array_equal(read.routing_channels, 16 * (expected.row - 2) + expected.col - 4)
    assert read.header.macro_time_resolution == pytest.approx(9.735e-6)
    assert read.header.micro_time_resolution == pytest.approx(74.9e-12, abs=0, rel=1e-9)


@pytest.mark.parametrize("name", ["hits.parquet", "hits.h5"])
def test_a_failure_half_way_leaves_the_old_file(cli, export, raw, monkeypatch, name):
    path, _ = export(name, *FLAG)
    before, batches = path.read_bytes(), Table.batches

    def failing(*arguments):
        yield next(batches(*arguments))
        raise kx.KelpieError("a file is gone")

    monkeypatch.setattr(Table, "batches", failing)
    arguments = ("export", raw[0], "--program", "ORT", "--out", path)
    assert "pass --overwrite" in cli(*arguments).stderr
    assert "a file is gone" in cli(*arguments, "--overwrite").stderr
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_run_without_a_hit_gives_empty_files(cli, tmp_path):
    (tmp_path / "A_ORT1.bin").write_bytes(naive.random_frames(5, 0))
    for name in ("out/hits.parquet", "out/hits.h5"):
        flags = ("--nframes", 5, "--frame-period", "9us", "--out", tmp_path / name)
        assert "Wrote 0 rows" in cli("export", tmp_path, *flags).stdout
    assert pd.read_parquet(tmp_path / "out/hits.parquet").shape == (0, 6)


def test_what_cannot_be_exported_is_refused_by_name(cli, raw, calibration, tmp_path):
    naive.write_run(tmp_path / "bare")
    one = (raw[0], "--program", "ORT")
    for arguments, out, cause in (
        (one, "hits.csv", "names no format"),
        (one, "A_ORT.kelpie.h5", "name of an archive"),
        ((*one, "--pixels", "32,0"), "hits.h5", "no pixel"),
        ((*one, "--calibration", calibration[0], "--overwrite"), calibration[0], "is an input"),
        ((raw[0],), "hits.h5", "A_S0C"),
        ((raw[0], "--program", "S0C", "--calibration", calibration[0]), "hits.h5", "needs timestamps"),
        ((tmp_path / "bare", "--nframes", 40), "hits.h5", "--frame-period"),
    ):
        result = cli("export", *arguments, "--out", tmp_path / out)
        assert result.exit_code
        assert cause in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bare"]
