"""The panel of a run that no cell waits for, so the page's clock drives it and Stop is a button."""

from collections.abc import Callable

from nbkit.ui.clock import Clock, StandIn
from nbkit.ui.panel.panel import Panel
from nbkit.ui.panel.run_reader import RunReader
from nbkit.ui.panel.snapshot import Snapshot
from nbkit.ui.widgets import WidgetSet


class LivePanel:
    def __init__(self, reader: RunReader, ended: Callable[[RunReader, Snapshot], None]) -> None:
        self._reader = reader
        self._ended = ended
        self._widgets = widgets = WidgetSet()
        self.clock = Clock(widgets, self._refresh)
        self._stand_in = StandIn(self.clock)
        self._stop = widgets.button("Stop", self._request_stop)
        self._panel = Panel(widgets, reader, [self.clock.widget, self._stop])
        self.widget = self._panel.widget
        self.clock.start()

    def _request_stop(self) -> None:
        with self.clock.lock:
            self._reader.job.request_stop()
            self.clock.tick()

    def _refresh(self) -> None:
        run = self._panel.refresh()
        self._stop.disabled = run.stopping
        if run.status != "running":
            self._ended(self._reader, run)

    def close(self) -> None:
        with self.clock.lock:
            self.clock.stop()
            self._stand_in.close()
            self._panel.close()
            self._widgets.close()
