"""Writing that is interrupted, or that fills the disk."""

import errno
import io
import signal
import threading
from concurrent.futures import CancelledError

import h5py
import numpy as np
import pytest

import kelpiex as kx
from kelpiex._hdf5 import streams as hdf5
from kelpiex._hdf5.publish import publishing
from kelpiex._util.interrupts import Background, stop_if_asked

VALUES = np.arange(600_000).reshape(30, 100, 200)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(hdf5, "_SLAB_BYTES", 700_000)


def write(path, before=lambda file: None, after=lambda file: None, **options):
    with publishing(path, overwrite=False) as partial, hdf5.new_hdf5(partial) as file:
        before(file)
        hdf5.fill(file.create_dataset("values", VALUES.shape, VALUES.dtype, **options), VALUES)
        after(file)


def disk_of(monkeypatch, room):
    class Small(io.FileIO):
        def write(self, data):
            if self.tell() >= room:
                raise OSError(errno.ENOSPC, "full")
            return super().write(data[: room - self.tell()])

    monkeypatch.setattr(hdf5, "open", lambda path, mode, buffering: Small(path, mode), raising=False)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_slabs_add_up_to_the_array(tmp_path, options):
    write(tmp_path / "a.h5", **options)
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_array_equal(file["values"], VALUES)


@pytest.mark.parametrize("room", [0, 2000, 3_000_000])
def test_a_full_disk_ends_the_writing_at_the_next_slab(tmp_path, monkeypatch, room):
    disk_of(monkeypatch, room)
    finished = []
    with pytest.raises(kx.KelpieError, match="free space"):
        write(tmp_path / "a.h5", after=finished.append)
    assert finished == list(tmp_path.iterdir()) == []


def test_hdf5_reads_back_what_did_not_fit(tmp_path, monkeypatch):
    disk_of(monkeypatch, 1_000_000)
    read = []

    def write_and_read(file):
        file["whole"] = VALUES
        read.append(file["whole"][...])

    with pytest.raises(kx.KelpieError, match="free space"):
        write(tmp_path / "a.h5", write_and_read)
    np.testing.assert_array_equal(read[0], VALUES)


def test_ctrl_c_waits_for_the_next_slab(tmp_path):
    steps = []

    def press(file):
        signal.raise_signal(signal.SIGINT)
        steps.append("held back")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "a.h5", press, steps.append)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert steps == ["held back"]
    assert list(tmp_path.iterdir()) == []


def test_a_thread_that_is_left_behind_removes_its_file_first(tmp_path):
    begun = threading.Event()

    def dawdle(file):
        begun.set()
        while not threading.Event().wait(0.05):
            stop_if_asked()

    with Background() as background:
        future = background.submit(lambda: write(tmp_path / "a.h5", dawdle))
        assert begun.wait(60)
    assert list(tmp_path.iterdir()) == []
    assert isinstance(future.exception(60), CancelledError)
