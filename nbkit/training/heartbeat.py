"""A thread in each rank that reports its memory, and whether it is getting anywhere, once a second."""

import _thread
import contextlib
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import psutil
import torch

from nbkit.formatting import MIB
from nbkit.store.event_log import EventWriter
from nbkit.store.events import Memory
from nbkit.training import collectives

_INTERVAL = 1.0
_BUSY_SHARE = 0.1  # of a core; a waiting process uses far less
_WHERE = signal.SIGURG  # asks the main thread for its place; programs otherwise ignore it


class Heartbeat:
    def __init__(self, events: EventWriter, device: torch.device) -> None:
        self._events, self._device = events, device
        self._process = psutil.Process()
        self._weights: int | None = None
        self._optimizer: int | None = None
        self._moved = time.monotonic()
        self._place: list[Any] = []
        signal.signal(_WHERE, self._note_place)
        self._last = self._activity()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbkit-heartbeat", daemon=True)
        self._thread.start()

    def pulse(self) -> None:
        self._moved = time.monotonic()

    def measure(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        parameters = list(model.parameters())
        scales = [state.absmax for layer in model.modules() if (state := getattr(layer, "quant_state", None))]
        self._weights = _size([*parameters, *model.buffers(), *scales])
        if optimizer:
            state = [value for entry in optimizer.state.values() for value in entry.values()]
            self._optimizer = _size([*state, *(p.grad for p in parameters)])

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(timeout=5)

    def _run(self) -> None:
        self._beat()
        while not self._stopped.wait(_INTERVAL):
            self._beat()
        self._beat()

    def _beat(self) -> None:
        with contextlib.suppress(OSError):  # a full disk is for the main thread to report
            self._events.write(Memory(**self._memory(), idle=round(self._idle()), waiting=collectives.is_waiting()))

    def _memory(self) -> dict[str, Any]:
        reading = {"rss": self._process.memory_info().rss, "weights": self._weights, "optimizer": self._optimizer}
        if self._device.type == "cpu":
            unit = 1 if sys.platform == "darwin" else 1024
            return reading | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
        allocated = torch.cuda.memory_allocated(self._device)
        return reading | {
            "activations": max(allocated - (self._weights or 0) - (self._optimizer or 0), 0),
            "cached": max(torch.cuda.memory_reserved(self._device) - allocated, 0),
            "peak": torch.cuda.max_memory_allocated(self._device),
        }

    def _idle(self) -> float:
        """Seconds since the main thread moved, or the process computed, read or wrote."""
        (place, cpu, io), (old_place, old_cpu, old_io) = (now := self._activity()), self._last
        self._last = now
        # A hung GPU collective spins the CPU, so there its time proves nothing.
        computing = self._device.type == "cpu" and cpu - old_cpu > _BUSY_SHARE * _INTERVAL
        if place != old_place or computing or io - old_io > MIB // 16:
            self.pulse()
        return time.monotonic() - self._moved

    def _activity(self) -> tuple[list[Any], float, int]:
        _thread.interrupt_main(_WHERE)  # no real signal, so it wakes nothing; the answer is for the next beat
        io = 0
        with contextlib.suppress(AttributeError, psutil.Error, ValueError):  # not every system counts it
            counters = self._process.io_counters()
            io = counters.read_bytes + counters.read_chars + counters.write_chars
        return self._place, time.process_time(), io

    def _note_place(self, number: int, frame: FrameType | None) -> None:
        """The main thread reads its own stack. Another thread that held its frames would free their locals, and some
        of those are guards of torch's that change the main thread's state as they go. Python 3.11 can crash too."""
        self._place = [(member.f_code, line) for member, line in traceback.walk_stack(frame)]


def _size(tensors: Iterable[Any]) -> int:
    """The bytes that this rank holds, which for a sharded tensor is its own part."""
    parts = (getattr(t, "ds_tensor", t) for t in tensors if isinstance(t, torch.Tensor))
    return sum(part.nbytes for part in (t.to_local() if hasattr(t, "to_local") else t for t in parts))
