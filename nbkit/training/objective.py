"""From a micro-batch's scores to its share of a step's loss and metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nbkit.config import Config, method_of, resolved
from nbkit.data.example import Tokens
from nbkit.training.packed import losses


class Totals(NamedTuple):
    """What a whole optimiser step is averaged over, so that its split into ranks and micro-batches changes nothing."""

    examples: int
    likelihood_tokens: int


class Objective:
    def __init__(self, config: Config) -> None:
        self._config, self.method = resolved(config), method_of(config)
        self._loss = getattr(losses, str(self.method.loss))
        self.metric_names = list(self.terms([], torch.zeros(3, 0), None, Totals(1, 1)))

    def totals(self, examples: Sequence[Tokens]) -> Totals:
        prompts = sum(len(example.prompt) - 1 for example in examples) if self.method.scores_prompt else 0
        return Totals(len(examples), prompts + sum(len(example.answers[0]) for example in examples))

    def terms(
        self, batch: Sequence[Tokens], sums: Tensor, reference: Tensor | None, totals: Totals
    ) -> dict[str, Tensor]:
        """`sums` is the scorer's result for `batch`."""
        lengths = torch.tensor([[len(example.answers[side]) for example in batch] for side in (0, 1)])
        lengths = lengths.to(sums.device, non_blocking=True)
        scores = losses.Scores(sums[:2], lengths, sums[:2] if reference is None else reference)
        values, logps, rewards, metrics = self._loss(scores, self._config.beta, self._config)
        each = {
            "loss": values,
            "rewards/chosen": rewards[0],
            "rewards/rejected": rewards[1],
            "rewards/margins": rewards[0] - rewards[1],
            "rewards/accuracies": (rewards[0] > rewards[1]).to(sums.dtype),
            "logps/chosen": logps[0],
            "logps/rejected": logps[1],
            **(metrics or {}),
        }
        terms = {name: values.sum() / totals.examples for name, values in each.items()}
        if weight := self.method.likelihood + self._config.sft_weight:
            likelihood = sums[0] + sums[-1] if self.method.scores_prompt else sums[0]
            terms["nll_loss"] = -likelihood.sum() / totals.likelihood_tokens
            terms["loss"] = terms["loss"] + weight * terms["nll_loss"]
        return terms
