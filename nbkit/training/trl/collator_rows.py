"""nbkit's tokens in the columns that each of TRL's collators reads. Both engines thus train on the same ids."""

from collections.abc import Callable, Iterator
from typing import Any

from datasets import Dataset

from nbkit.data.example import Tokens
from nbkit.data.tokenize.prepared import examples_in

IGNORED = -100
Row = dict[str, Any]
Converter = Callable[[Tokens], Iterator[Row]]


def trl_dataset(split: Dataset, convert: Converter, per_device: int, seed: int) -> Dataset:
    def batched(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = [row for example in examples_in(columns) for row in convert(example)]
        return {name: [row[name] for row in rows] for name in rows[0]}

    # In memory, since ranks would race to write the same cache file into the run folder.
    data = split.map(batched, batched=True, remove_columns=split.column_names, keep_in_memory=True)
    if convert is labelled:  # TRL takes KTO's rows in order
        data = data.shuffle(seed, keep_in_memory=True).map(
            _mismatch, batched=True, batch_size=per_device, keep_in_memory=True
        )
    return data


def paired(example: Tokens) -> Iterator[Row]:
    yield {"prompt_ids": example.prompt, **{f"{side}_ids": answer for side, answer in example.sides.items()}}


def paired_with_labels(example: Tokens) -> Iterator[Row]:
    prompt = example.prompt
    row = {"prompt_input_ids": prompt, "prompt_attention_mask": [1] * len(prompt)}
    for side, answer in example.sides.items():
        row[f"{side}_input_ids"] = prompt + answer
        row[f"{side}_attention_mask"] = [1] * (len(prompt) + len(answer))
        row[f"{side}_labels"] = [IGNORED] * len(prompt) + answer
    yield row


def single(example: Tokens) -> Iterator[Row]:
    prompt, answer = example.prompt, example.answers[0]
    labels = [IGNORED] * len(prompt) + answer
    for start, end in example.earlier:
        labels[start:end] = prompt[start:end]
    yield {"input_ids": prompt + answer, "labels": labels}


def labelled(example: Tokens) -> Iterator[Row]:
    for side, answer in example.sides.items():
        yield {"prompt_ids": example.prompt, "completion_ids": answer, "label": side == "chosen"}


def _mismatch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """KTO estimates its KL term from each prompt with another's answer."""
    answers = batch["completion_ids"]
    return {"KL_completion_ids": answers[-1:] + answers[:-1]}
