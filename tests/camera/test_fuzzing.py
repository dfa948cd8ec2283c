"""A parser reads valid input right. Whatever else it is given, it answers or raises KelpieError."""

import json
import struct
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._camera.header import parse_header
from kelpiex._camera.metadata import Record
from kelpiex._camera.names import parse_name
from kelpiex._camera.programs import PROGRAMS
from kelpiex._util.units import parse_seconds
from tests import naive

TEXT = st.text(st.characters(), max_size=8)  # with lone surrogates
SCALARS = st.none() | st.booleans() | st.integers(-2, 50) | st.integers() | st.floats() | TEXT
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
DATES = st.datetimes().map(str) | st.sampled_from(["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"])


@settings(max_examples=500)
@given(
    st.sampled_from([b"", b"\xef\xff", b"\xef\xff\0\1", naive.header(length=128)]), st.binary(max_size=140)
)
def test_header(start, rest):
    data = start + rest
    with suppress(kx.KelpieError):
        header = parse_header("x.bin", data[:128], len(data), expected=None)
        assert (header is None) == (data[:2] != b"\xef\xff")
        assert header is None or 13 <= header.length <= len(data)


@settings(max_examples=500)
@given(
    st.lists(
        TEXT | st.sampled_from([*PROGRAMS, "_", "._", " - Copy", "7", "٣", "9" * 40, ".bin"]), max_size=6
    )
)
def test_names(parts):
    name = parse_name("".join(parts))
    assert name.program in (None, *PROGRAMS)
    assert name.number >= -1


@settings(max_examples=200)
@given(TEXT | st.from_regex(r"[0-9.e+-]{1,8} ?(ns|MHz|s)", fullmatch=True))
@example("-1S")
def test_times(text):
    with suppress(kx.KelpieError):
        assert 0 <= parse_seconds(text, period=True) < np.inf


RECORDS = st.dictionaries(st.sampled_from(list(Record.model_fields)) | TEXT, JSON | DATES, max_size=4).map(
    lambda changes: naive.record("SPDC", "ORT", 2, 4) | changes
)
DOCUMENTS = JSON | st.fixed_dictionaries(
    {"schema_version": st.just(1) | JSON, "runs": st.lists(RECORDS | JSON, max_size=3)}
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    naive.write_run(folder, n_frames=4)
    return folder


@pytest.mark.slow
@settings(max_examples=400)
@given(
    content=DOCUMENTS.map(lambda d: json.dumps(d).encode()) | st.binary(max_size=20) | st.just(b"[" * 10**5)
)
def test_metadata(folder, content):
    (folder / "metadata.json").write_bytes(content)
    assert kx.find_runs(folder).n_files.sum() == 2
    with warnings.catch_warnings(action="ignore", category=kx.KelpieWarning), suppress(kx.KelpieError):
        assert 1 <= kx.open_run(folder).sizes["frame"] <= 8


@settings(max_examples=200)
@given(document=JSON | st.fixed_dictionaries({"masks": st.fixed_dictionaries({"32x32": JSON})}))
def test_masks(folder, document):
    (folder / "mask.json").write_text(json.dumps(document))
    with suppress(kx.KelpieError):
        kx.save_mask(folder / "copy.json", folder / "mask.json", overwrite=True)
        assert all(
            0 <= row < 32
            for row, _ in json.loads((folder / "copy.json").read_text("utf-8"))["masks"]["32x32"]
        )


SHUTTERS = st.floats(1e-9, 8e-6)
PREFIXES = st.text("abXYZ019 _-.µě", max_size=8).filter(lambda prefix: not prefix.startswith("._"))


@given(st.sampled_from(list(PROGRAMS)), st.integers(1, 2**31 - 1), SHUTTERS, st.integers(1, 65_535))
def test_valid_headers_are_read(program, nframes, shutter_s, run_number):
    data = struct.pack(">HHHHIB16sId", 0xEFFF, 1, 41, run_number, 7, 0, program.encode(), nframes, shutter_s)
    header = parse_header("x.bin", data, len(data), expected=None)
    assert (header.program, header.start_time, header.length) == (program, 7, 41)
    assert header.settings.given() == {"nframes": nframes, "shutter_s": shutter_s, "run_number": run_number}


@given(
    PREFIXES.filter(lambda p: p != "."),
    st.sampled_from(list(PROGRAMS)),
    st.integers(0, 99_999),
    st.booleans(),
)
def test_valid_names_are_read(prefix, program, number, lower):
    tag = program.lower() if lower else program
    assert parse_name(f"{prefix}_{tag}{number}.bin") == (prefix, program, number, False)


@given(st.integers(1, 999), st.sampled_from(["", " "]))
def test_valid_times_are_read(number, space):
    for unit, expected in {"ns": number / 1e9, "us": number / 1e6, "MHz": 1e-6 / number}.items():
        assert parse_seconds(f"{number}{space}{unit}", period=True) == pytest.approx(
            expected, rel=1e-12, abs=0
        )


@settings(max_examples=40)
@given(
    nframes=st.integers(1, 4),
    shutter_s=SHUTTERS,
    bias=st.floats(1, 40),
    unknown=st.dictionaries(TEXT.map("x_{}".format), JSON, max_size=3),
)
def test_valid_metadata_is_read_without_a_warning(folder, nframes, shutter_s, bias, unknown):
    record = naive.record("SPDC", "ORT", 2, nframes, shutter_s=shutter_s, bias_voltage_v=bias)
    naive.write_metadata(folder, record | unknown)
    with warnings.catch_warnings(action="error", category=kx.KelpieWarning):
        ds = kx.open_run(folder)
    assert (ds.sizes["frame"], ds.shutter_s, ds.bias_voltage_v) == (2 * nframes, shutter_s, bias)


@settings(max_examples=40)
@given(pixels=st.lists(st.lists(st.integers(0, 31), min_size=2, max_size=2), max_size=4))
def test_valid_masks_are_read(folder, pixels):
    (folder / "mask.json").write_text(json.dumps({"masks": {"32x32": pixels}}))
    kx.save_mask(folder / "copy.json", folder / "mask.json", overwrite=True)
    saved = json.loads((folder / "copy.json").read_text("utf-8"))["masks"]["32x32"]
    assert list(map(tuple, saved)) == sorted(set(map(tuple, pixels)))
