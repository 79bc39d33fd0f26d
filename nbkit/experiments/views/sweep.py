"""A sweep under its cell: the comparison, kept up to date. Elsewhere, a line whenever a run's state changes."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbkit.experiments.views.comparison import state_of
from nbkit.hardware.platforms import is_batch
from nbkit.ui import kernel
from nbkit.ui.words import plain

if TYPE_CHECKING:
    from nbkit.experiments.comparison import Comparison

_PERIOD = 2.0  # seconds between drawings
_LOG_GAP = 60.0  # and between the lines about a run that is simply going on


class SweepView:
    def __init__(self, labels: Sequence[str], compare: Callable[[], "Comparison"]) -> None:
        self._labels, self._compare = labels, compare
        self._output: Any = None
        self._due = 0.0
        self._said: dict[str, tuple[str, float]] = {}

    def refresh(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _PERIOD
        if kernel.shows_widgets():
            self._draw(self._compare())
        else:
            self._log(self._compare())

    def close(self) -> None:
        comparison = self._compare()
        if kernel.shell():
            self._draw(comparison)
        if not kernel.shell() or is_batch():
            print(comparison, flush=True)
        if any(entry.status in ("stopped", "failed") for entry in comparison._entries):
            print("The same call to `nbkit.sweep` goes on with the runs that have not finished.", flush=True)

    def _draw(self, comparison: "Comparison") -> None:
        from IPython.display import display

        if self._output:
            self._output.update(comparison)
        else:
            self._output = display(comparison, display_id=True)

    def _log(self, comparison: "Comparison") -> None:
        for label, entry in zip(self._labels, comparison._entries, strict=True):
            status, when = self._said.get(label, ("queued", 0.0))
            if entry.status != status or (status == "running" and time.monotonic() - when > _LOG_GAP):
                self._said[label] = entry.status, time.monotonic()
                print(plain(f"{label}: {state_of(entry)}"), flush=True)
