"""An ordinary output, which a saved notebook keeps, written after its cell has ended or its page has been reloaded.

A reloaded page forgets which outputs the kernel may update, but it finds its widgets again. So a widget holds a copy,
which the real output hides when it arrives. If it does not, the copy shows, and puts itself into the cell's outputs.
"""

import json
import uuid
from html import escape

from IPython.display import display

from nbkit.ui import kernel
from nbkit.ui.widgets import Widget, WidgetSet, view_of

Bundle = dict[str, str]  # an output, by media type
_SHELF: "kernel.Shelf[WidgetSet]" = kernel.Shelf(room=4)

# JupyterLab offers no way to a cell's outputs but through the shared text of its editor. Elsewhere, the copy stays.
_WRITE = """try {
  const {key, data} = JSON.parse(this.dataset.output), editor = this.closest('.jp-Cell').querySelector('.cm-content');
  const text = (editor.cmTile || editor.cmView).view.plugins.map(one => one.value?.conf?.ytext).find(Boolean);
  const outputs = text.parent.get('outputs'), at = outputs.toJSON().findIndex(one => one.metadata?.nbkit == key);
  const made = new (outputs.get(at).constructor)(Object.entries({...outputs.get(at).toJSON(), data}));
  text.doc.transact(() => { outputs.delete(at); outputs.insert(at, [made]) });
} catch {}"""


class LastingOutput:
    """Put `widget` on the page too, at the place where the output would be."""

    def __init__(self, widgets: WidgetSet) -> None:
        self._key = uuid.uuid4().hex
        self.widget = widgets.html(classes="copy")
        self._handle: Widget = None
        self._bundle: Bundle = {"text/plain": ""}

    def show(self, widget: Widget = None, about: str = "") -> None:
        """Make the output. It holds `widget`, if there is one, until the first `write`."""
        first = self._bundle if widget is None else view_of(widget, about)
        self._handle = display(first, raw=True, display_id=True, metadata={"nbkit": self._key})

    def write(self, bundle: Bundle, last: bool = False) -> None:
        """With `last`, the cell is still running: the output is emptied, and `bundle` follows what it has printed."""
        name = f"nbk-copy-{uuid.uuid4().hex}"
        html = bundle.get("text/html", "")
        self._bundle = bundle | {"text/html": f"{html}<style>.{name}{{display:none}}</style>"}
        if last:
            display(self._bundle, raw=True)
            self._handle.update({"text/plain": ""}, raw=True)
        elif self._handle:
            self._handle.update(self._bundle, raw=True, metadata={"nbkit": self._key})
        output = escape(json.dumps({"key": self._key, "data": self._bundle}))
        writer = f'<i class="nbk-writer" data-output="{output}" onanimationend="{escape(_WRITE)}"></i>'
        self.widget.value = f'<div class="{name}">{html}{writer}</div>'


class CellOutput:
    """Shows `widget` while its cell runs, and then an ordinary output in its place. `about` is for pages without it."""

    def __init__(self, widget: Widget, about: str) -> None:
        _SHELF.add(widgets := WidgetSet())  # a page that was reloaded gets the output through these, after the cell
        self._output = LastingOutput(widgets)
        self._frame = widgets.column([widget])
        self._output.show(self._frame, about)

    def finish(self, bundle: Bundle) -> None:
        self._output.write(bundle, last=True)
        self._frame.children = [self._output.widget]
