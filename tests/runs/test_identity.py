import os
import shutil

import numpy as np
import pytest

from kelpiex._runs.identity import Identity, identity_at

WRITTEN_NS = 1_700_000_001_234_567_891


def written(path, seed=0, time_ns=WRITTEN_NS):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(np.random.default_rng(seed).bytes(64 * 2048))
    os.utime(path, ns=(time_ns, time_ns))
    return path


@pytest.mark.parametrize("step_ns", [2 * 10**9, 10**9, 10**7, 100])
@pytest.mark.parametrize("up", [False, True])
def test_a_copy_whose_time_is_rounded_is_the_same_file(tmp_path, step_ns, up):
    original = identity_at(written(tmp_path / "a" / "a_ORT1.bin"))
    steps, rest = divmod(original.times_ns[0], step_ns)  # Windows has already rounded it to 100 ns
    copy = written(tmp_path / "b" / "a_ORT1.bin", time_ns=(steps + (up and rest > 0)) * step_ns)
    assert identity_at(copy) in {Identity.parse(str(original))}
    assert Identity.of("run", identity_at(copy)) == Identity.of("run", original)


@pytest.mark.parametrize("later_ns", [5_000_000, 10**9, 3_765_432_109])
def test_a_file_that_was_written_again_is_another(tmp_path, later_ns):
    path = tmp_path / "a_ORT1.bin"
    assert identity_at(written(path)) != identity_at(written(path, time_ns=WRITTEN_NS + later_ns))


def test_other_frames_or_another_name_are_another_file(tmp_path):
    one, other = written(tmp_path / "a" / "a_ORT1.bin"), written(tmp_path / "b" / "a_ORT1.bin", seed=1)
    renamed = shutil.copy2(one, tmp_path / "a_ORT2.bin")
    assert len({identity_at(each) for each in (one, other, renamed)}) == 3
    assert identity_at(tmp_path / "absent.bin") is None
