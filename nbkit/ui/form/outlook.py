"""What the settings would lead to: the data report and the memory plan, kept current by a helper process."""

import time

from nbkit.config import Config
from nbkit.runs.preview import Preview
from nbkit.ui.clock import Clock
from nbkit.ui.draw.markup import muted, notice
from nbkit.ui.draw.report import report, report_remark
from nbkit.ui.kit import Kit, Section

_SETTLING = 1.5  # seconds without a change before work starts, so that half-typed names are not looked up
_NO_BEARING = (
    "beta", "simpo_gamma", "learning_rate", "epochs", "max_steps", "lora_alpha", "ignore_plan",
    "output_dir", "save_steps", "save_minutes", "time_budget", "mirror_repo",
)  # fmt: skip


class Outlook:
    """Work starts only from the page's clock, so a form that nobody is looking at starts no process."""

    def __init__(self, kit: Kit) -> None:
        self.clock = Clock(kit, self._advance)
        self.status = kit.html(classes="grow")
        self.problem = kit.html()
        self._data = Section(kit, "Data report", kit.html())
        self.sections = [self._data.widget]
        self._config: Config | None = None
        self._changed = 0.0
        self._answered = False
        self._preview: Preview | None = None
        self._clear()

    def aim(self, config: Config | None) -> None:
        """Follow `config`; None while the settings are not complete."""
        with self.clock.lock:
            if config:
                config = config.replace(**{name: Config.model_fields[name].default for name in _NO_BEARING})
            if config != self._config:
                self.pause()
                self._clear()
                self._config, self._changed, self._answered = config, time.monotonic(), False
            if config and not self._answered:
                self.status.value = muted("Reading the data and planning memory. You need not wait.")
                self.clock.start()

    def pause(self) -> None:
        with self.clock.lock:
            self.clock.stop()
            if self._preview:
                self._preview.cancel()
                self._preview = None

    def _clear(self) -> None:
        self.status.value = self.problem.value = ""
        self._data.fill("")

    def _advance(self) -> None:
        if self._config is None or time.monotonic() - self._changed < _SETTLING:
            return
        try:
            self._preview = preview = self._preview or Preview(self._config)
            if not preview.done():
                return
            self._clear()
            self._show(preview)
        except Exception as error:  # such as data in memory that cannot be sent; Start may still work
            self._clear()
            self.problem.value = notice("warning", f"The data could not be examined here: {error}")
        self._preview, self._answered = None, True
        self.clock.stop()

    def _show(self, preview: Preview) -> None:
        if preview.report:
            self._data.fill(report(preview.report), report_remark(preview.report))
        if preview.error:
            self.problem.value = notice("error", str(preview.error))
