"""A signal is never lost, wherever it lands."""

import signal
import time
from contextlib import suppress

import pytest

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
