"""The live panel of a run. Each part is a widget of its own, so that only what has changed is sent to the page."""

from nbkit.ui.draw import markup, progress
from nbkit.ui.draw.charts import charts
from nbkit.ui.draw.memory import memory
from nbkit.ui.draw.plan import plan_details, plan_remark
from nbkit.ui.draw.report import report, report_remark
from nbkit.ui.kit import Kit, Section, Widget
from nbkit.ui.machine import Sampler
from nbkit.ui.snapshot import Snapshot
from nbkit.ui.story import Story


class Panel:
    """`controls` go beside the title. The caller owns `kit`, and decides when to `refresh`."""

    def __init__(self, kit: Kit, story: Story, controls: list[Widget]) -> None:
        self.story = story
        self._sampler = Sampler(story.job.folder.path)
        self._title = kit.html(classes="grow")
        self._progress, self._notes, self._memory, self._charts = (kit.html() for _ in range(4))
        self._data = Section(kit, "Data", kit.html())
        self._plan = Section(kit, "Memory plan", kit.html())
        self._log = Section(kit, "Log", kit.html(classes="log"))
        self._drawn: dict[str, object] = {}
        self.widget = kit.column(
            [
                kit.row([self._title, *controls], "top"),
                self._progress,
                self._notes,
                self._memory,
                self._charts,
                kit.column([self._data.widget, self._plan.widget, self._log.widget], "folds"),
            ]
        )

    def refresh(self) -> Snapshot:
        story, events = self.story, self.story.job.progress
        run, plan = story.snapshot(), story.plan.get()
        self._title.value = progress.title(run)
        self._progress.value = progress.progress(run)
        self._memory.value = memory(self._sampler.sample(events.ranks), plan.peak_bytes if plan else None)
        if self._is_new("notes", run.notes):
            self._notes.value = progress.notes(run)
        if self._is_new("charts", (run.step, events.rewinds, run.evaluations)):
            self._charts.value = charts(run, story.series.update(events))
        if self._is_new("data", data := story.report.get()):
            self._data.fill(*((report(data), report_remark(data)) if data else ("", "")))
        if self._is_new("plan", (plan, run.peaks)):
            self._plan.fill(*((plan_details(plan), plan_remark(plan, run.peaks)) if plan else ("", "")))
        if self._is_new("log", log := story.log()):
            self._log.fill(markup.lines(log) if log else "", "".join(story.unfinished()[:1])[:120])
        return run

    def close(self) -> None:
        self._sampler.close()

    def _is_new(self, part: str, source: object) -> bool:
        is_new = part not in self._drawn or self._drawn[part] != source
        self._drawn[part] = source
        return is_new
