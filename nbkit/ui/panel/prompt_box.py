"""A box under a finished run that puts a question to the base and the tuned model. The page's clock collects the
answers, so the kernel stays free while a worker writes them."""

import ipywidgets

from nbkit.errors import NbkitError
from nbkit.inference.generation import GenerationTask
from nbkit.store.folder import RunFolder
from nbkit.ui import kernel
from nbkit.ui.clock import Clock
from nbkit.ui.draw import markup
from nbkit.ui.panel.snapshot import Snapshot
from nbkit.ui.results.answers_view import answers_html
from nbkit.ui.widgets import WidgetSet, present, show

_SHELF: "kernel.Shelf[PromptBox]" = kernel.Shelf(room=4)


def can_answer(run: Snapshot) -> bool:
    return run.result is not None and RunFolder(run.folder).base_file.is_file()


class PromptBox:
    def __init__(self, run: Snapshot) -> None:
        self._folder = RunFolder(run.folder)
        self._generating: GenerationTask | None = None
        self._widgets = widgets = WidgetSet()
        self.clock = Clock(widgets, self._collect)
        self._prompt = widgets.make(
            ipywidgets.Textarea, "grow", placeholder="Write a prompt to see the base and the tuned model answer it"
        )
        self._button = widgets.button("Ask", self._ask, "primary")
        self._state, self._answers = widgets.html(classes="grow"), widgets.html(classes="replies")
        cancel = widgets.button("Cancel", self._cancel)
        self._waiting = widgets.row([self._state, self.clock.widget, cancel], "waiting hidden")
        self.widget = widgets.column([widgets.row([self._prompt, self._button]), self._waiting, self._answers], "ask")

    def _ask(self) -> None:
        with self.clock.lock:
            if self._generating:  # the second half of a double click
                return
            try:
                self._generating = GenerationTask(self._folder, self._prompt.value)
            except NbkitError as error:
                self._answers.value = markup.notice("error", str(error))
                return
            self._button.disabled, self._answers.value = True, ""
            show(self._waiting, True)
            self.clock.start()
            self.clock.tick()

    def _collect(self) -> None:
        if not self._generating:
            return
        if not self._generating.task.done():
            self._state.value = markup.muted(f"{self._generating.task.phase.capitalize()}...")
            return
        generating, self._generating = self._generating, None
        try:
            self._answers.value = answers_html(generating.answers(), with_prompts=False)
        except NbkitError as error:
            self._answers.value = markup.notice("error", str(error))
        finally:
            self._rest()

    def _cancel(self) -> None:
        with self.clock.lock:
            self._rest()

    def _rest(self) -> None:
        if self._generating:
            self._generating.task.cancel()
        self._generating, self._button.disabled = None, False
        self.clock.stop()
        show(self._waiting, False)

    def show_alone(self) -> None:
        """In a card of its own, until the cell is run again."""
        _SHELF.add(self)
        about = f'`{self._folder.code}.generate("Hello")` asks the base and the tuned model.'
        present(self._widgets.card([self.widget]), about)

    def close(self) -> None:
        self._cancel()
        self._widgets.close()
