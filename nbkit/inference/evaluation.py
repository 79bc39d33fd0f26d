"""`run.evaluate()`: the model before and after training, on measures that mean the same for both."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nbkit.data.example import Example
from nbkit.data.formats.reader import ExampleReader
from nbkit.data.readers import sources
from nbkit.data.readers.paths import check_source
from nbkit.data.readers.rows import name_of, read_rows
from nbkit.data.row_log import RowLog
from nbkit.errors import ConfigError, DataError
from nbkit.inference.generation import Sampling
from nbkit.inference.prompts import as_given, read_prompts
from nbkit.inference.scoring_answers import Score, check_function, win_rate
from nbkit.jobs.opening import warn
from nbkit.jobs.tasks import Task, Wait, saved_result
from nbkit.store import integrity
from nbkit.store.folder import RunFolder
from nbkit.store.saved_scores import result_digests, save_evaluation, saved_evaluation
from nbkit.verdicts.intervals import Estimate
from nbkit.verdicts.measures import Measures, Record

_MOST_RANKS = 8  # each loads the model, which more of them would not repay


def evaluate(
    folder: RunFolder,
    data: Any,
    split: str | None,
    columns: Mapping[str, Any] | None,
    max_samples: int | None,
    wait: Wait,
) -> Measures:
    saved_result(folder)
    if data is not None:
        return _on_given(folder, {"data": data, "split": split, "columns": columns, "max_samples": max_samples}, wait)
    if (split, columns, max_samples) != (None, None, None):
        raise ConfigError("`split`, `columns` and `max_samples` describe `data`. Give that too, or leave them out.")
    if not (folder.data / "eval").is_dir():
        raise DataError(f"The run in {folder.path} held no pairs out. Give it some: `run.evaluate(data)`.")
    if known := saved_evaluation(folder):
        return known
    for file in integrity.token_damage(folder):
        raise folder.damaged(file, fix="Restore it from a copy, or give the pairs to score: `run.evaluate(data)`.")
    weights = result_digests(folder)
    records, _ = _score(folder, None, wait)
    save_evaluation(folder, records, weights, warn)
    return Measures("held out", records)


def evaluate_with_judge(
    folder: RunFolder, fields: dict[str, Any], judge: Score, sampling: Sampling, wait: Wait
) -> tuple[Measures, Estimate]:
    """The data may be prompts alone, which have no measures but the win rate. Each prompt counts once."""
    from nbkit.data.tokenize.prepared import held_out_examples

    check_function("judge", judge)
    data, split, columns, most = fields.values()
    prompts: list[Example[Any]]
    if data is None:
        found = evaluate(folder, **fields, wait=wait)
        prompts, texts = held_out_examples(folder.data), {one["row"]: one["text"]["prompt"] for one in found.records}
    else:
        data = fields["data"] = list(data) if isinstance(data, Iterator) else data
        try:
            prompts = list(ExampleReader(data, split, columns, most, None))
        except DataError:
            rows = (
                [row.cells for row in read_rows(data, split, RowLog())] if isinstance(data, str | os.PathLike) else data
            )
            prompts, found = read_prompts(rows, columns)[:most], Measures(f"from {name_of(data)}", [])
        else:
            found = evaluate(folder, **fields, wait=wait)
        texts = {one.row: as_given(one.prompt) for one in prompts}
    prompts = list({repr(one.prompt): one for one in prompts}.values())
    return found, win_rate(folder, prompts, [texts[one.row] for one in prompts], judge, sampling, wait)


def _on_given(folder: RunFolder, fields: dict[str, Any], wait: Wait) -> Measures:
    checked = folder.config().replace(**fields)
    given = {name: getattr(checked, name) for name in fields}
    with tempfile.TemporaryDirectory(prefix="nbkit-") as scratch:
        if not isinstance(checked.data, str):
            given["data"] = os.fspath(sources.store(checked.data, Path(scratch)))
        check_source(given["data"])
        return Measures(f"from {name_of(checked.data)}", *_score(folder, given, wait))


def _score(folder: RunFolder, given: dict[str, Any] | None, wait: Wait) -> tuple[list[Record], list[str]]:
    shares = wait(
        Task("nbkit.inference.evaluation_worker:score", folder, given, items=_MOST_RANKS), "Evaluating"
    ).values()
    records = [record for share in shares for record in share["records"]]
    return sorted(records, key=lambda record: record["row"]), shares[0]["notes"]
