"""The panel of a run that the form started. No cell is running, so the page's clock drives it and Stop is a button."""

from collections.abc import Callable

from nbkit.ui.clock import Clock, StandIn
from nbkit.ui.kit import Kit
from nbkit.ui.panel import Panel
from nbkit.ui.snapshot import Snapshot
from nbkit.ui.story import Story


class LivePanel:
    def __init__(self, story: Story, ended: Callable[[Story, Snapshot], None]) -> None:
        self._story = story
        self._ended = ended
        self._kit = kit = Kit()
        self.clock = Clock(kit, self._refresh)
        self._stand_in = StandIn(self.clock)
        self._stop = kit.button("Stop", self._request_stop)
        self._panel = Panel(kit, story, [self.clock.widget, self._stop])
        self.widget = self._panel.widget
        self.clock.start()

    def _request_stop(self) -> None:
        with self.clock.lock:
            self._story.job.request_stop()
            self.clock.tick()

    def _refresh(self) -> None:
        run = self._panel.refresh()
        self._stop.disabled = run.stopping
        if run.status != "running":
            self._ended(self._story, run)

    def close(self) -> None:
        with self.clock.lock:
            self.clock.stop()
            self._stand_in.close()
            self._panel.close()
            self._kit.close()
