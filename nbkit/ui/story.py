"""Everything that a run folder has to tell, kept up to date for the panel and the summary."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from nbkit.data.report import DataReport
from nbkit.errors import NbkitError
from nbkit.planning.plan import Plan
from nbkit.runs.job import Job
from nbkit.runs.progress import Note
from nbkit.ui.draw.markup import fold
from nbkit.ui.draw.plan import plan_details, plan_remark
from nbkit.ui.draw.report import report, report_remark
from nbkit.ui.draw.summary import summary
from nbkit.ui.logs import LogFile, RankLogs
from nbkit.ui.series import Series
from nbkit.ui.snapshot import Follower, Snapshot
from nbkit.ui.summary import summary_text

_LOG_LINES, _LOG_COLUMNS, _LOG_BACKLOG = 200, 400, 32_000

Content = TypeVar("Content")


class Document(Generic[Content]):
    """A file that appears during a run and seldom changes. It is loaded again only when it has."""

    def __init__(self, path: Path, load: Callable[[Path], Content]) -> None:
        self._path = path
        self._load = load
        self._written: int | None = None
        self._content: Content | None = None

    def get(self) -> Content | None:
        try:
            written = self._path.stat().st_mtime_ns
            if written != self._written:
                self._content, self._written = self._load(self._path), written
        except (OSError, ValueError, KeyError, TypeError, NbkitError):  # absent, or from another release
            self._content = self._written = None
        return self._content


class Story:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._follower = Follower(job)
        self.report = Document(job.folder.report_file, DataReport.load)
        self.plan = Document(job.folder.plan_file, Plan.load)
        self.series = Series()
        self._preparation = LogFile(job.folder.log_file(None), _LOG_BACKLOG)  # where downloads show their progress
        self._logs = RankLogs(job.folder, _LOG_BACKLOG)
        self._lines: deque[str] = deque(maxlen=_LOG_LINES)

    def snapshot(self) -> Snapshot:
        """The warnings of the data report and the plan count as notes, since few people unfold those. None repeats."""
        run = self._follower.snapshot()
        found = [text for source in (self.report.get(), self.plan.get()) if source for text in source.warnings]
        return replace(run, notes=tuple(dict.fromkeys([*(Note("warning", text) for text in found), *run.notes])))

    def log(self) -> list[str]:
        """The last lines. A launch has none here, since its ranks' output goes to the cell."""
        if self.job.kind == "launch":
            return []
        self._lines.extend(map(_shortened, self._preparation.read() + self._logs.read()))
        return [*self._lines, *map(_shortened, self.unfinished())]

    def unfinished(self) -> list[str]:
        """The lines still being written, which are mostly progress bars."""
        return [line for line in (self._preparation.unfinished, *self._logs.unfinished()) if line]

    def summary(self, run: Snapshot) -> dict[str, str]:
        """A notebook output, by media type."""
        folds = []
        if data := self.report.get():
            folds.append(fold("Data", report(data), report_remark(data)))
        if plan := self.plan.get():
            folds.append(fold("Memory plan", plan_details(plan), plan_remark(plan, run.peaks)))
        html = summary(run, self.series.update(self.job.progress), folds, self.log()[-50:])
        return {"text/html": html, "text/plain": summary_text(run)}


def _shortened(line: str) -> str:
    return line if len(line) <= _LOG_COLUMNS else f"{line[:_LOG_COLUMNS]}…"
