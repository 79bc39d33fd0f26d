"""The pieces that every drawing is made of. Arguments named `html` are trusted; all other text is escaped."""

import re
from collections.abc import Iterable
from html import escape

from nbkit.system.secrets import plain

_CODE = re.compile(r"`([^`\n]+)`")


def text(value: object) -> str:
    """`value` as HTML that shows exactly it. Widgets do not sanitise, so nothing else stands in the way."""
    return escape(plain(str(value)))


def prose(message: str) -> str:
    """A message, with what it puts in backticks set as code."""
    return _CODE.sub(r"<code>\1</code>", text(message))


def block(name: str, *html: str) -> str:
    return f'<div class="nbk-{name}">{"".join(html)}</div>'


def muted(message: str) -> str:
    return f'<span class="nbk-muted">{prose(message)}</span>'


def notice(level: str, message: str) -> str:
    """`level` is "info", "warning" or "error"."""
    level = level if level in ("warning", "error") else "info"
    return block(f"notice nbk-{level}", prose(message))


def heading(title: str, aside_html: str = "") -> str:
    return block("heading", f"<b>{text(title)}</b>", f"<span>{aside_html}</span>")


def facts(rows: Iterable[tuple[str, str]]) -> str:
    """A table, so that it still reads well where a saved notebook's styles are stripped."""
    cells = "".join(f"<tr><th>{text(label)}</th><td>{text(value)}</td></tr>" for label, value in rows)
    return f'<table class="nbk-facts">{cells}</table>' if cells else ""


def figures(rows: Iterable[tuple[str, str]]) -> str:
    return block("figures", *(f"<div>{muted(label)}<b>{text(value)}</b></div>" for label, value in rows))


def fold(title: str, html: str = "", aside: str = "", opened: bool = False) -> str:
    summary = f"<summary><b>{text(title)}</b> {muted(aside) if aside else ''}</summary>"
    return f'<details class="nbk-fold"{" open" if opened else ""}>{summary}{html}</details>'


def lines(content: Iterable[str]) -> str:
    joined = "\n".join(content)
    return f'<pre class="nbk-lines">{text(joined)}</pre>'


def bar(parts: Iterable[tuple[str, float]], total: float | None, marks: Iterable[tuple[str, float]] = ()) -> str:
    """Coloured parts laid end to end against `total`, with ticks at `marks`. Both are (colour, amount)."""
    if not total:
        return block("bar")
    spans = [
        f'<i class="nbk-{colour}" style="width:{amount / total:.2%}"></i>' for colour, amount in parts if amount > 0
    ]
    ticks = [f'<u class="nbk-{colour}" style="left:{min(amount / total, 1):.2%}"></u>' for colour, amount in marks]
    return block("bar", f"<span>{''.join(spans)}</span>", *ticks)


def legend(entries: Iterable[tuple[str, str, str]]) -> str:
    """Each entry is a colour, a label and a value."""
    items = (
        f'<span><i class="nbk-{colour}"></i>{muted(label)} {text(value)}</span>' for colour, label, value in entries
    )
    return block("legend", *items)
