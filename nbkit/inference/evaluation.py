"""`run.evaluate()`: the model before and after training, on measures that mean the same for both."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.data.readers import sources
from nbkit.data.readers.paths import check_source
from nbkit.errors import ConfigError, DataError
from nbkit.jobs.opening import warn
from nbkit.jobs.tasks import Task, Wait, saved_result
from nbkit.store import integrity
from nbkit.store.folder import RunFolder
from nbkit.store.saved_scores import result_digests, save_evaluation, saved_evaluation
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


def _on_given(folder: RunFolder, fields: dict[str, Any], wait: Wait) -> Measures:
    from nbkit.data.readers.rows import name_of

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
