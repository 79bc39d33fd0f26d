"""`run.evaluate()`: the model before and after training, on measures that mean the same for both."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nbkit.data.readers import sources
from nbkit.data.readers.paths import check_source
from nbkit.errors import ConfigError, DataError
from nbkit.inference import intervals
from nbkit.inference.intervals import Estimate
from nbkit.jobs.opening import warn
from nbkit.jobs.tasks import Task, Wait, saved_result
from nbkit.model.identity import weight_digests, weight_files
from nbkit.store import integrity
from nbkit.store.folder import RunFolder
from nbkit.system.files import read_json, write_json
from nbkit.system.inventories import set_aside

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
_MOST_RANKS = 8  # each loads the model, which more of them would not repay

Record = dict[str, Any]  # one pair, as evaluation_worker.py describes it


class Measure(NamedTuple):
    base: Estimate
    tuned: Estimate
    change: Estimate  # pair by pair, so far narrower than the other two


class Measures:
    """Scores are mean log-probabilities per token. A measure that the data cannot give is None.

    `accuracy` is the share of pairs whose chosen answer scores higher, and `margin` is by how much on average.
    `chosen` and `rejected` are the scores themselves. `reward_accuracy` is DPO's: the share of pairs in which training
    raised the chosen answer's log-probability by more than the rejected one's.
    """

    def __init__(self, source: str, records: list[Record], notes: Sequence[str] = ()) -> None:
        self.source, self.notes, self.records = source, list(notes), records
        paired = [record for record in records if len(record["tokens"]) == 2]
        self.accuracy = _measure(paired, lambda record, side: _win(margin(record, side)), is_share=True)
        self.margin = _measure(paired, margin)
        self.chosen, self.rejected = _answers(records, "chosen"), _answers(records, "rejected")
        gains = [_win(_gain(record, "chosen") - _gain(record, "rejected")) for record in paired]
        self.reward_accuracy = intervals.share(gains, _groups(paired)) if paired else None

    def __len__(self) -> int:
        return len(self.records)

    @property
    def pairs(self) -> "pd.DataFrame":
        """A row for each pair, the one that the tuned model gets most wrong first."""
        import pandas as pd

        return pd.DataFrame(map(as_row, self.worst_first()))

    def worst_first(self) -> list[Record]:
        def merit(record: Record) -> float:
            if len(record["tokens"]) == 2:
                return margin(record, "tuned")
            (answer,) = record["tokens"]  # alone, it is wrong by how far it moved the wrong way
            return _gain(record, answer) / record["tokens"][answer] * (1 if answer == "chosen" else -1)

        return sorted(self.records, key=merit)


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
    weights = _digests(folder)
    records, _ = _score(folder, None, wait)
    with contextlib.suppress(OSError):  # a read-only run can still be scored
        file = folder.evaluation_file
        if file.exists() and not integrity.readable(file, lambda _: read_json(file)["records"]):
            warn(f"{file} is not nbkit's, or is damaged. It is now {set_aside(file).name}.")
        write_json(file, {"version": FORMAT_VERSION, "weights": weights, "records": records})
    return Measures("held out", records)


def saved_evaluation(folder: RunFolder) -> Measures | None:
    """The held-out evaluation, if one was made of the weights that the run has now."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
        saved = read_json(folder.evaluation_file)
        if saved["version"] == FORMAT_VERSION and saved["weights"] in (_digests(folder), _times(folder)):
            return Measures("held out", saved["records"])
    return None


def _digests(folder: RunFolder) -> dict[str, str]:
    return weight_digests({"result": folder.result()})


def _times(folder: RunFolder) -> list[int]:
    """How release 0.1 named the weights."""
    return sorted(file.stat().st_mtime_ns for file in weight_files(folder.result()))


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


def score(record: Record, side: str, answer: str) -> float:
    """Per token, since a summed log-probability would mostly say which answer is shorter."""
    return record[side][answer] / record["tokens"][answer]


def margin(record: Record, side: str) -> float:
    return score(record, side, "chosen") - score(record, side, "rejected")


def _gain(record: Record, answer: str) -> float:
    return record["tuned"][answer] - record["base"][answer]


def _win(lead: float) -> float:
    return 0.5 if lead == 0 else float(lead > 0)


def _groups(records: list[Record]) -> list[str]:
    return [record["group"] for record in records]


def _answers(records: list[Record], answer: str) -> Measure | None:
    having = [record for record in records if answer in record["tokens"]]
    return _measure(having, lambda record, side: score(record, side, answer))


def _measure(records: list[Record], value: Callable[[Record, str], float], is_share: bool = False) -> Measure | None:
    if not records:
        return None
    groups = _groups(records)
    base, tuned = ([value(record, side) for record in records] for side in ("base", "tuned"))
    changes = [after - before for before, after in zip(base, tuned, strict=True)]
    level, change = (intervals.share, intervals.share_change) if is_share else (intervals.mean, intervals.mean)
    return Measure(level(base, groups), level(tuned, groups), change(changes, groups))


def as_row(record: Record) -> dict[str, Any]:
    row = {"row": record["row"], **record["text"]}
    for side in ("base", "tuned"):
        row |= {f"{side}_{answer}": score(record, side, answer) for answer in record["tokens"]}
        if len(record["tokens"]) == 2:
            row[f"{side}_margin"] = margin(record, side)
    return row
