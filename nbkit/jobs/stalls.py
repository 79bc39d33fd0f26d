"""Telling a stalled job from a slow one, by the ranks' heartbeats.

Each heartbeat says how long its rank has been idle (`training/heartbeat.py`). A rank that waits for a busy one is idle
too, so the job has stalled only when all are idle, or when one has stopped beating altogether.
"""

import contextlib
import os
import signal
import time

import psutil

from nbkit.formatting import format_duration
from nbkit.jobs.downloads import DownloadWatch
from nbkit.store.events import Failure
from nbkit.store.folder import RunFolder
from nbkit.store.progress import Progress

_CONNECT_SECONDS = 60


class StallWatch:
    def __init__(self, folder: RunFolder, progress: Progress, launcher: int) -> None:
        self._folder = folder
        self._progress = progress
        self._limit = float(os.environ.get("NBKIT_STALL_SECONDS", 300))
        self._beats: dict[int, tuple[float, float]] = {}  # a rank's last beat, and when we saw it by our own clock
        self._reported = False
        self._download = DownloadWatch(launcher, self._limit)

    def check(self) -> Failure | None:
        """The stall, the first time that there is one."""
        if not self._progress.ranks:
            return self._download.check(self._progress.phase == "downloading")
        ranks = {number: rank for number, rank in self._progress.ranks.items() if rank.memory and rank.phase != "done"}
        if not ranks or self._reported:
            return None
        now = time.monotonic()
        for number, rank in ranks.items():
            if self._beats.get(number, (None,))[0] != rank.memory[-1].time:
                self._beats[number] = (rank.memory[-1].time, now)
        silent = [number for number in ranks if now - self._beats[number][1] > self._limit]
        connecting = all(rank.phase == "connecting" for rank in ranks.values())
        limit = min(self._limit, _CONNECT_SECONDS) if connecting else self._limit
        if not silent and any(rank.idle < limit for rank in ranks.values()):
            return None
        self._reported = True
        culprit = silent[0] if silent else min(ranks, key=lambda number: (ranks[number].waiting, number))
        advice = (
            "The processes cannot exchange data. Try `num_processes=1`, or another machine."
            if connecting
            else "Its stack shows where it waits. Resuming continues from the last checkpoint."
        )
        message = f"Rank {culprit} stalled while {ranks[culprit].phase}: no progress for {format_duration(limit)}."
        return Failure(f"{message} {advice}", rank=culprit, traceback=self._stack(culprit))

    def _stack(self, rank: int) -> str:
        """Ranks dump their stacks on SIGUSR1, which works even inside native code."""
        file = self._folder.stack_file(rank)
        with contextlib.suppress(psutil.Error, OSError):
            if process := self._progress.ranks[rank].process.find():
                process.send_signal(signal.SIGUSR1)
                process.resume()  # a suspended process takes no signals
                time.sleep(1)
            return file.read_text(errors="replace")
        return ""
