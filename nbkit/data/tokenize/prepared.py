"""Reading prepared data: its splits, and their token counts without loading the tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nbkit.data.example import Example, Picture, Tokens

_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")


def load_split(into: Path, name: Literal["train", "eval"]) -> Any:
    """The tokenized pairs as a `datasets.Dataset`, or None if none were held out."""
    import datasets

    return datasets.load_from_disk(str(into / name)) if (into / name).is_dir() else None


def examples_in(rows: Mapping[str, list[Any]]) -> list[Tokens]:
    """From a slice of a split. The columns `earlier` and `images` are there only where they are needed."""
    examples = list(map(Example.of, *(rows[name] for name in (*_COLUMNS, "row"))))
    for at, spans in enumerate(rows.get("earlier", ())):
        examples[at] = replace(examples[at], earlier=tuple(map(tuple, spans)))
    for at, pictures in enumerate(rows.get("images", ())):
        examples[at] = replace(examples[at], images=tuple(Picture(**fields) for fields in pictures))
    return examples


def _splits(data: Path) -> list[Any]:
    return [split for name in ("train", "eval") if (split := load_split(data, name))]


def pictures_in(split: Any) -> list[list[Picture]]:
    column = split.data["images"].to_pylist() if "images" in split.column_names else [[]] * len(split)
    return [[Picture(**fields) for fields in listed] for listed in column]


def all_pictures(data: Path) -> list[list[Picture]]:
    """Each pair's, in the order of `all_lengths`."""
    return [pictures for split in _splits(data) for pictures in pictures_in(split)]


def pictured_examples(data: Path) -> Iterator[Tokens]:
    """The first few that have an image."""
    batches = (rows for split in _splits(data) if "images" in split.column_names for rows in split.iter(64))
    return islice((example for rows in batches for example in examples_in(rows) if example.images), 64)


def held_out_examples(data: Path) -> list[Tokens]:
    return examples_in(split[:]) if (split := load_split(data, "eval")) else []


def part_lengths(split: Any) -> np.ndarray:
    """Three rows (prompt, chosen, rejected) with a column for each pair."""
    import pyarrow.compute as pc

    return np.array([pc.list_value_length(split.data[name]).to_numpy() for name in _COLUMNS])


def all_lengths(data: Path) -> np.ndarray:
    """`part_lengths` of the training and the held-out pairs together. Scored earlier turns count as chosen."""
    splits = _splits(data)
    lengths = np.hstack([part_lengths(split) for split in splits])
    if all("earlier" in split.column_names for split in splits):
        turns = (spans for split in splits for spans in split.data["earlier"].to_pylist())
        lengths += np.outer([-1, 1, 0], [sum(end - start for start, end in spans) for spans in turns])
    return lengths


def sequence_lengths(data: Path) -> np.ndarray:
    """Each pair's prompt plus its longer answer, which is what `max_length` limits."""
    prompt, chosen, rejected = all_lengths(data)
    return prompt + np.maximum(chosen, rejected)


def largest_id(data: Path) -> int:
    import pyarrow.compute as pc

    return max(pc.max(pc.list_flatten(split.data[name])).as_py() or 0 for split in _splits(data) for name in _COLUMNS)
