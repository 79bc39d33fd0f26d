"""The log-probability of each answer before and after training."""

import math
import tempfile
from pathlib import Path
from typing import Any

from nbkit.data.example import Tokens
from nbkit.data.formats.reader import ExampleReader
from nbkit.data.report import describe_drops
from nbkit.data.tokenize.prepare import prepare_data
from nbkit.data.tokenize.prepared import examples_in, load_split
from nbkit.errors import RunError
from nbkit.inference.before_after import context_of, on_both, say, tokenizer_config
from nbkit.methods import method_taking
from nbkit.store.folder import RunFolder
from nbkit.training import collectives
from nbkit.training.records import as_records, prompt_key, result_chat, with_texts
from nbkit.training.scorers import PlainScorer, Scorer


def score(folder: RunFolder, given: dict[str, Any] | None) -> dict[str, Any]:
    """This rank's share of the held-out pairs, or of the data that `given` names in Config's fields."""
    examples, notes = _tokenize(folder, given) if given else (examples_in(load_split(folder.data, "eval")[:]), [])
    examples = examples[collectives.rank() :: collectives.world_size()]

    def work(model: Any, name: str) -> list[dict[str, float]]:
        scorer, found = PlainScorer(model, model.device), []
        for index, example in enumerate(examples):
            say(f"scoring the {name} model, {index / len(examples):.0%}")
            found.append(_by_side(scorer, example))
        return found

    base, tuned = on_both(folder, work)
    base_scores, tuned_scores = ([score for one in side for score in one.values()] for side in (base, tuned))
    records = with_texts(as_records(examples, base_scores, tuned_scores), examples, result_chat(folder))
    return {"records": records, "notes": notes}


def _by_side(scorer: Scorer, example: Tokens) -> dict[str, float]:
    scores = dict(zip(example.sides, scorer([example])[:, 0].tolist(), strict=True))
    for side, total in scores.items():
        if not math.isfinite(total):
            raise RunError(
                f"Row {example.row}: the {side} answer's log-probability is {total}. The model overflows its "
                'precision, or training diverged. Train with `precision="fp32"` or a lower `learning_rate`.'
            )
    return scores


def _tokenize(folder: RunFolder, given: dict[str, Any]) -> tuple[list[Tokens], list[str]]:
    """With the run's template and length limit, and whatever the run's method was."""
    say("reading the data")
    trained, result = folder.config(), folder.result()
    kept = ("max_length", "overlong", "chat_template_kwargs")
    config = tokenizer_config(trained, **given, eval_fraction=0, **{name: getattr(trained, name) for name in kept})
    reader = ExampleReader(config.data, config.split, config.columns, config.max_samples, None)
    next(iter(reader))
    has_preferences = reader.layout.paired or reader.layout.shape == "labelled"
    config = config.replace(method=method_taking("labels" if has_preferences else "answers"))
    with tempfile.TemporaryDirectory(prefix="nbkit-") as scratch:
        report = prepare_data(config, result, result, context_of(folder), Path(scratch))
        rows = examples_in(load_split(Path(scratch), "train")[:])
    notes = list(report.warnings)
    if report.dropped:
        notes.append(f"Dropped {report.dropped_count:,}: {describe_drops(report.dropped)}.")
    if seen := _count_trained_on(folder, rows):
        notes.append(f"{seen:,} of these {len(rows):,} prompts were trained on, which flatters the tuned model.")
    return rows, notes


def _count_trained_on(folder: RunFolder, rows: list[Tokens]) -> int:
    train = load_split(folder.data, "train")
    batches = train.select_columns("prompt_ids").iter(1000) if train else ()
    known = {prompt_key(ids) for batch in batches for ids in batch["prompt_ids"]}
    return sum(prompt_key(row.prompt) in known for row in rows)
