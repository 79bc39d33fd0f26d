"""What the evaluation, the answers and the comparison have in common: a frame and a table."""

from collections.abc import Sequence

from nbkit.system.secrets import plain
from nbkit.ui.draw import style
from nbkit.ui.draw.markup import block, muted, text


def page(*html: str) -> str:
    # Notebooks would otherwise typeset whatever a text holds between two dollar signs.
    return f'{style.STATIC}<div class="nbk tex2jax_ignore mathjax_ignore">{"".join(html)}</div>'


def table(titles: Sequence[str], rows_html: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{muted(title)}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows_html)
    return block("results", f"<table><tr>{head}</tr>{body}</table>")


def reply(title: str, aside_html: str, content: str) -> str:
    top = block("heading", f"<b>{text(title)}</b>", f"<span>{aside_html}</span>")
    return block("reply", top, said(content))


def said(content: str) -> str:
    """A user's or a model's words. A widget's page typesets dollar signs too, unless told not to."""
    return block("said tex2jax_ignore mathjax_ignore", text(content))


def text_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return plain("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
