"""Noticing a download that has hung. The Hub's client sets no deadline for one."""

import contextlib
import time
from pathlib import Path

import psutil
from huggingface_hub import constants as hub

from nbkit.formatting import format_duration
from nbkit.store.events import Failure
from nbkit.system import processes

_PARTIAL = ".incomplete"


class DownloadWatch:
    """Counts the whole cache's bytes, since a run may be waiting for the file that another one is fetching."""

    def __init__(self, pid: int, limit: float) -> None:
        self._pid, self._limit = pid, limit
        self._received: dict[Path, int] = {}
        self._moved = self._looked = time.monotonic()

    def check(self, downloading: bool) -> Failure | None:
        """`downloading` says that nothing else is going on. Otherwise only a file that is under way can hang."""
        now = time.monotonic()
        if now - self._looked < self._limit / 20:
            return None
        self._looked, own, received = now, self._own_files(), {}
        for path in (*own, *Path(hub.HF_HUB_CACHE).glob(f"*/blobs/*{_PARTIAL}")):
            with contextlib.suppress(OSError):
                received[path] = path.stat().st_size
        if received != self._received or not (own or downloading):
            self._received, self._moved = received, now
        if now - self._moved < self._limit:
            return None
        for path in own:  # the next try starts these anew, and may need their room
            path.unlink(missing_ok=True)
        return Failure(
            f"The download received nothing for {format_duration(self._limit)}. Check the connection and resume; the "
            "files that are complete are kept. Or download the files yourself, and name their folder."
        )

    def _own_files(self) -> list[Path]:
        found = []
        with contextlib.suppress(psutil.Error):
            launcher = psutil.Process(self._pid)
            for process in (launcher, *processes.descendants(launcher)):
                found += [Path(file.path) for file in process.open_files() if file.path.endswith(_PARTIAL)]
        return found
