"""The token counts of prepared data, read without loading the tokens."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from nbkit.data.prepare import load_split


def part_lengths(split: Any) -> np.ndarray:
    """Three rows (prompt, chosen, rejected) with a column for each pair."""
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    return np.array([pc.list_value_length(split.data[name]).to_numpy() for name in columns])


def all_lengths(data: Path) -> np.ndarray:
    """`part_lengths` of the training and the held-out pairs together."""
    return np.hstack([part_lengths(split) for name in ("train", "eval") if (split := load_split(data, name))])


def sequence_lengths(data: Path) -> np.ndarray:
    """Each pair's prompt plus its longer answer, which is what `max_length` limits."""
    prompt, chosen, rejected = all_lengths(data)
    lengths: np.ndarray = prompt + np.maximum(chosen, rejected)
    return lengths
