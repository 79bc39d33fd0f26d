"""What the settings would lead to: the data report and the memory plan, kept current by a helper process."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets

from nbkit.config import Config, default_of, settings_with
from nbkit.formatting import share
from nbkit.jobs.preview import Preview
from nbkit.planning.plan import Fix, Plan
from nbkit.ui.clock import Clock
from nbkit.ui.draw.data_report import report, report_remark
from nbkit.ui.draw.markup import muted, notice, prose
from nbkit.ui.draw.plan_bar import plan_details
from nbkit.ui.widgets import Section, WidgetSet, show

_SETTLING = 1.5  # seconds without a change before work starts, so that half-typed names are not looked up
_MOST_FIXES = 5
_MACHINES = (("This machine", ""), ("Kaggle, two T4s", "kaggle-t4x2"), ("Colab, one T4", "colab-t4"))


class PreviewPane:
    """Work starts only from the page's clock, so a form that nobody is looking at starts no process."""

    def __init__(self, widgets: WidgetSet, apply: Callable[[Mapping[str, Any]], None]) -> None:
        self.clock = Clock(widgets, self._advance)
        self.status = widgets.html(classes="grow")
        self._alerts = widgets.html()
        self._fixes = [_FixRow(widgets, apply) for _ in range(_MOST_FIXES)]
        self.findings = widgets.column([self._alerts, *(row.widget for row in self._fixes)])
        self._data = Section(widgets, "Data report", widgets.html())
        self._machine = widgets.make(ipywidgets.Dropdown, "control target", description="Plan for", options=_MACHINES)
        self._machine.observe(lambda _: self._restart(self._config), "value")
        self._drawing = widgets.html()
        self._plan = Section(widgets, "Memory plan", widgets.column([self._machine, self._drawing], "fields"))
        self.sections = [self._data.widget, self._plan.widget]
        self._config: Config | None = None
        self._changed = 0.0
        self._answered = False
        self._preview: Preview | None = None
        self._clear()

    def aim(self, config: Config | None) -> None:
        """Follow `config`; None while the settings are not complete."""
        if config:
            unseen = set(settings_with("costless")) - set(settings_with("tokens", "pairs"))
            config = config.replace(**{name: default_of(name) for name in unseen})
        if config != self._config or not (self._answered or self.clock.running):
            self._restart(config)

    def _restart(self, config: Config | None) -> None:
        with self.clock.lock:
            self.pause()
            self._config, self._changed, self._answered = config, time.monotonic(), False
            self._clear()
            if config:
                self.status.value = muted("Reading the data and planning memory. You need not wait.")
                self.clock.start()

    def pause(self) -> None:
        with self.clock.lock:
            self.clock.stop()
            if self._preview:
                self._preview.cancel()
                self._preview = None

    def _clear(self) -> None:
        self.status.value = self._alerts.value = ""
        self._data.fill("")
        self._drawing.value = self._plan.remark.value = ""
        show(self._plan.widget, self._config is not None)
        for row in self._fixes:
            row.offer(None)

    def _advance(self) -> None:
        if self._config is None or time.monotonic() - self._changed < _SETTLING:
            return
        try:
            self._preview = preview = self._preview or Preview(self._config, self._machine.value or None)
            if not preview.done():
                return
            self._clear()
            self._show(preview)
        except Exception as error:  # such as data in memory that cannot be sent; Start may still work
            self._clear()
            self._alerts.value = notice("warning", f"The data could not be examined here: {error}")
        self._preview, self._answered = None, True
        self.clock.stop()

    def _show(self, preview: Preview) -> None:
        alerts = [notice("warning", text) for part in (preview.report, preview.plan) if part for text in part.warnings]
        if preview.report:
            self._data.fill(report(preview.report), report_remark(preview.report))
        if preview.plan:
            alerts += self._show_plan(preview.plan)
        if preview.error:
            alerts.append(notice("error", str(preview.error)))
        self._alerts.value = "".join(alerts)

    def _show_plan(self, plan: Plan) -> list[str]:
        self.status.value = muted(plan.summary())
        self._drawing.value = plan_details(plan)
        self._plan.remark.value = muted(share(plan.peak_bytes, plan.capacity_bytes))
        if plan.fits:
            return []
        self._plan.open()
        for row, fix in zip(self._fixes, plan.fixes, strict=False):
            row.offer(fix)
        advice = "Any one of these would fit:" if plan.fixes else "No setting makes it fit. Choose a smaller model."
        return [notice("error", " ".join([*plan.problems, advice]))]


class _FixRow:
    """A change that would make the run fit, with a button that makes it."""

    def __init__(self, widgets: WidgetSet, apply: Callable[[Mapping[str, Any]], None]) -> None:
        self._changes: Mapping[str, Any] = {}
        self._text = widgets.html(classes="grow")
        self._button = widgets.button("Apply", lambda: apply(self._changes))
        self.widget = widgets.row([self._text, self._button], "fix")

    def offer(self, fix: Fix | None) -> None:
        self._changes, self._text.value = (fix.changes, prose(fix.text)) if fix else ({}, "")
        show(self._button, bool(self._changes))
        show(self.widget, fix is not None)
