"""nbkit's tokens in the columns that each of TRL's collators reads. Both engines thus train on the same ids."""

from collections.abc import Iterator
from typing import Any

from datasets import Dataset

_IGNORED = -100

Row = dict[str, Any]


def trl_dataset(split: Dataset, method: str, per_device: int, seed: int) -> Dataset:
    if method == "dpo":
        return split.remove_columns("row")
    convert = {"sft": _sft, "kto": _kto}.get(method, _odds)

    def batched(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        pairs = zip(columns["prompt_ids"], columns["chosen_ids"], columns["rejected_ids"], strict=True)
        rows = [row for pair in pairs for row in convert(*pair)]
        return {name: [row[name] for row in rows] for name in rows[0]}

    # In memory, since ranks would race to write the same cache file into the run folder.
    data = split.map(batched, batched=True, remove_columns=split.column_names, keep_in_memory=True)
    if method == "kto":  # TRL takes KTO's rows in order
        data = data.shuffle(seed, keep_in_memory=True).map(
            _mismatch, batched=True, batch_size=per_device, keep_in_memory=True
        )
    return data


def _odds(prompt: list[int], chosen: list[int], rejected: list[int]) -> Iterator[Row]:
    """For ORPO and SimPO."""
    row = {"prompt_input_ids": prompt, "prompt_attention_mask": [1] * len(prompt)}
    for side, answer in (("chosen", chosen), ("rejected", rejected)):
        row[f"{side}_input_ids"] = prompt + answer
        row[f"{side}_attention_mask"] = [1] * (len(prompt) + len(answer))
        row[f"{side}_labels"] = [_IGNORED] * len(prompt) + answer
    yield row


def _sft(prompt: list[int], chosen: list[int], rejected: list[int]) -> Iterator[Row]:
    yield {"input_ids": prompt + chosen, "labels": [_IGNORED] * len(prompt) + chosen}


def _kto(prompt: list[int], chosen: list[int], rejected: list[int]) -> Iterator[Row]:
    for answer, label in ((chosen, True), (rejected, False)):
        if answer:
            yield {"prompt_ids": prompt, "completion_ids": answer, "label": label}


def _mismatch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """KTO estimates its KL term from each prompt with another's answer."""
    answers = batch["completion_ids"]
    return {"KL_completion_ids": answers[-1:] + answers[:-1]}
