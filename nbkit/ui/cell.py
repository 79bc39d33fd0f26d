"""The panel under a cell that is running. The cell itself redraws it, which every notebook shows."""

import time

from IPython.display import display

from nbkit.runs.job import Job
from nbkit.ui.clock import PERIOD
from nbkit.ui.draw import markup, style
from nbkit.ui.kit import Kit
from nbkit.ui.panel import Panel
from nbkit.ui.story import Story
from nbkit.ui.text import Echo

_HOW_TO_STOP = {"train": "Interrupt the kernel (■) to save and stop.", "launch": "Interrupt the kernel (■) to stop."}


class CellView:
    def __init__(self, job: Job) -> None:
        self._story = Story(job)
        self._echo = Echo(job)
        self._kit = kit = Kit()
        self._panel = Panel(kit, self._story, controls=[])
        self._stopping = self._panel.refresh().stopping
        self._due = time.monotonic() + PERIOD
        # Clicks wait in a queue while a cell runs, so a Stop button would do nothing.
        hint = kit.html(markup.block("aside nbk-footer", markup.muted(_HOW_TO_STOP[job.kind])))
        self._output = display(kit.card(style.PANEL, [self._panel.widget, hint]), display_id=True)

    def refresh(self) -> None:
        self._echo.flush()
        if time.monotonic() >= self._due or self._story.job.stopping != self._stopping:
            self._due = time.monotonic() + PERIOD
            self._panel.refresh()
            self._stopping = self._story.job.stopping

    def close(self) -> None:
        """The summary takes the panel's place, so a saved notebook holds no widget that would fail to load."""
        try:
            self._output.update(self._story.summary(self._story.snapshot()), raw=True)
            self._echo.flush(final=True)
        finally:
            self._panel.close()
            self._kit.close()
