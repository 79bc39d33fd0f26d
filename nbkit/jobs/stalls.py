"""Telling a stalled job from a slow one, by the ranks' heartbeats.

Each heartbeat says how long its rank has been idle (`training/heartbeat.py`). A rank that waits for a busy one is idle
too, so the job has stalled only when all are idle, or when one has stopped beating altogether.
"""

import os
import time

from nbkit.formatting import format_duration
from nbkit.jobs.downloads import DownloadWatch
from nbkit.jobs.stacks import read_stacks
from nbkit.store.events import Failure
from nbkit.store.folder import RunFolder
from nbkit.store.progress import Progress

_CONNECT_SECONDS = 60
_MOST_SHOWN = 4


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
        stacks = read_stacks(self._folder, ranks)
        culprit = min(silent or ranks, key=lambda n: (ranks[n].waiting or stacks[n].in_collective, n))
        lines = [f"Rank {culprit} stalled while {ranks[culprit].phase}: no progress for {format_duration(limit)}."]
        if connecting:
            lines[0] += " The processes cannot exchange data. Try `num_processes=1`, or another machine."
        in_order = sorted(ranks, key=lambda number: number != culprit)[:_MOST_SHOWN]
        lines += [f"Rank {number} waits at {place}" for number in in_order if (place := stacks[number].place)]
        return Failure("\n".join(lines), rank=culprit, traceback=str(stacks[culprit]))
