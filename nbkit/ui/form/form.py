"""What `nbkit.form()` returns."""

import os
from collections.abc import Callable
from typing import Any

from IPython.display import display

from nbkit.config import Config
from nbkit.errors import NbkitError
from nbkit.jobs.job import Job
from nbkit.store.folder import RunFolder
from nbkit.ui import kernel
from nbkit.ui.draw import style
from nbkit.ui.draw.markup import muted
from nbkit.ui.form.code import as_code
from nbkit.ui.form.live import LivePanel
from nbkit.ui.form.setup import Setup
from nbkit.ui.panel.prompt_box import PromptBox, can_answer
from nbkit.ui.panel.run_reader import RunReader
from nbkit.ui.panel.snapshot import Snapshot
from nbkit.ui.panel.summary_text import headline
from nbkit.ui.widgets import Widget, WidgetSet, present, show

_SHELF: "kernel.Shelf[Form]" = kernel.Shelf(room=4)


class Form:
    """Sets a run up and follows it. `run` is the latest one started here, or None."""

    def __init__(self, config: Config | None, start: Callable[[Config], Any]) -> None:
        self.run: Any = None
        self._start_run = start
        self._live: LivePanel | PromptBox | None = None  # what is on the stage
        self._summaries: list[dict[str, str]] = []
        self._output: Any = None  # where the summaries go
        self._open(config)

    def _open(self, config: Config | None) -> None:
        replaced = _SHELF.add(self)
        self._widgets = widgets = WidgetSet()
        self._setup = Setup(widgets, config, self._start)
        self._stage = widgets.column([])
        self._outcome = widgets.html(classes="grow")
        self._after = widgets.row([self._outcome, widgets.button("Back to the settings", self._edit)], "hidden")
        self.widget: Widget = widgets.card(style.FORM, [self._setup.widget, self._stage, self._after])
        self._closed = False
        # Running the cell again must not leave a run going with nothing on screen to stop it.
        for form in (self, *replaced):
            if form.run is not None and self._live is None:
                self._rejoin(form.run)

    @property
    def config(self) -> Config:
        """The settings as they stand. Raises ConfigError while one is missing or wrong."""
        editor = self._setup.editor
        if editor.config is None:
            raise editor.error()
        return editor.config.replace()

    @config.setter
    def config(self, config: Config) -> None:
        self._setup.editor.fill(dict(config))

    def _start(self) -> None:
        if not self._setup.shown:  # the second half of a double click
            return
        with self._setup.reporting_errors():
            config = self._setup.editor.require()
            with self._setup.starting():
                self.run = self._start_run(config.replace())
            self._follow(Job(RunFolder(os.fspath(self.run))))

    def _rejoin(self, run: Any) -> None:
        try:
            job = Job(RunFolder(os.fspath(run)))
        except NbkitError:  # its folder has been deleted
            return
        if job.poll() == "running":
            self.run = run
            self._follow(job)

    def _follow(self, job: Job) -> None:
        self._live = live = LivePanel(RunReader(job), self._ended)
        self._setup.show(False)
        self._stage.children = [live.widget]
        live.clock.tick()

    def _ended(self, reader: RunReader, run: Snapshot) -> None:
        self._drop_panel()
        self._summaries.insert(0, reader.summary(run))
        if self._output:
            self._output.update(self._joined_summaries(), raw=True)
        if run.failure:
            self._edit()
            self._setup.complain(run.failure.message)
        else:
            self._outcome.value = muted(f"{headline(run)}. The run is in `form.run`.")
            show(self._after, True)
            if can_answer(run):
                self._live = PromptBox(run)
                self._stage.children = [self._live.widget]

    def _edit(self) -> None:
        self._drop_panel()
        show(self._after, False)
        self._setup.show(True)

    def _drop_panel(self) -> None:
        live, self._live = self._live, None
        if live:
            self._stage.children = []
            live.close()

    def _joined_summaries(self) -> dict[str, str]:
        gaps = {"text/html": "<br>", "text/plain": "\n\n"}
        return {kind: gap.join(summary[kind] for summary in self._summaries) for kind, gap in gaps.items()}

    def close(self) -> None:
        """Take the form off the page. A run that it started goes on, and `config` and `run` stay."""
        self._drop_panel()
        self._setup.close()
        self._widgets.close()
        self._closed = True

    def _ipython_display_(self, **_: Any) -> None:
        if not kernel.shows_widgets():
            print(self)
            return
        if self._closed:
            self._open(self._setup.editor.config)
        present(self.widget, "nbkit's form. Run the cell to see it.")
        self._output = display(self._joined_summaries(), raw=True, display_id=True)

    def __repr__(self) -> str:
        config = self._setup.editor.config
        advice = "The form needs somebody at a notebook. Without one, call nbkit.train"
        return f"{advice}:\n\n{as_code(config)}" if config else f"{advice}(model=..., data=...)."
