"""The form before a run: the settings, what they would lead to, and Start."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import ipywidgets

from nbkit.config import Config
from nbkit.errors import ConfigError, NbkitError
from nbkit.system.gpus import read_gpus
from nbkit.system.host import read_host
from nbkit.system.platforms import current_platform
from nbkit.ui.draw import markup
from nbkit.ui.draw.memory_meters import machine_line
from nbkit.ui.form.code import as_code
from nbkit.ui.form.editor import Editor
from nbkit.ui.form.preview_pane import PreviewPane
from nbkit.ui.widgets import Section, Widget, WidgetSet, show


class Setup:
    def __init__(self, widgets: WidgetSet, config: Config | None, start: Callable[[], None]) -> None:
        self.shown = True
        self.editor = Editor(widgets, self._changed)
        self._preview = PreviewPane(widgets, self.editor.fill)
        self._message = widgets.html()
        # Start and the preview often find the same fault, and it should be said once.
        self._message.observe(lambda change: show(self._preview.findings, not change.new), "value")
        self._code = widgets.html(classes="code")
        self._start = widgets.button("Start", start, "primary")
        machine = machine_line(current_platform(), read_gpus(), read_host(Path.cwd()))
        title = markup.block("title", "<b>Fine-tune on preferences</b>") + markup.block("aside", markup.muted(machine))
        sections = [
            *self.editor.sections.values(),
            self._file_section(widgets),
            Section(widgets, "Show as code", self._code),
        ]
        self.widget = widgets.column(
            [
                widgets.html(title),
                self.editor.first,
                widgets.row([self._start, self._preview.status, self._preview.clock.widget], "go"),
                self._message,
                self._preview.findings,
                widgets.column([*self._preview.sections, *(section.widget for section in sections)], "folds"),
            ]
        )
        self.editor.fill(dict(config or {}))

    def _file_section(self, widgets: WidgetSet) -> Section:
        self._path = widgets.make(ipywidgets.Text, "control grow path", description="YAML file", value="nbkit.yaml")
        self._file_message = widgets.html()
        row = widgets.row([self._path, widgets.button("Load", self._load), widgets.button("Save", self._save)])
        return Section(widgets, "Load or save", widgets.column([row, self._file_message], "fields"))

    def _load(self) -> None:
        with self.reporting_errors(self._file_message):
            self.editor.fill(dict(Config.load(self._file())))
            self._file_message.value = markup.notice("info", f"Loaded {self._file()}.")

    def _save(self) -> None:
        with self.reporting_errors(self._file_message):
            config, path = self.editor.require(), self._file()
            if path.exists() and not _holds_settings(path):
                raise NbkitError(f"{path} exists and does not hold settings, so it is left alone. Choose another name.")
            config.save(path)
            self._file_message.value = markup.notice("info", f"Saved {path}.")

    def _file(self) -> Path:
        return Path(self._path.value.strip()).expanduser().absolute()

    def _changed(self) -> None:
        config = self.editor.config
        self._message.value = self._file_message.value = ""
        waiting = markup.muted("The cell appears here once the settings are complete.")
        self._code.value = markup.lines([as_code(config)]) if config else waiting
        self._preview.aim(config if self.shown else None)

    @contextmanager
    def reporting_errors(self, place: Widget = None) -> Iterator[None]:
        """A notebook shows nothing of an error in a button's callback, so each is caught and shown here."""
        place = place or self._message
        place.value = ""
        try:
            yield
        except NbkitError as error:
            if isinstance(error, ConfigError) and place is self._message:
                self.editor.flag(error.fields, unfold=True)
            place.value = markup.notice("error", str(error))
        except Exception as error:
            details = markup.fold("Traceback", markup.lines([traceback.format_exc()]))
            place.value = markup.notice("error", f"{type(error).__name__}: {error}") + details

    @contextmanager
    def starting(self) -> Iterator[None]:
        self._start.disabled, self._start.description = True, "Starting…"
        self._preview.pause()  # the run works the same things out, and needs the cores
        try:
            yield
        finally:
            self._start.disabled, self._start.description = False, "Start"
            self._preview.aim(self.editor.config)

    def complain(self, message: str) -> None:
        self._message.value = markup.notice("error", message)

    def show(self, shown: bool) -> None:
        self.shown = shown
        show(self.widget, shown)
        if shown:
            self._preview.aim(self.editor.config)
        else:
            self._preview.pause()

    def close(self) -> None:
        self._preview.pause()


def _holds_settings(path: Path) -> bool:
    try:
        return path.stat().st_size < 2**20 and bool(Config.load(path))
    except ConfigError:
        return False
