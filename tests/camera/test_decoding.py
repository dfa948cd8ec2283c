import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._camera import frame
from tests import naive


def decoded(data, field):
    words = np.frombuffer(data, ">u4").reshape(-1, 512)
    out = np.empty((len(words), 32, 32), np.int16)
    frame.decode(words, field, out)
    return out.transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("offset", "word", "pixel", "counts", "codes"),
    [
        (0, "0FFFC000", (0, 0), [511, 0], [8169, -8]),
        (4, "00038007", (0, 4), [0, 0], [-14, -7]),
        (32, "01954A32", (0, 2), [50, 81], [803, 1294]),
        (2044, "F0050013", (31, 30), [0, 0], [4, -3]),
    ],
)
def test_worked_examples(offset, word, pixel, counts, codes):
    data = bytes(offset) + bytes.fromhex(word) + bytes(2044 - offset)
    row, col = pixel
    assert decoded(data, "photon_counts")[row, col : col + 2, 0].tolist() == counts
    assert decoded(data, "time_series")[row, col : col + 2, 0].tolist() == codes


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(1, 20))
def test_every_field_equals_the_naive_decoder_on_random_bytes(seed, n_frames):
    data = np.random.default_rng(seed).bytes(2048 * n_frames)
    coarse, fine = np.divmod(naive.pixels_of(data), 16)
    np.testing.assert_array_equal(decoded(data, "photon_counts"), naive.counts_of(data))
    np.testing.assert_array_equal(decoded(data, "time_series"), naive.codes_of(data))
    np.testing.assert_array_equal(decoded(data, "coarse"), coarse)
    np.testing.assert_array_equal(decoded(data, "fine"), fine)


def test_every_code_and_count_survives_the_encoder():
    codes = np.resize(np.arange(1, 8181), (8, 32, 32))
    data = frame.encode(frame.pixels_from_codes(codes)).tobytes()
    np.testing.assert_array_equal(naive.codes_of(data), codes.transpose(1, 2, 0))
    counts = np.arange(1024).reshape(1, 32, 32)
    data = frame.encode(frame.pixels_from_counts(counts)).tobytes()
    np.testing.assert_array_equal(naive.counts_of(data)[..., 0], np.minimum(counts[0], 511))


def test_idle_frames_are_only_the_two_known_patterns():
    frames = [
        "00000000" * 512,
        "00038007" * 512,
        "F0038007" * 512,
        "0FFFFFFF" * 512,
        "00000000" * 511 + "00000020",
    ]
    words = np.frombuffer(bytes.fromhex("".join(frames)), ">u4").reshape(-1, 512)
    assert frame.is_idle(words).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("start", [b"", naive.header()])
def test_unpack_gives_float64_and_skips_a_header(tmp_path, start):
    data = naive.random_frames(300, 0.3)
    (tmp_path / "data1.bin").write_bytes(start + data)
    time_series, photon_counts = kx.unpack(tmp_path / "data1.bin", 290)
    assert time_series.dtype == photon_counts.dtype == np.float64
    np.testing.assert_array_equal(time_series, naive.codes_of(data)[..., :290])
    np.testing.assert_array_equal(photon_counts, naive.counts_of(data)[..., :290])
    assert kx.unpack(str(tmp_path / "data1.bin"), 5, False)[0] is None


def test_unpack_refuses_more_frames_than_the_file_holds(tmp_path):
    naive.write_run(tmp_path, numbers=[1], n_frames=10)
    with pytest.raises(kx.KelpieError, match=r"SPDC_ORT1.bin.*10 whole frames.*nframes is 11"):
        kx.unpack(tmp_path / "SPDC_ORT1.bin", 11)
