"""Naming processes so that a reused pid is never mistaken for ours, and ending them."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

_PR_SET_PDEATHSIG = 1
_BOOT_JITTER = 2.0  # Linux gives the boot time in whole seconds, so two readings can differ by one


@dataclass(frozen=True)
class ProcessId:
    pid: int
    born: float  # seconds after boot, which setting the clock does not change
    host: str

    @classmethod
    def of(cls, pid: int | None = None) -> "ProcessId":
        process = psutil.Process(pid)
        return cls(process.pid, _born(process), socket.gethostname())

    @property
    def local(self) -> bool:
        return self.host == socket.gethostname()

    def find(self) -> psutil.Process | None:
        """The process, if it is still running on this machine."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.local and abs(_born(process) - self.born) < _BOOT_JITTER and _running(process):
                return process
        return None


def _born(process: psutil.Process) -> float:
    return round(process.create_time() - psutil.boot_time(), 2)


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def end(processes: Iterable[psutil.Process], grace: float = 3.0) -> None:
    """TERM the processes and their descendants, then KILL those that are still there after `grace` seconds."""
    left = {member for process in processes for member in (process, *descendants(process))}
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)  # psutil checks that the pid has not been reused
        deadline = time.monotonic() + grace
        while (left := {process for process in left if _running(process)}) and time.monotonic() < deadline:
            time.sleep(0.02)


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before we asked
        os._exit(1)
