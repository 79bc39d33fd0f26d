"""An evaluation as a table of before and after, a verdict, and the pairs that the tuned model gets most wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbkit.phrases import abridged, counted
from nbkit.ui.draw.markup import block, fold, muted, notice, text
from nbkit.ui.draw.results import page, reply, said, table, text_table
from nbkit.ui.words import plain

if TYPE_CHECKING:
    from nbkit.experiments.evaluation import Evaluation
    from nbkit.experiments.intervals import Estimate

Cell = tuple[str, str]  # a value and its interval

_SHOWN_CHARACTERS = 1200
_KEY = "A score is an answer's mean log-probability per token. In brackets are 95% intervals."
_KEY_FOR_PAIRS = " Accuracy is how often the chosen answer scores higher, and margin by how much."


def measure_rows(found: "Evaluation") -> list[tuple[str, list[Cell]]]:
    """Each measure's label, and its base, tuned and change."""
    measures = (
        ("Accuracy", found.accuracy, ".0%"),
        ("Margin", found.margin, ".3f"),
        ("Chosen score", found.chosen, ".3f"),
        ("Rejected score", found.rejected, ".3f"),
    )
    return [
        (label, [_cell(measure.base, form), _cell(measure.tuned, form), _cell(measure.change, f"+{form}")])
        for label, measure, form in measures
        if measure
    ]


def _cell(estimate: "Estimate", form: str) -> Cell:
    value, low, high = (format(number, form).replace("-", "−") for number in estimate)
    return value, f"({low} to {high})" if math.isfinite(estimate.low) else ""


def verdict(found: "Evaluation") -> str:
    if found.accuracy and found.margin:
        return f"Accuracy {_moved(found.accuracy.change)}, and the margin {_moved(found.margin.change)}."
    sides = (("chosen", found.chosen), ("rejected", found.rejected))
    return " ".join(f"The {name} answers' score {_moved(measure.change)}." for name, measure in sides if measure)


def _moved(change: "Estimate") -> str:
    return "rose" if change.low > 0 else "fell" if change.high < 0 else "shows no clear change"


def _title(found: "Evaluation") -> str:
    return f"{counted(len(found), 'pair' if found.accuracy else 'example')} {found.source}"


def _remarks(found: "Evaluation") -> list[str]:
    if not found.reward_accuracy:
        return ["This data has one answer a row, so there is no accuracy. `run.evaluate(pairs)` gives one."]
    share = " ".join(_cell(found.reward_accuracy, ".0%"))
    return [f"Training favoured the chosen answer in {share} of pairs, which DPO calls reward accuracy."]


def evaluation_text(found: "Evaluation") -> str:
    rows = [[label, *(" ".join(cell) for cell in cells)] for label, cells in measure_rows(found)]
    lines = [f"{_title(found)}. {verdict(found)}", text_table([["", "Base", "Tuned", "Change"], *rows])]
    lines += [*_remarks(found), _KEY, *(f"Warning: {note}" for note in found.notes)]
    return plain("\n".join(lines))


def evaluation_html(found: "Evaluation", worst: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        [text(label), *(f"<span>{text(value)}</span> {muted(interval)}" for value, interval in cells)]
        for label, cells in measure_rows(found)
    ]
    key = " ".join([_KEY + _KEY_FOR_PAIRS * bool(found.accuracy), *_remarks(found)])
    wrong = [row for row in worst if row.get("tuned_margin", 0) < 0]
    title = "Most wrong" if wrong else "Narrowest wins" if found.accuracy else "Least improved"
    examples = fold(
        title, f"<div>{''.join(map(_example, wrong or worst))}</div>", "every row is in `.pairs`", opened=True
    )
    return page(
        block("title", "<b>Before and after</b>", muted(_title(found))),
        block("verdict", text(verdict(found))),
        table(("", "Base", "Tuned", "Change"), rows),
        block("footnote", muted(key)),
        *(notice("warning", note) for note in found.notes),
        block("folds", examples),
    )


def _example(row: Mapping[str, Any]) -> str:
    def moved(name: str) -> str:
        return f"{row[f'base_{name}']:.3f} → {row[f'tuned_{name}']:.3f}".replace("-", "−")

    replies = [
        reply(side.capitalize(), muted(moved(side)), abridged(row[side], _SHOWN_CHARACTERS))
        for side in ("chosen", "rejected")
        if f"base_{side}" in row
    ]
    margin = f" · margin {moved('margin')}" if "base_margin" in row else ""
    place = block("aside", muted(f"Row {row['row']:,}{margin}"))
    return block("exchange", place, said(abridged(row["prompt"], _SHOWN_CHARACTERS)), block("pair", *replies))
