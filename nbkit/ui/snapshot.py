"""One moment of a run, with everything that the panel, the summary and the text output say about it."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbkit.errors import NbkitError
from nbkit.files import read_json
from nbkit.runs.job import Job, Status
from nbkit.runs.progress import Failure, Note, Row
from nbkit.ui.words import METHOD_NAMES


@dataclass(frozen=True)
class Snapshot:
    kind: str  # "train" or "launch"
    title: str
    folder: Path
    status: Status
    stopping: bool = False
    phase: str = "starting"
    ranks: int = 0
    on_gpu: bool = False
    peaks: tuple[int, ...] = ()  # each rank's most memory, in bytes
    settings: Mapping[str, Any] = field(default_factory=dict)
    step: int = 0
    total_steps: int | None = None
    seconds: float | None = None  # since the latest start, or from then to the end
    seconds_left: float | None = None
    budget_left: float | None = None
    tokens_per_second: float | None = None
    latest: Row = field(default_factory=dict)
    evaluations: tuple[Row, ...] = ()
    checkpoint: int | None = None
    notes: tuple[Note, ...] = ()
    result: Path | None = None
    failure: Failure | None = None
    log: Path | None = None  # of the rank that failed


class Follower:
    """Takes snapshots of a job, and reads the files that do not change only once."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._title = _title(job)
        self._settings: dict[tuple[float | None, int], dict[str, Any]] = {}

    def snapshot(self) -> Snapshot:
        job, progress, folder = self.job, self.job.progress, self.job.folder
        status = job.poll()
        running = status == "running"
        failure = job.failure() if status == "failed" else None
        now = time.time() if running else self._last_sign_of_life()
        results = (path for path in (folder.adapter, folder.model) if path.is_dir())
        ranks = [rank for _, rank in sorted(progress.ranks.items())]
        return Snapshot(
            kind=job.kind,
            title=self._title,
            folder=folder.path,
            status=status,
            stopping=running and job.stopping,
            phase=progress.phase,
            ranks=len(ranks),
            on_gpu=any(rank.device != "cpu" for rank in ranks),
            peaks=tuple(peak for rank in ranks if rank.memory and (peak := rank.memory[-1].peak)),
            settings=self._read_settings(),
            step=progress.step,
            total_steps=progress.total_steps,
            seconds=max(0, now - progress.started) if progress.started and now else None,
            seconds_left=progress.seconds_left if running else None,
            budget_left=max(0, progress.deadline - now) if running and progress.deadline and now else None,
            tokens_per_second=progress.tokens_per_second,
            latest=progress.steps[-1] if progress.steps else {},
            evaluations=tuple(sorted(progress.evaluations, key=lambda row: row["step"])),
            checkpoint=progress.checkpoint,
            notes=tuple(progress.notes),
            result=next(results, None) if status in ("finished", "stopped") else None,
            failure=failure,
            log=folder.log_file(failure.rank) if failure else None,
        )

    def _read_settings(self) -> dict[str, Any]:
        """They appear after preparation, and change when the run restarts with less memory."""
        progress = self.job.progress
        key = (progress.started, progress.attempt)
        if key not in self._settings or not progress.ranks:
            with contextlib.suppress(OSError, ValueError):
                self._settings = {key: read_json(self.job.folder.settings_file)}
        return self._settings.get(key, {})

    def _last_sign_of_life(self) -> float | None:
        try:
            return max((path.stat().st_mtime for path in self.job.folder.events.glob("*.jsonl")), default=None)
        except OSError:
            return None


def _title(job: Job) -> str:
    if job.kind == "launch":
        return "Launch"
    try:
        config = job.folder.config()
    except NbkitError:
        return job.folder.path.name
    model = Path(config.model).name if config.model.count("/") > 1 else config.model
    return f"{METHOD_NAMES[config.method]} · {model}"
