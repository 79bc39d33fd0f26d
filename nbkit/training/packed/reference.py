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

from nbkit.runs.events import Tail
from nbkit.training.adapters import trainable
from nbkit.training.packed.packing import Pair


class ScoreCache:
    """The chosen and rejected score of each pair, for one set of starting weights."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = folder / f"{uuid.uuid4().hex}.jsonl"  # a file for each writer, so that none needs a lock
        self._tails: dict[Path, Tail] = {}
        self._scores: dict[str, list[float]] = {}

    def refresh(self) -> None:
        """Take in what other processes have added."""
        for path in sorted(self._folder.glob("*.jsonl")):
            for found in self._tails.setdefault(path, Tail(path)).records():
                self._merge(found)

    def _merge(self, found: dict[str, list[float]]) -> None:
        for key, scores in found.items():
            self._scores.setdefault(key, scores)

    def __contains__(self, pair: Pair) -> bool:
        return _key(pair) in self._scores

    def get(self, pairs: Sequence[Pair]) -> torch.Tensor:
        """(chosen, rejected) by pairs."""
        return torch.tensor([self._scores[_key(pair)] for pair in pairs], dtype=torch.float64).T

    def add(self, pairs: Sequence[Pair], scores: torch.Tensor) -> None:
        found = dict(zip(map(_key, pairs), scores.T.tolist(), strict=True))
        self._merge(found)
        with contextlib.suppress(OSError), self._own.open("a") as file:  # the scores can always be computed again
            file.write(json.dumps(found) + "\n")


def _key(pair: Pair) -> str:
    return hashlib.blake2b(repr([list(part) for part in pair]).encode(), digest_size=16).hexdigest()


class StartingWeights:
    """Puts a LoRA model back as it was before training, for as long as a block lasts. Make it before any update."""

    def __init__(self, model: Any, continues_adapter: bool) -> None:
        self._model = model
        self._saved = [(p, p.detach().clone()) for p in trainable(model).values()] if continues_adapter else None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        if self._saved is None:
            with self._model.disable_adapter():
                yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, other in self._saved or ():
            parameter.data, other.data = other.data, parameter.data
