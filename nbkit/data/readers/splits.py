"""Which split of a source is meant, and which slice of it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from nbkit.errors import DataError

_PART = re.compile(r"\s*([\w.-]*)\s*(?:\[\s*(-?\d+%?)?\s*:\s*(-?\d+%?)?\s*\])?\s*")
HELD_OUT_NAMES = ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing")  # the fittest first
TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(rf"(?<![a-z])({'|'.join(HELD_OUT_NAMES)})(?![a-z])")


class Slice(NamedTuple):
    name: str | None
    start: str | None
    stop: str | None

    @property
    def needs_total(self) -> bool:
        return any(end and (end.startswith("-") or end.endswith("%")) for end in (self.start, self.stop))

    def bounds(self, total: int) -> tuple[int, int | None]:
        def position(end: str) -> int:
            number = round(int(end[:-1]) * total / 100) if end.endswith("%") else int(end)
            return max(0, total + number) if end.startswith("-") else number

        return position(self.start) if self.start else 0, position(self.stop) if self.stop else None


def parse_split(split: str | None) -> list[Slice]:
    """The parts of a split in the notation of `datasets`: train, train[:2000], train[10%:]+test."""
    parts = [_PART.fullmatch(part) for part in ("" if split is None else str(split)).split("+")]
    if not all(parts):
        raise DataError(f"Cannot read the split {split!r}. Write it like train, train[:2000] or train[:10%].")
    return [Slice(part[1] or None, part[2], part[3]) for part in parts if part]


def choose_split(wanted: str | None, names: Collection[str], source: str) -> str:
    listed = ", ".join(names)
    if wanted in names:
        return str(wanted)
    if wanted not in (None, "train"):
        raise DataError(f"There is no split `{wanted}` in {source}. Set `split` to one of: {listed}.")
    training = [name for name in names if "train" in name.lower()]
    preferences = [name for name in training if re.search("pref|dpo", name)]
    for candidates in (["train"] if "train" in names else [], preferences, training, [] if wanted else list(names)):
        if len(candidates) == 1:
            return candidates[0]
    raise DataError(f"It is not clear which split of {source} to train on. Set `split` to one of: {listed}.")


def split_of(name: str) -> str | None:
    """The split that a file's or folder's name announces: train_prefs for train_prefs-00000-of-00002."""
    stem = re.sub(r"-\d+-of-\d+.*|[-_.]?\d+$", "", name.lower())
    if TRAINING.search(stem):
        return stem if re.fullmatch(r"train_(prefs|sft|gen)", stem) else "train"
    held_out = _HELD_OUT.search(stem)
    return held_out and (stem if re.fullmatch(r"test_(prefs|sft|gen)", stem) else held_out[1])
