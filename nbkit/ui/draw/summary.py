"""The static summary of a run: ordinary output, which a saved notebook keeps."""

from collections.abc import Sequence

from nbkit.ui import summary as words
from nbkit.ui.draw import markup, progress, style
from nbkit.ui.draw.charts import charts
from nbkit.ui.draw.markup import block, facts, fold, notice
from nbkit.ui.series import Curves
from nbkit.ui.snapshot import Snapshot


def summary(run: Snapshot, curves: Curves, folds: Sequence[str] = (), log: Sequence[str] = ()) -> str:
    """`folds` are further parts as HTML, such as the data report."""
    parts = [progress.title(run), facts([("Result", words.headline(run)), *words.details(run)])]
    parts += [notice("warning", note.text) for note in run.notes if note.level == "warning"]
    if run.failure:
        parts.append(notice("error", run.failure.message))
    if advice := words.next_step(run):
        parts.append(notice("info", advice))
    parts.append(charts(run, curves, as_images=True))

    folded = list(folds)
    if remarks := [notice("info", note.text) for note in run.notes if note.level != "warning"]:
        folded.append(fold("Notes", "".join(remarks)))
    if run.failure and run.failure.traceback:
        folded.append(fold("Traceback", block("scroll", markup.lines([run.failure.traceback.rstrip()]))))
    if log:
        folded.append(fold("Log", block("scroll", markup.lines(log))))
    if folded:
        parts.append(block("folds", *folded))
    # Notebooks would otherwise typeset whatever a sample holds between two dollar signs.
    return f'{style.STATIC}<div class="nbk tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
