"""The log-probability of each answer before and after training.

Every sequence goes alone through the model's own forward pass, with no padding or packing, which is exact for any
architecture.
"""

import hashlib
import inspect
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from nbkit.data.messages import message
from nbkit.data.prepare import load_split, prepare_data
from nbkit.data.reader import PairReader
from nbkit.data.report import describe_drops
from nbkit.data.templates import QUESTION, load_chat
from nbkit.errors import RunError
from nbkit.runs.folder import RunFolder
from nbkit.training import collectives
from nbkit.training.afterwards.sides import context_of, on_both, say, tokenizer_config

_MOST_LOGITS = 2**28  # 512 MiB in fp16; a longer answer is scored in several passes
_ROWS_IN_FP32 = 128
_SIDES = ("chosen", "rejected")

Row = dict[str, Any]


def score(folder: RunFolder, given: dict[str, Any] | None) -> dict[str, Any]:
    """This rank's share of the held-out pairs, or of the data that `given` names in Config's fields."""
    rows, notes = _tokenize(folder, given) if given else (list(load_split(folder.data, "eval") or ()), [])
    rows = rows[collectives.rank() :: collectives.world_size()]

    def work(model: Any, name: str) -> list[dict[str, float]]:
        found = []
        for index, row in enumerate(rows):
            say(f"scoring the {name} model, {index / len(rows):.0%}")
            found.append({side: _log_probability(model, row, side) for side in _SIDES if row[f"{side}_ids"]})
        return found

    base, tuned = on_both(folder, work)
    texts = _reader(folder)
    records = [
        {
            "row": row["row"],
            "group": _prompt_key(row["prompt_ids"]),
            "text": texts(row),
            "tokens": {side: len(row[f"{side}_ids"]) for side in before},
            "base": before,
            "tuned": after,
        }
        for row, before, after in zip(rows, base, tuned, strict=True)
    ]
    return {"records": records, "notes": notes}


def _reader(folder: RunFolder) -> Callable[[Row], dict[str, str]]:
    """Turns a row back into text, without what the template puts around every prompt."""
    chat = load_chat(tokenizer_config(folder.config()), folder.result(), folder.result())

    def decode(ids: list[int]) -> str:
        return chat.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    (question,) = chat.encode([chat.render([message("user", QUESTION)], open_answer=True)])
    opening, _, cue = decode(question).partition(QUESTION)
    return lambda row: {
        "prompt": decode(row["prompt_ids"]).removeprefix(opening).removesuffix(cue).strip(),
        **{side: decode(row[f"{side}_ids"]).strip() for side in _SIDES},
    }


def _log_probability(model: Any, row: Row, side: str) -> float:
    prompt, answer = row["prompt_ids"], row[f"{side}_ids"]
    ids = torch.tensor([prompt + answer], device=model.device)
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    can_skip = "logits_to_keep" in inspect.signature(plain.forward).parameters
    most = max(_MOST_LOGITS // model.config.get_text_config().vocab_size, 1) if can_skip else len(answer)
    total = 0.0
    for start in range(len(prompt), ids.shape[1], most):
        targets = ids[0, start : start + most]
        options = {"logits_to_keep": len(targets)} if can_skip else {}
        logits = model(input_ids=ids[:, : start + len(targets) - 1], use_cache=False, **options).logits[0]
        parts = zip(logits[-len(targets) :].split(_ROWS_IN_FP32), targets.split(_ROWS_IN_FP32), strict=True)
        for some, wanted in parts:
            total -= cross_entropy(some.float(), wanted.to(some.device), reduction="none").double().sum().item()
    if not math.isfinite(total):
        raise RunError(
            f"Row {row['row']}: the {side} answer's log-probability is {total}. The model overflows its precision, or "
            'training diverged. Train with `precision="fp32"` or a lower `learning_rate`.'
        )
    return total


def _tokenize(folder: RunFolder, given: dict[str, Any]) -> tuple[list[Row], list[str]]:
    """With the run's template and length limit, and whatever the run's method was."""
    say("reading the data")
    trained, result = folder.config(), folder.result()
    config = tokenizer_config(
        trained, **given, eval_fraction=0, max_length=trained.max_length, overlong=trained.overlong
    )
    reader = PairReader(config.data, config.split, config.columns, config.max_samples, None)
    next(iter(reader))
    has_preferences = reader.layout.paired or reader.layout.shape == "labelled"
    config = config.replace(method="kto" if has_preferences else "sft")  # KTO takes pairs as well as labels
    with tempfile.TemporaryDirectory(prefix="nbkit-") as scratch:
        report = prepare_data(config, result, result, context_of(folder), Path(scratch))
        rows = list(load_split(Path(scratch), "train") or ())
    notes = list(report.warnings)
    if report.dropped:
        notes.append(f"Dropped {report.dropped_count:,}: {describe_drops(report.dropped)}.")
    if seen := _count_trained_on(folder, rows):
        notes.append(f"{seen:,} of these {len(rows):,} prompts were trained on, which flatters the tuned model.")
    return rows, notes


def _count_trained_on(folder: RunFolder, rows: list[Row]) -> int:
    train = load_split(folder.data, "train")
    batches = train.select_columns("prompt_ids").iter(1000) if train else ()
    known = {_prompt_key(ids) for batch in batches for ids in batch["prompt_ids"]}
    return sum(_prompt_key(row["prompt_ids"]) in known for row in rows)


def _prompt_key(ids: list[int]) -> str:
    return hashlib.blake2b(repr(ids).encode(), digest_size=8).hexdigest()
