"""A run in a line: its name, status, step and verdict."""

from collections import Counter
from collections.abc import Sequence

from nbkit.formatting import MISSING
from nbkit.jobs.listing import Listed
from nbkit.ui.draw.markup import block, muted, text


def steps(run: Listed) -> str:
    return f"{run.step:,} of {run.total_steps:,}" if run.total_steps else f"{run.step or MISSING}"


def tally(runs: Sequence[Listed]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items())


def run_line(run: Listed) -> str:
    state = "stopping" if run.stopping else run.status
    name = f'<b title="{text(run.folder)}">{text(run.folder.name)}</b>{block("aside", muted(run.problem or run.title))}'
    facts = [f"step {steps(run)}"] * bool(run.step or run.total_steps) + [f"verdict: {run.verdict}"] * bool(run.verdict)
    chip = f'<span class="nbk-chip nbk-{state}">{state.capitalize()}</span>'
    return block("line", f"<div>{name}</div>", chip, block("aside", *(f"<div>{text(fact)}</div>" for fact in facts)))
