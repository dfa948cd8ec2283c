"""Whatever a parser is given, it answers or raises KelpieError."""

import json
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._raw.header import parse_header
from kelpiex._raw.metadata import Record
from kelpiex._raw.names import parse_name
from kelpiex._raw.programs import PROGRAMS
from kelpiex._units import parse_seconds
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


@settings(max_examples=400)
@given(
    content=DOCUMENTS.map(lambda d: json.dumps(d).encode()) | st.binary(max_size=20) | st.just(b"[" * 10**5)
)
def test_metadata(folder, content):
    (folder / "metadata.json").write_bytes(content)
    with warnings.catch_warnings(action="ignore", category=kx.KelpieWarning), suppress(kx.KelpieError):
        assert kx.find_runs(folder).n_files.sum() == 2
        assert 1 <= kx.open_run(folder).sizes["frame"] <= 8


@settings(max_examples=200)
@given(document=JSON | st.fixed_dictionaries({"masks": st.fixed_dictionaries({"32x32": JSON})}))
def test_masks(folder, document):
    (folder / "mask.json").write_text(json.dumps(document))
    with suppress(kx.KelpieError):
        kx.save_mask(folder / "copy.json", folder / "mask.json", overwrite=True)
        assert all(
            0 <= row < 32 for row, _ in json.loads((folder / "copy.json").read_text())["masks"]["32x32"]
        )
