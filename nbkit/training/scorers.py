"""Scorers: examples in, each answer's log-probability out. The plain one is here, and the fast one in `packed/`."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nbkit.data.example import Tokens
from nbkit.training.vision import Vision

_MOST_LOGITS = 2**28  # 512 MiB in fp16; a longer answer is scored in several passes
_ROWS_IN_FP32 = 128


class Scorer(Protocol):
    def __call__(self, examples: Sequence[Tokens]) -> Tensor:
        """The sums over each answer's tokens, in fp64, as (answers, examples). The examples have as many answers."""


class PlainScorer:
    """Every sequence goes alone through the model's own forward pass, which is exact for any architecture."""

    def __init__(self, model: Any, device: torch.device, vision: Vision | None = None) -> None:
        self._model, self._device, self._vision = model, device, vision
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._can_skip = "logits_to_keep" in inspect.signature(base.forward).parameters
        self._most = max(_MOST_LOGITS // model.config.get_text_config().vocab_size, 1)

    def __call__(self, examples: Sequence[Tokens]) -> Tensor:
        return torch.stack([torch.stack([self._sum(one, ids) for ids in one.answers]) for one in examples], 1)

    def _sum(self, example: Tokens, answer: list[int]) -> Tensor:
        prompt = example.prompt
        ids = torch.tensor([prompt + answer], device=self._device)
        most = self._most if self._can_skip else len(answer)
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        for start in range(len(prompt), ids.shape[1], most):
            targets = ids[0, start : start + most]
            options = {"logits_to_keep": len(targets)} if self._can_skip else {}
            fed = ids[:, : start + len(targets) - 1]
            images = self._vision.inputs(fed, example.images) if self._vision else {}
            logits = self._model(input_ids=fed, use_cache=False, **options, **images).logits[0]
            parts = zip(logits[-len(targets) :].split(_ROWS_IN_FP32), targets.split(_ROWS_IN_FP32), strict=True)
            for some, wanted in parts:
                losses = cross_entropy(some.float(), wanted.to(some.device), reduction="none")
                total -= losses.double().sum().to(self._device)
        return total
