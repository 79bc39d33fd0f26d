"""`nbkit.compare()`: several runs' curves on the same axes, and the settings that differ beside what they led to."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbkit.data.report import DataReport, describe_drops
from nbkit.errors import RunError
from nbkit.experiments.evaluation import Evaluation, saved_evaluation
from nbkit.experiments.resolved import resolved_settings
from nbkit.runs.folder import RunFolder
from nbkit.runs.job import Job
from nbkit.runs.progress import Row
from nbkit.ui.series import Curves, Series

if TYPE_CHECKING:
    import pandas as pd

HELD_OUT = ("eval_loss", "eval_rewards/accuracies", "eval_rewards/margins")
_DECIDE_THE_LOSS = ("method", "beta", "loss_type", "label_smoothing", "sft_weight", "simpo_gamma")
_DECIDE_THE_PAIRS = ("data", "split", "columns", "max_samples", "eval_fraction", "seed", "max_length", "overlong")

Runs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Entry:
    """One run at one moment."""

    folder: Path
    status: str
    step: int
    total_steps: int | None
    settings: dict[str, Any]
    fingerprint: str | None  # of its data
    held_out: Row  # the last scoring after step 0
    evaluation: Evaluation | None
    curves: Curves
    failure: str | None
    warnings: list[str]


def read_entry(job: Job, series: Series | None = None, status: str | None = None) -> Entry:
    """A caller that reads a run again and again keeps its `series`. `status` stands in for the run's own."""
    own = job.poll()
    progress, failure = job.progress, None if status else job.failure()
    scored = [row for row in progress.evaluations if row["step"]]
    return Entry(
        folder=job.folder.path,
        status=status or own,
        step=progress.step,
        total_steps=progress.total_steps,
        settings=resolved_settings(job.folder),
        fingerprint=job.folder.header().get("data_fingerprint"),
        held_out=max(scored, key=lambda row: row["step"], default={}),
        evaluation=saved_evaluation(job.folder),
        curves=(series or Series()).update(progress),
        failure=failure.message if failure else None,
        warnings=_warnings(job),
    )


def _warnings(job: Job) -> list[str]:
    """A sweep's runs show no panel, which is where these would be."""
    texts = [note.text for note in job.progress.notes if note.level == "warning"]
    if job.folder.report_file.exists():  # not until the data is prepared
        report = DataReport.load(job.folder.report_file)
        texts += [f"Dropped {describe_drops(report.dropped)}."] * bool(report.dropped) + report.warnings
    return list(dict.fromkeys(text.replace(str(job.folder.path), "the run's folder") for text in texts))


class Comparison:
    """Shows itself in a notebook or as text. `table` has the same figures."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        names = dict.fromkeys(name for entry in entries for name in entry.settings)
        self._differing = [name for name in names if len(_values(entries, name)) > 1]

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each run: the settings that differ, and the held-out results under the names of `run.metrics`."""
        import pandas as pd

        rows = []
        for entry in self._entries:
            row = {"folder": entry.folder, **{name: entry.settings.get(name) for name in self._differing}}
            row |= {"status": entry.status, "step": entry.step}
            row |= {name: entry.held_out[name] for name in HELD_OUT if name in entry.held_out}
            for name in ("accuracy", "margin"):
                if measure := getattr(entry.evaluation, name, None):
                    row[name] = measure.tuned.value
            rows.append(row)
        return pd.DataFrame(rows)

    def _cautions(self) -> list[str]:
        cautions = []
        if names := [f"`{name}`" for name in _DECIDE_THE_LOSS if name in self._differing]:
            cautions.append(
                f"Loss and margin change scale with {' and '.join(names)}, so they do not rank these runs. "
                "`run.evaluate()` adds a score that does."
            )
        if names := [f"`{name}`" for name in _DECIDE_THE_PAIRS if name in self._differing]:
            cautions.append(
                f"These runs differ in {' and '.join(names)}, so they may have held out different pairs. "
                "`run.evaluate(data)` scores each on the same ones."
            )
        return cautions

    def __repr__(self) -> str:
        from nbkit.experiments.views.comparison import comparison_text

        return comparison_text(self._entries, self._differing, self._cautions())

    def _repr_html_(self) -> str:
        from nbkit.experiments.views.comparison import comparison_html

        return comparison_html(self._entries, self._differing, self._cautions())


def _values(entries: Sequence[Entry], name: str) -> set[str | None]:
    if name == "data":  # each run has its own copy of data that was given in memory
        return {entry.fingerprint for entry in entries}
    values = [entry.settings.get(name) for entry in entries]
    settled = [value for value in values if value != "auto" or name == "eval_fraction"]
    if name not in ("method", *_DECIDE_THE_LOSS) or None not in values:
        return {json.dumps(float(value) if type(value) is int else value, sort_keys=True) for value in settled}
    return {json.dumps(value) for value in settled if value is not None}  # `method` already tells the others apart


def compare(runs: Runs) -> Comparison:
    places = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    folders = {folder.path: folder for place in places for folder in _runs_in(Path(place).expanduser())}
    if not folders:
        raise RunError("There are no runs to compare. Give a list of runs, or a folder that holds some.")
    return Comparison([read_entry(Job(folder)) for folder in folders.values()])


def _runs_in(place: Path) -> list[RunFolder]:
    headers = [place / "run.json"] if RunFolder(place).exists() else place.glob("[!.]*/run.json")
    folders = [RunFolder(header.parent) for header in headers]
    runs = [folder for folder in folders if folder.header()["kind"] == "train"]
    if not runs:
        raise RunError(f"{place} is neither a training run nor a folder of runs. Check the path.")
    return sorted(runs, key=lambda folder: folder.header()["created"])
