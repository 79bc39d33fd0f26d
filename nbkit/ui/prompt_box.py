"""A box under a finished run that puts a question to the base and the tuned model. The page's clock collects the
answers, so the kernel stays free while a worker writes them."""

import ipywidgets

from nbkit.errors import NbkitError
from nbkit.runs.asking import Asking
from nbkit.runs.folder import RunFolder
from nbkit.ui import kernel
from nbkit.ui.clock import Clock
from nbkit.ui.draw import markup, results, style
from nbkit.ui.draw.answers import answers_html
from nbkit.ui.kit import Kit, present, show
from nbkit.ui.snapshot import Snapshot

_SHELF: "kernel.Shelf[PromptBox]" = kernel.Shelf(room=4)


def can_answer(run: Snapshot) -> bool:
    return run.result is not None and RunFolder(run.folder).base_file.is_file()


class PromptBox:
    def __init__(self, run: Snapshot) -> None:
        self._folder = RunFolder(run.folder)
        self._asking: Asking | None = None
        self._kit = kit = Kit()
        self.clock = Clock(kit, self._collect)
        self._prompt = kit.make(
            ipywidgets.Textarea, "grow", placeholder="Write a prompt to see the base and the tuned model answer it"
        )
        self._button = kit.button("Ask", self._press, "primary")
        self._state, self._answers = kit.html(classes="grow"), kit.html(classes="replies")
        self._waiting = kit.row([self._state, self.clock.widget], "hidden")
        parts = [kit.html(results.STYLE, "hidden"), kit.row([self._prompt, self._button]), self._waiting, self._answers]
        self.widget = kit.column(parts, "ask")

    def _press(self) -> None:
        with self.clock.lock:
            if self._asking:
                self._rest()
                return
            try:
                self._asking = Asking(self._folder, self._prompt.value)
            except NbkitError as error:
                self._answers.value = markup.notice("error", str(error))
                return
            self._button.description, self._answers.value = "Cancel", ""
            show(self._waiting, True)
            self.clock.start()
            self.clock.tick()

    def _collect(self) -> None:
        if not self._asking:
            return
        if not self._asking.task.done():
            self._state.value = markup.muted(f"{self._asking.task.phase.capitalize()}...")
            return
        asking, self._asking = self._asking, None
        try:
            self._answers.value = answers_html(asking.answers(), with_prompts=False)
        except NbkitError as error:
            self._answers.value = markup.notice("error", str(error))
        finally:
            self._rest()

    def _rest(self) -> None:
        if self._asking:
            self._asking.task.cancel()
        self._asking, self._button.description = None, "Ask"
        self.clock.stop()
        show(self._waiting, False)

    def show_alone(self) -> None:
        """In a card of its own, until the cell is run again."""
        _SHELF.add(self)
        present(self._kit.card(style.FORM, [self.widget]), "`run.generate(prompts)` asks the base and the tuned model.")

    def close(self) -> None:
        with self.clock.lock:
            self._rest()
            self._kit.close()
