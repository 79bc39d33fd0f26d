"""Real signals, sent while work is waited for."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbkit.system.interrupts import wait_out


@pytest.fixture(autouse=True)
def as_in_a_cell():
    """A test run that was started in the background ignores the signal."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def interrupt():
    signal.raise_signal(signal.SIGINT)


class InterruptedFinaliser:
    def __del__(self):
        interrupt()


def stops_after(*ticks):
    """What was asked of work that lasts for `ticks` and one more."""
    ticks, stops = list(ticks), []

    def going():
        if not ticks:
            return False
        ticks.pop(0)()
        return True

    assert wait_out(going, stops.append, 0) == bool(stops)
    return stops


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("first", [interrupt, InterruptedFinaliser])
@pytest.mark.parametrize("second", [interrupt, InterruptedFinaliser])
def test_one_interrupt_asks_and_a_second_ends_at_once(first, second):
    assert stops_after(first, list, list) == [False]
    assert stops_after(first, list, second) == [False, True]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_programs_own_handler_stays_in_charge():
    handled = []
    signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    assert stops_after(interrupt) == []
    interrupt()
    assert len(handled) == 2


def test_another_thread_can_wait():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(stops_after, list).result() == []
