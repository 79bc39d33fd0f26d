"""A verdict, with what went wrong beneath it."""

from nbkit.ui.draw.markup import block, notice, prose, text
from nbkit.verdicts.verdict import Verdict

_CHIPS = {"better": "finished", "worse": "failed", "not shown": "stopped"}


def verdict(found: Verdict | None, when: str = "") -> str:
    if found is None:
        return ""
    chip = f'<span class="nbk-chip nbk-{_CHIPS[found.word]}">{text(found.word.capitalize())}</span>'
    figures = f"{when} {found.text.partition(': ')[2]}".strip()
    line = block("verdict", f"{chip} <span>{prose(figures[0].upper() + figures[1:])}</span>")
    return line + "".join(notice("warning", problem) for problem in found.problems)
