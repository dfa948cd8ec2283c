import struct

import numpy as np
import pytest

import kelpiex as kx
from tests import naive

FRAMES = naive.random_frames(5, 0.3)


def opened(tmp_path, data, name="a_ORT1.bin", **options):
    (tmp_path / name).write_bytes(data)
    return kx.open_run(tmp_path, **({"nframes": 5} | options))


def full_header(program=b"S2T", nframes=5, shutter_s=2e-7, length=128):
    optional = struct.pack(
        ">16sIdddd48sI", program, nframes, shutter_s, 9.7e-6, 1e-7, 21.5, "läuft".encode(), 0
    )
    return (naive.header(length=length) + optional).ljust(128, b"\0")


def test_a_bare_header_gives_run_number_start_time_and_mode_also_in_results(tmp_path):
    ds = opened(tmp_path, naive.header() + FRAMES)
    np.testing.assert_array_equal(ds.time_series, naive.codes_of(FRAMES))
    kx.save(tmp_path / "out.h5", kx.hitmap(ds))
    for each in (ds, kx.load(tmp_path / "out.h5")["hitmap"]):
        assert each.run_number == 7
        assert each.start_time == np.datetime64("2023-11-14T22:13:20")
        assert each.readout_mode == "full_frame"


def test_optional_fields_as_documented(tmp_path):
    ds = opened(tmp_path, full_header() + FRAMES, "data1.bin", nframes=None)
    settings = [
        ds[name].item()
        for name in ("program", "shutter_s", "frame_period_s", "clock_period_s", "bias_voltage_v")
    ]
    assert settings == ["S2T", 2e-7, 9.7e-6, 1e-7, 21.5]
    assert (ds.attrs["run_id"], ds.attrs["nframes_source"], ds.attrs["program_source"]) == (
        "läuft",
        "header",
        "header",
    )


def test_fields_are_present_as_far_as_the_length_reaches(tmp_path):
    ds = opened(tmp_path, full_header(length=37)[:37] + FRAMES, "data1.bin", nframes=None)
    assert ds.program == "S2T"
    assert np.isnan(ds.shutter_s)
    np.testing.assert_array_equal(ds.time_series, naive.codes_of(FRAMES))


def test_zeros_are_not_given_and_unknown_trailing_bytes_are_skipped(tmp_path):
    ds = opened(tmp_path, naive.header(length=400).ljust(117, b"\0") + b"\xab" * 283 + FRAMES)
    assert np.isnan(ds.shutter_s)
    np.testing.assert_array_equal(ds.time_series, naive.codes_of(FRAMES))


def test_argument_beats_header_beats_metadata(tmp_path):
    naive.write_metadata(tmp_path, naive.record("a", "S2T", 1, 5, shutter_s=1e-6))
    assert opened(tmp_path, naive.header() + FRAMES, "a_S2T1.bin").shutter_s == 1e-6
    assert opened(tmp_path, full_header() + FRAMES, "a_S2T1.bin").shutter_s == 2e-7
    assert kx.open_run(tmp_path, shutter_s=3e-7).shutter_s == 3e-7


@pytest.mark.parametrize("first_bits", ["0000", "0123", "0FFF"])
def test_first_bits_up_to_0fff_are_headerless(tmp_path, first_bits):
    data = bytes.fromhex(first_bits) + FRAMES[2:]
    np.testing.assert_array_equal(opened(tmp_path, data).time_series, naive.codes_of(data))


@pytest.mark.parametrize("first_bits", ["1000", "EFFE", "F005"])
def test_other_first_bits_are_read_with_a_warning(tmp_path, first_bits):
    data = bytes.fromhex(first_bits) + FRAMES[2:]
    with pytest.warns(kx.KelpieWarning, match=r"a_ORT1.bin.*unused bits"):
        np.testing.assert_array_equal(opened(tmp_path, data).time_series, naive.codes_of(data))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xff\xff" + FRAMES[2:], "old windowed file"),
        (b"\xff\xef" + FRAMES[2:], "wrong byte order"),
        (naive.header(version=2) + FRAMES, "unknown version 2"),
        (naive.header(mode=1) + FRAMES, "windowed"),
        (naive.header(mode=9) + FRAMES, "mode is 9"),
        (naive.header()[:9], "cut short at 9 of 13"),
        (naive.header(length=12) + FRAMES, "length is 12"),
        (naive.header(length=20_000) + FRAMES, "past the end"),
        (full_header(program=b"XYZ") + FRAMES, "damaged: program"),
        (full_header(shutter_s=float("nan")) + FRAMES, "damaged: shutter_s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_by_name(tmp_path, data, cause):
    with pytest.raises(kx.KelpieError, match=rf"a_ORT1.bin.*{cause}"):
        opened(tmp_path, data)


@pytest.mark.parametrize("first_bits", ["EFFF", "FFFF", "FFEF", "1234"])
def test_header_false_reads_any_file_as_frames(tmp_path, first_bits):
    data = bytes.fromhex(first_bits) + FRAMES[2:]
    np.testing.assert_array_equal(opened(tmp_path, data, header=False).time_series, naive.codes_of(data))


def test_header_true_requires_one(tmp_path):
    with pytest.raises(kx.KelpieError, match="has no header"):
        opened(tmp_path, FRAMES, header=True)


def test_headered_and_headerless_files_share_a_run(tmp_path):
    (tmp_path / "a_ORT2.bin").write_bytes(FRAMES)
    ds = opened(tmp_path, naive.header() + FRAMES)
    np.testing.assert_array_equal(ds.time_series, naive.codes_of(FRAMES * 2))
    with pytest.warns(kx.KelpieWarning, match=r"Assumed for .*a_ORT2.bin.*shutter_s"):
        assert opened(tmp_path, full_header(b"ORT") + FRAMES, nframes=None).sizes["frame"] == 10


def test_a_header_that_contradicts_the_name_wins_with_a_warning(tmp_path):
    with pytest.warns(kx.KelpieWarning, match="the name says ORT; the header's S0C is used"):
        assert "photon_counts" in opened(tmp_path, full_header(b"S0C") + FRAMES)
