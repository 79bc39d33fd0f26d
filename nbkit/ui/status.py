"""One line that says what a short job is doing, and leaves nothing behind in a notebook."""

import re
import sys
import time
from typing import Any

from nbkit.runs.tasks import Task
from nbkit.ui import kernel
from nbkit.ui.words import plain

_INTERVAL = 0.1
_COUNT = re.compile(r", [\d% of]+$")


def wait_for(task: Task, title: str) -> Task:
    """Block, with a line that says how far it has come. An interrupt ends the worker."""
    try:
        with StatusLine(title) as line:
            while not task.done():
                line.show(task.phase)
                time.sleep(_INTERVAL)
    except BaseException:
        task.cancel()
        raise
    return task


class StatusLine:
    def __init__(self, title: str) -> None:
        self._title = title
        self._said = ""
        self._output: Any = None

    def __enter__(self) -> "StatusLine":
        if kernel.shows_widgets():
            from IPython.display import display

            self._output = display({"text/plain": f"{self._title}..."}, raw=True, display_id=True)
        return self

    def show(self, phase: str) -> None:
        """A log gets each phase once, without its running count."""
        line = plain(f"{self._title}: {phase if self._output else _COUNT.sub('', phase)}")
        if line == self._said or phase == "done":
            return
        self._said = line
        if self._output:
            self._output.update({"text/plain": line}, raw=True)
        else:
            print(line, file=sys.stdout if kernel.shell() else sys.stderr, flush=True)

    def __exit__(self, *_: object) -> None:
        if self._output:
            self._output.update({"text/plain": ""}, raw=True)
