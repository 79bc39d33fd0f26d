"""DPO's reference scores, without a second model. Each pair is scored once, and kept on disk for later epochs, resumed
runs and other runs that start from the same weights."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from nbkit.data.example import Tokens
from nbkit.store.event_log import Tail
from nbkit.training.strategies.weights import Weights


class ScoreCache:
    """The scores of each example's answers, for one set of starting weights."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = folder / f"{uuid.uuid4().hex}.jsonl"  # a file for each writer, so that none needs a lock
        self._tails: dict[Path, Tail] = {}
        self._scores: dict[str, list[float]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what other processes have added."""
        for path in sorted(self._folder.glob("*.jsonl")):
            for found in self._tails.setdefault(path, Tail(path)).records():
                self._merge(found)

    def _merge(self, found: dict[str, list[float]]) -> None:
        for key, scores in found.items():
            self._scores.setdefault(key, scores)

    def __contains__(self, example: Tokens) -> bool:
        return _key(example) in self._scores

    def get(self, examples: Sequence[Tokens]) -> torch.Tensor:
        """Answers by examples."""
        return torch.tensor([self._scores[_key(example)] for example in examples], dtype=torch.float64).t()

    def add(self, examples: Sequence[Tokens], scores: torch.Tensor) -> None:
        given = zip(map(_key, examples), scores.T.tolist(), strict=True)
        found = {key: values for key, values in given if key not in self._scores}
        if not found:
            return
        self._merge(found)
        with contextlib.suppress(OSError), self._own.open("a") as file:  # the scores can always be computed again
            file.write(json.dumps(found) + "\n")


def _key(example: Tokens) -> str:
    return hashlib.blake2b(repr(list(example.columns)).encode(), digest_size=16).hexdigest()


class StartingWeights:
    """Puts a LoRA model back as it was before training, for as long as a block lasts. Make it before any update."""

    def __init__(self, model: Any, continued: Weights | None) -> None:
        """`continued` holds the adapter, if it is an earlier one."""
        self._model, self._continued = model, continued
        self._saved = [part.clone() for part in continued.local_weights()] if continued else []
        # Kept at hand, since the weights must be put back even when memory has run out.
        self._spare = torch.empty_like(max(self._saved, key=torch.numel, default=torch.empty(0))).flatten()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        if not self._continued:
            with self._model.disable_adapter():
                yield
            return
        self._swap(self._continued)
        try:
            yield
        finally:
            self._swap(self._continued)

    def _swap(self, weights: Weights) -> None:
        """In place, because a sharding library keeps its own view of each weight."""
        for part, other in zip(weights.local_weights(), self._saved, strict=True):
            held = self._spare[: part.numel()].view_as(part).copy_(part)
            part.copy_(other)
            other.copy_(held)
