"""A damaged cache of compiled kernels costs only the time to compile them again."""

import runpy

import pytest

MODULE = """
from kelpiex._compat.numba_internals import kernel

@kernel
def plus(x):
    return x + 0x12345678
"""
DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    # Still a sound pickle, of machine code that gives another number.
    "constant": lambda data: data.replace(b"\x78\x56\x34\x12", b"\x79\x56\x34\x12"),
}


@pytest.mark.parametrize(
    ("ending", "damage"), [("nbi", "empty"), ("nbi", "zeroed"), ("nbc", "cut"), ("nbc", "constant")]
)
def test_a_damaged_cache_file_is_compiled_afresh_and_mended(tmp_path, monkeypatch, ending, damage):
    def is_from_the_cache():
        plus = runpy.run_path(str(tmp_path / "kernels.py"), run_name="kernels")["plus"]
        assert plus(1) == 0x12345679
        return bool(plus.stats.cache_hits)

    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "kernels.py").write_text(MODULE)
    assert not is_from_the_cache()
    (path,) = tmp_path.rglob(f"*.{ending}")
    if (damaged := DAMAGE[damage](path.read_bytes())) == path.read_bytes():
        pytest.skip("this processor's code does not hold the constant in one piece")
    path.write_bytes(damaged)
    assert [is_from_the_cache(), is_from_the_cache()] == [False, True]
