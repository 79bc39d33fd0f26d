"""A notice, with a button that acts on it. An error about a file goes when the file changes."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from nbkit.errors import NbkitError
from nbkit.system.digests import stamp
from nbkit.ui.clock import IDLE_TICKS, Clock
from nbkit.ui.draw import markup
from nbkit.ui.widgets import WidgetSet, show

Action = tuple[str, Callable[[], None]]  # a button's label, and what it does
_MOST_ENTRIES = 200  # of a folder


class Files:
    """Files and folders as they are now, whether or not they exist. What is not a path is passed over."""

    def __init__(self, names: Iterable[object] = ()) -> None:
        self.names = [os.fspath(name) for name in names if isinstance(name, str | os.PathLike) and name != ""]
        self._stamps = list(map(_stamps, self.names))

    def changed(self) -> bool:
        return self._stamps != list(map(_stamps, self.names))


def _stamps(name: str) -> list[list[int]]:
    found = []
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        found.append(stamp(path := Path(name).expanduser()))
        found += sorted(map(stamp, islice(path.iterdir(), _MOST_ENTRIES)))
    return found


class Message:
    """`outdated` is called when it has gone because its files changed."""

    def __init__(self, widgets: WidgetSet, outdated: Callable[[], None] | None = None) -> None:
        self.text = widgets.html(classes="grow")
        self._outdated = outdated
        self._action: Action | None = None
        self._files = Files()
        self._button = widgets.button("", self._act)
        self._clock = Clock(widgets, self._look)
        self.widget = widgets.row([self.text, self._button, self._clock.widget], "message hidden")

    def say(self, level: str, text: str, action: Action | None = None, files: Files | None = None) -> None:
        self.text.value = markup.notice(level, text)
        self._files, self._ticks_left = files or Files(), IDLE_TICKS
        self.offer(action)
        show(self.widget, True)
        self._clock.start() if self._files.names else self._clock.stop()

    def offer(self, action: Action | None) -> None:
        self._action, self._button.description = action, action[0] if action else ""
        show(self._button, action is not None)

    def clear(self) -> None:
        self.text.value, self._action = "", None
        self._clock.stop()
        show(self.widget, False)

    @contextlib.contextmanager
    def reporting_errors(self, *about: object) -> Iterator[None]:
        """A notebook shows nothing of an error in a button's callback. `about` are the files that the block reads."""
        files = Files(about)
        self.clear()
        try:
            yield
        except NbkitError as error:
            self.say("error", str(error), files=files)
        except Exception as error:
            self.say("error", f"{type(error).__name__}: {error}", files=files)
            self.text.value += markup.fold("Traceback", markup.lines([traceback.format_exc()]))

    def _act(self) -> None:
        if action := self._action:  # the second half of a double click finds none
            self.clear()
            action[1]()

    def _look(self) -> None:
        self._ticks_left -= 1
        if self._files.changed():
            self.clear()
            if self._outdated:
                self._outdated()
        elif not self._ticks_left:
            self._clock.stop()
