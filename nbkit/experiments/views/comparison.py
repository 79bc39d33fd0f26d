"""Several runs: a table of what differs and what came of it, and their curves on the same axes."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from nbkit.experiments.views.overlay import colour_of, overlays
from nbkit.phrases import counted
from nbkit.ui.draw.markup import block, muted, notice, text
from nbkit.ui.draw.results import page, table, text_table
from nbkit.ui.words import MISSING, number, percent, plain

if TYPE_CHECKING:
    from nbkit.experiments.comparison import Entry

_LONGEST_VALUE = 32


def _tuned(name: str) -> Callable[["Entry"], float | None]:
    return lambda entry: measure.tuned.value if (measure := getattr(entry.evaluation, name, None)) else None


_RESULTS: tuple[tuple[str, Callable[["Entry"], float | None], Callable[[float | None], str]], ...] = (
    ("Held-out loss", lambda entry: entry.held_out.get("eval_loss"), number),
    ("Reward accuracy", lambda entry: entry.held_out.get("eval_rewards/accuracies"), percent),
    ("Reward margin", lambda entry: entry.held_out.get("eval_rewards/margins"), number),
    ("Evaluated accuracy", _tuned("accuracy"), percent),
    ("Evaluated margin", _tuned("margin"), number),
)


def state_of(entry: "Entry") -> str:
    if entry.status == "running" and entry.total_steps:
        return f"step {entry.step:,} of {entry.total_steps:,}"
    if entry.status == "stopped" and not entry.step:
        return "not started"
    return f"{entry.status} at step {entry.step:,}" if entry.step and entry.status != "finished" else entry.status


def _cells(entries: Sequence["Entry"], differing: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """The columns' titles and each run's cells, the first of which is its number."""
    results = [column for column in _RESULTS if any(column[1](entry) is not None for entry in entries)]
    settings = [[_setting(entry.settings.get(name)) for name in differing] for entry in entries]
    titles = list(differing)
    if len(set(map(tuple, settings))) < len(entries) or not differing:
        titles.append("Folder")
        settings = [[*row, _setting(entry.folder.name)] for row, entry in zip(settings, entries, strict=True)]
    rows = []
    for index, (entry, own) in enumerate(zip(entries, settings, strict=True), 1):
        scored = entry.held_out.get("step", entry.step)
        state = state_of(entry) + f", scored at {scored:,.0f}" * (scored != entry.step)
        rows.append([str(index), *own, state, *(show(read(entry)) for _, read, show in results)])
    return ["Run", *titles, "Status", *(title for title, _, _ in results)], rows


def _setting(value: Any) -> str:
    if isinstance(value, float):
        return re.sub(r"\.?0*e", "e", f"{value:.5e}") if 0 < abs(value) < 1e-3 else f"{value:g}"
    if isinstance(value, str) and value.startswith("/"):
        value = "/".join(PurePath(value).parts[1:][-2:])
    shown = MISSING if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    shown = " ".join(shown.split())
    return shown if len(shown) <= _LONGEST_VALUE else f"…{shown[-_LONGEST_VALUE:]}"


def _tally(entries: Sequence["Entry"]) -> str:
    counts = Counter("not started" if state_of(entry) == "not started" else entry.status for entry in entries)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _failures(entries: Sequence["Entry"]) -> list[str]:
    return [f"Run {index} failed. {entry.failure}" for index, entry in enumerate(entries, 1) if entry.failure]


def _warnings(entries: Sequence["Entry"]) -> list[str]:
    """Each once, with the runs that it is about."""
    runs: dict[str, list[str]] = {}
    for index, entry in enumerate(entries, 1):
        for warning in entry.warnings:
            runs.setdefault(warning, []).append(str(index))
    return [f"Run{'s' * (len(which) > 1)} {', '.join(which)}: {warning}" for warning, which in runs.items()]


def _advice(entries: Sequence["Entry"], cautions: Sequence[str]) -> list[str]:
    return list(cautions) if any(entry.held_out for entry in entries) else []


def comparison_text(entries: Sequence["Entry"], differing: Sequence[str], cautions: Sequence[str]) -> str:
    titles, rows = _cells(entries, differing)
    lines = [f"{counted(len(entries), 'run')}: {_tally(entries)}", text_table([titles, *rows])]
    return plain("\n".join([*lines, *_failures(entries), *_warnings(entries), *_advice(entries, cautions)]))


def comparison_html(entries: Sequence["Entry"], differing: Sequence[str], cautions: Sequence[str]) -> str:
    titles, rows = _cells(entries, differing)
    cells = [[f"<span>{text(cell)}</span>" for cell in row] for row in rows]
    for index, (entry, row) in enumerate(zip(entries, cells, strict=True)):
        row[0] = f'<span title="{text(entry.folder)}"><i style="background:{colour_of(index)}"></i>{index + 1}</span>'
    going = any(entry.status in ("running", "queued") for entry in entries)
    return page(
        block("title", f"<b>{counted(len(entries), 'run')}</b>", muted(_tally(entries))),
        table(titles, cells),
        *(notice("error", failure) for failure in _failures(entries)),
        *(notice("warning", warning) for warning in _warnings(entries)),
        *(notice("info", caution) for caution in ([] if going else _advice(entries, cautions))),
        overlays([entry.curves for entry in entries]),
    )
