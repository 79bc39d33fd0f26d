"""Waiting for work that an interrupt should stop, not abandon."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType


def wait_out(going: Callable[[], bool], stop: Callable[[bool], None], interval: float) -> bool:
    """Call `going` until it is false, and return whether that was interrupted.

    Each interrupt calls `stop(at_once)`: the first asks the work to save and end, and a second ends it at once.
    """
    caught = answered = 0
    with _noted() as signals:
        while True:
            try:
                if (interrupts := max(caught, len(signals))) > answered:
                    stop(interrupts > 1)
                    answered = interrupts
                if not going():
                    return bool(caught or signals)
                time.sleep(interval)
            except KeyboardInterrupt:
                caught += 1


@contextlib.contextmanager
def _noted() -> Iterator[list[int]]:
    """The signals so far. Python drops a KeyboardInterrupt that lands in a finaliser, such as an old widget's."""
    signals: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        signals.append(number)
        raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if usual and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, note)
        yield signals
