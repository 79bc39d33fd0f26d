"""Scorers: examples in, each answer's log-probability out. The plain one is here, and the fast one in `packed/`."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nbkit.data.example import Tokens

_MOST_LOGITS = 2**28  # 512 MiB in fp16; a longer answer is scored in several passes
_ROWS_IN_FP32 = 128


class Scorer(Protocol):
    def __call__(self, examples: Sequence[Tokens]) -> Tensor:
        """The sums over each answer's tokens, in fp64, as (answers, examples). The examples have as many answers."""


class PlainScorer:
    """Every sequence goes alone through the model's own forward pass, which is exact for any architecture."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._can_skip = "logits_to_keep" in inspect.signature(base.forward).parameters
        self._most = max(_MOST_LOGITS // model.config.get_text_config().vocab_size, 1)

    def __call__(self, examples: Sequence[Tokens]) -> Tensor:
        return torch.stack([torch.stack([self._sum(one.prompt, ids) for ids in one.answers]) for one in examples], 1)

    def _sum(self, prompt: list[int], answer: list[int]) -> Tensor:
        ids = torch.tensor([prompt + answer], device=self._device)
        most = self._most if self._can_skip else len(answer)
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for start in range(len(prompt), ids.shape[1], most):
            targets = ids[0, start : start + most]
            options = {"logits_to_keep": len(targets)} if self._can_skip else {}
            logits = self._model(input_ids=ids[:, : start + len(targets) - 1], use_cache=False, **options).logits[0]
            parts = zip(logits[-len(targets) :].split(_ROWS_IN_FP32), targets.split(_ROWS_IN_FP32), strict=True)
            for some, wanted in parts:
                losses = cross_entropy(some.float(), wanted.to(some.device), reduction="none")
                total -= losses.double().sum().to(self._device)
        return total
