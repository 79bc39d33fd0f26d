"""Showing a job while a call blocks on it."""

from typing import Protocol

from nbkit.runs.job import Job
from nbkit.ui import kernel
from nbkit.ui.text import TextView


class View(Protocol):
    def refresh(self) -> None:
        """Show what is new. Call it as often as you like: views pace themselves."""

    def close(self) -> None:
        """Show the last state and leave the summary."""


def open_view(job: Job) -> View:
    """The panel where somebody is at a notebook, and plain progress everywhere else."""
    if not kernel.shows_widgets():
        return TextView(job)
    from nbkit.ui.cell import CellView  # the command line should not wait for IPython to load

    return CellView(job)
