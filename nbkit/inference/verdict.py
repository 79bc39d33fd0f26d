"""What an evaluation's figures say, in the words of the notebook and the model card."""

import math

from nbkit.inference.evaluation import Measures
from nbkit.inference.intervals import Estimate

Cell = tuple[str, str]  # a value and its interval


def measure_rows(found: Measures) -> list[tuple[str, list[Cell]]]:
    """Each measure's label, and its base, tuned and change."""
    measures = (
        ("Accuracy", found.accuracy, ".0%"),
        ("Margin", found.margin, ".3f"),
        ("Chosen score", found.chosen, ".3f"),
        ("Rejected score", found.rejected, ".3f"),
    )
    return [
        (label, [cell(measure.base, form), cell(measure.tuned, form), cell(measure.change, f"+{form}")])
        for label, measure, form in measures
        if measure
    ]


def cell(estimate: Estimate, form: str) -> Cell:
    value, low, high = (format(number, form).replace("-", "−") for number in estimate)
    return value, f"({low} to {high})" if math.isfinite(estimate.low) else ""


def verdict(found: Measures) -> str:
    if found.accuracy and found.margin:
        return f"Accuracy {_moved(found.accuracy.change)}, and the margin {_moved(found.margin.change)}."
    sides = (("chosen", found.chosen), ("rejected", found.rejected))
    return " ".join(f"The {name} answers' score {_moved(measure.change)}." for name, measure in sides if measure)


def _moved(change: Estimate) -> str:
    return "rose" if change.low > 0 else "fell" if change.high < 0 else "shows no clear change"
