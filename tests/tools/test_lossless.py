"""Restoring gives back every byte, name and time, and archiving costs the space that is promised."""

import os
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import naive
from tests.support.archives import archived, contents, noisy, write_small_run


def round_trip(cli, tmp_path, *flags):
    before = contents(tmp_path / "raw")
    archived(tmp_path / "raw", tmp_path / "archive", *flags)
    result = cli("restore", tmp_path / "archive", "--out", tmp_path / "restored")
    assert result.exit_code == 0, result.output
    assert contents(tmp_path / "restored") == before == contents(tmp_path / "raw")
    return sorted(contents(tmp_path / "archive").keys() - {".kelpiex.lock"})


def test_an_awkward_tree_comes_back_whole(cli, tmp_path):
    raw = tmp_path / "raw"
    write_small_run(raw / "a b" / "run[1]")
    naive.write_run(raw, "Zählung _S0C", (1, 2, 4))
    naive.write_run(raw, "data", (1,))
    naive.write_run(raw, "SPDC_ORT", range(1, 5))
    naive.write_metadata(
        raw, *(naive.record("SPDC", "ORT", 2, 40, start=n, shutter_s=n * 1e-6) for n in (1, 3))
    )
    frames = naive.random_frames(40)
    odd = {
        "cut_ORT1.bin": frames,
        "cut_ORT2.bin": frames[:5000],
        "cut_ORT3.bin": b"",
        "cut_ORT03.bin": frames,
        "cut_ORT4.bin": naive.header(mode=1) + frames,
        "cut_ORT1.bin.unfinished": b"",
        "cut_ORT1 - Copy.bin": frames,
        "._cut_ORT1.bin": b"resource fork",
        "windowed_ORT1.bin": b"\xff\xff" + frames,
        "metadata_dapkel_rtp.json": b"\xef\xbb\xbf{ cut",
    }
    if sys.platform == "linux":
        odd[os.fsdecode(b"caf\xe9_ORT1.bin")] = frames
    for name, data in odd.items():
        (raw / name).write_bytes(data)
    names = round_trip(cli, tmp_path)
    assert {"a b/run[1]/x_ORT.kelpie.h5", "SPDC_ORT.kelpie.h5", "SPDC_ORT_3.kelpie.h5"} < set(names)
    assert len(names) == 7 + (sys.platform == "linux")


@pytest.mark.parametrize("program", ["ORT", "ORC"])
def test_every_value_of_a_pixel_comes_back_from_a_list(cli, tmp_path, program):
    pixels = np.zeros((1024, 2**14 // 32), np.int64)
    pixels[(33 * np.arange(32)[:, None] + np.arange(512)) % 1024, np.arange(512)] = np.arange(2**14).reshape(
        32, -1
    )
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / f"x_{program}1.bin").write_bytes(naive.bytes_of(pixels.reshape(32, 32, -1)))
    (name,) = round_trip(cli, tmp_path)
    recovery_and_padding = 3 * 4096
    assert (tmp_path / "archive" / name).stat().st_size < pixels.size / 4 + recovery_and_padding


@pytest.mark.slow
@settings(max_examples=15)
@given(
    size=st.integers(0, 9000) | st.integers(2**21 - 20, 2**21 + 5000),
    header=st.sampled_from([b"", naive.header(), naive.header(length=200)]),
    density=st.sampled_from([0, 0.01, 0.3, 1]),
    program=st.sampled_from(["ORT", "S0C"]),
    flags=st.sampled_from([(), ("--no-header",), ("--nframes", "3")]),
)
def test_any_bytes_come_back(tmp_path_factory, cli, size, header, density, program, flags):
    folder, rng = tmp_path_factory.mktemp("any"), np.random.default_rng(size)
    (folder / "raw").mkdir()
    data = rng.integers(0, 256, size, np.uint8) * (rng.random(size) < density)
    (folder / "raw" / f"x_{program}1.bin").write_bytes(header + data.tobytes())
    round_trip(cli, folder, *flags)


def test_a_replay_takes_no_room_and_a_tail_that_is_none_is_kept(cli, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    data = naive.with_tail(naive.random_frames(8300))
    (raw / "x_ORT1.bin").write_bytes(data)
    (raw / "y_ORT1.bin").write_bytes(data[:-1] + b"\1")
    naive.write_metadata(raw, *(naive.record(prefix, "ORT", 1, 8300) for prefix in "xy"))
    sizes = [(tmp_path / "archive" / name).stat().st_size for name in round_trip(cli, tmp_path)]
    assert 20 * sizes[0] < 8300 * 2048
    assert sizes[0] < sizes[1] < 1.3 * sizes[0]


@pytest.mark.parametrize(("occupancy", "most"), [(0.02, 0.5), (0.4, 1.04), (0.7, 1.04), (1, 1.04)])
def test_neither_noise_nor_light_makes_it_much_larger(cli, tmp_path, occupancy, most):
    (tmp_path / "raw").mkdir()
    data = noisy(naive.random_frames(1100, occupancy, counts=True), counts=True)
    (tmp_path / "raw" / "x_ORC1.bin").write_bytes(data)
    (name,) = round_trip(cli, tmp_path)
    assert (tmp_path / "archive" / name).stat().st_size < most * len(data)


def test_restoring_overwrites_nothing_and_goes_on_where_it_stopped(cli, tmp_path):
    write_small_run(tmp_path / "raw")
    round_trip(cli, tmp_path)
    out, archive = tmp_path / "restored", tmp_path / "archive" / "x_ORT.kelpie.h5"
    (out / "x_ORT2.bin").unlink()
    result = cli("restore", archive, "--out", out)
    assert result.stdout.split()[-3:] == ["done", "1", "3"]
    assert contents(out) == contents(tmp_path / "raw")

    (out / "x_ORT2.bin").write_bytes(other := bytes((out / "x_ORT2.bin").stat().st_size))
    (out / "metadata.json").write_text("{}", encoding="utf-8")
    result = cli("restore", archive, "--out", out)
    assert result.exit_code == 1
    assert "x_ORT2.bin exists and differs" in result.stderr
    assert "restored as metadata (x_ORT).json" in result.stderr
    assert ((out / "x_ORT2.bin").read_bytes(), (out / "metadata.json").read_bytes()) == (other, b"{}")


def test_the_newest_metadata_of_a_folder_gets_its_name(cli, tmp_path):
    raw = tmp_path / "raw"
    write_small_run(raw)
    archived(raw, tmp_path / "archive")
    naive.write_run(raw, "y_ORT")
    naive.write_metadata(raw, naive.record("x", "ORT", 3, 12), naive.record("y", "ORT", 2, 40))
    archived(raw, tmp_path / "archive", "--prefix", "y", exit_code=1)
    assert cli("restore", tmp_path / "archive", "--out", tmp_path / "restored").exit_code == 0
    restored = contents(tmp_path / "restored")
    assert restored.pop("metadata (x_ORT).json")
    assert restored == contents(raw)
