"""What the evaluation, the answers and the comparison have in common: a frame, a table and their styles."""

from collections.abc import Sequence

from nbkit.ui.draw import style
from nbkit.ui.draw.markup import block, muted, text
from nbkit.ui.words import plain

_RULES = """
.nbk-results { overflow-x: auto; }
.nbk.nbk .nbk-results table { width: 100%; }
.nbk.nbk.nbk .nbk-results :is(th, td) { padding: 5px 14px 5px 0; overflow-wrap: normal; }
.nbk.nbk.nbk .nbk-results :is(th, td):last-child { padding-right: 0; }
.nbk.nbk.nbk .nbk-results td { border-top: 1px solid var(--nbk-line); }
.nbk.nbk.nbk .nbk-results th { font-size: 12px; vertical-align: bottom; }
.nbk-results td > span { white-space: nowrap; }
.nbk-results td > .nbk-muted { font-size: 12px; }
.nbk-results i { display: inline-block; width: 9px; height: 9px; margin-right: 6px; border-radius: 2px; }
.nbk-verdict { margin-top: 8px; }
.nbk-footnote { margin-top: 8px; font-size: 12px; }
.nbk-exchange { margin-top: 12px; padding-top: 12px; border-top: 1px solid var(--nbk-line); }
.nbk-exchange:first-child { margin-top: 0; padding-top: 0; border-top: 0; }
.nbk-exchange > .nbk-pair { margin-top: 8px; gap: 12px; }
.nbk-said { max-height: 320px; overflow: auto; white-space: pre-wrap; }
.nbk-reply { padding: 8px 10px; border-radius: 6px; background: var(--nbk-tint); }
.nbk-reply .nbk-heading { margin-bottom: 4px; font-size: 12px; flex-wrap: wrap; gap: 0 12px; }
.nbk-reply .nbk-cut { color: color-mix(in srgb, var(--nbk-amber) 70%, var(--nbk-ink)); }
.nbk.nbk.nbk.nbk.nbk .nbk-ask textarea { width: 100%; font: inherit; }
.nbk.nbk.nbk :has(> .nbk-ask) + * { margin-top: 12px; }
"""

STYLE = f"<style>{' '.join(_RULES.split())}</style>"


def page(*html: str) -> str:
    # Notebooks would otherwise typeset whatever a text holds between two dollar signs.
    return f'{style.STATIC}{STYLE}<div class="nbk tex2jax_ignore mathjax_ignore">{"".join(html)}</div>'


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
