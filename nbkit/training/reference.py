"""DPO's reference scores, without a second model. Each pair is scored once, and kept on disk for later epochs, resumed
runs and other runs that start from the same weights."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nbkit.data.example import Tokens
from nbkit.store.shared_cache import SharedCache
from nbkit.training.strategies.weights import Weights


class ScoreCache(SharedCache):
    """The scores of each example's answers, for one set of starting weights."""

    def __contains__(self, example: Tokens) -> bool:
        return _key(example) in self.known

    def get(self, examples: Sequence[Tokens]) -> torch.Tensor:
        """Answers by examples."""
        return torch.tensor([self.known[_key(example)] for example in examples], dtype=torch.float64).t()

    def add(self, examples: Sequence[Tokens], scores: torch.Tensor) -> None:
        self.put(dict(zip(map(_key, examples), scores.T.tolist(), strict=True)))


def _key(example: Tokens) -> str:
    return hashlib.blake2b(
        repr([*example.columns, *(picture.key for picture in example.images)]).encode(), digest_size=16
    ).hexdigest()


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
