"""What the evaluation, the answers and the comparison have in common: a frame and a table."""

import re
from collections.abc import Sequence
from html import unescape

from nbkit.formatting import MISSING
from nbkit.system.secrets import plain
from nbkit.ui.draw import style
from nbkit.ui.draw.markup import block, muted, text

_TAGS = re.compile("<[^>]*>")


def page(*parts_html: str) -> str:
    # Notebooks would otherwise typeset whatever a text holds between two dollar signs.
    return f'{style.STATIC}<div class="nbk tex2jax_ignore mathjax_ignore">{"".join(parts_html)}</div>'


def table(titles: Sequence[str], rows_html: Sequence[Sequence[str]]) -> str:
    """Where its columns would not fit side by side, each row wraps and its cells bring their titles."""
    head = "".join(f"<th>{muted(title)}</th>" for title in titles)
    rows = ("".join(map(_cell, titles, row)) for row in rows_html)
    width = sum(_least_width(title, cells) for title, *cells in zip(titles, *rows_html, strict=True))
    needs = next((step for step in style.TABLE_WIDTHS if width <= step), style.TABLE_WIDTHS[-1])
    return block(f"results nbk-needs-{needs}", f"<table><tr>{head}</tr><tr>{'</tr><tr>'.join(rows)}</tr></table>")


def _cell(title: str, html: str) -> str:
    blank = ' class="nbk-blank"' * (_TAGS.sub("", html) == MISSING)
    return f'<td data-title="{text(title)}"{blank}>{html}</td>'


def _least_width(title: str, cells_html: Sequence[str]) -> float:
    """In pixels, for a wide font. A title breaks between its words, and a cell between its spans."""
    pieces = [*title.split(), *(unescape(piece) for cell in cells_html for piece in _TAGS.split(cell))]
    return 7.5 * max(map(len, pieces), default=0) + 14


def reply(title: str, aside_html: str, content: str) -> str:
    top = block("heading", f"<b>{text(title)}</b>", f"<span>{aside_html}</span>")
    return block("reply", top, said(content))


def said(content: str) -> str:
    """A user's or a model's words. A widget's page typesets dollar signs too, unless told not to."""
    return block("said tex2jax_ignore mathjax_ignore", text(content))


def text_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return plain("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
