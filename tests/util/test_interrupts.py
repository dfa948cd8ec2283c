"""A signal is never lost, wherever it lands."""

import signal
import time
from contextlib import suppress

import h5py
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._util.interrupts import signals_as_ctrl_c, uninterrupted


@pytest.fixture(params=["SIGINT", "SIGTERM"])
def send(request):
    # A test runner in the background ignores Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.Signals[request.param])
    signal.signal(signal.SIGINT, before)


def in_a_finaliser(send):
    """As when h5py frees the objects of a result that has just been published."""
    type("Freed", (), {"__del__": lambda self: send()})()


def in_a_library_that_catches_everything(send):
    with suppress(BaseException):
        send()


def behind_another_error(send):
    with suppress(OSError), uninterrupted() as pending:
        pending.append(OSError())
        send()


def as_a_command(work):
    with pytest.raises(KeyboardInterrupt), signals_as_ctrl_c():
        work()


@pytest.mark.parametrize("land", [in_a_finaliser, in_a_library_that_catches_everything, behind_another_error])
def test_a_signal_whose_exception_is_dropped_still_stops_the_work(send, land, recwarn):
    def watch():
        land(send)
        for _ in range(2000):
            time.sleep(0.01)
        pytest.fail("it carried on")

    as_a_command(watch)
    as_a_command(lambda: land(send))  # also as the last thing that the command does


def test_a_signal_that_becomes_another_error_is_still_an_interrupt(send):
    def load():
        try:
            send()
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    as_a_command(load)


def test_tidying_up_is_not_cut_short(send):
    tidied = []

    def work():
        try:
            send()
        finally:
            try:
                raise OSError
            except OSError:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(0.25)
            tidied.append(True)

    as_a_command(work)
    assert tidied
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("method", ["__init__", "__enter__", "close"])
def test_a_signal_leaves_no_hdf5_file_open(send, method, tmp_path, monkeypatch):
    """At exit, HDF5 would close it through a Python that is gone, and crash."""

    def signalled(file, *arguments, real=getattr(h5py.File, method)):  # noqa: B008
        if method == "__init__":
            real(file, *arguments)
            return send()
        send()
        return real(file, *arguments)

    kx.save(tmp_path / "result.h5", {"mine": xr.Dataset({"value": 1.0})})
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    monkeypatch.setattr(h5py.File, method, signalled)
    with pytest.raises(KeyboardInterrupt) as kept, signals_as_ctrl_c():
        kx.load(tmp_path / "result.h5")
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) == before, kept
