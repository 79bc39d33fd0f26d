"""The losses, as pure functions of log-probabilities. Values and metric names follow TRL."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nbkit import defaults
from nbkit.config import Config
from nbkit.training.packed.packing import Pair

_ALMOST_CERTAIN = -1e-7  # a log-probability of 0 has infinite odds


def smoothed_logistic(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def dpo_loss(ratios: Tensor, lengths: Tensor, kind: str, beta: float, smoothing: float) -> Tensor:
    """`ratios` and `lengths` are (chosen, rejected) by pairs; a ratio is the policy's log-probability less the
    reference's."""
    if kind == "ipo":
        chosen, rejected = ratios / lengths
        return (chosen - rejected - 1 / (2 * beta)) ** 2
    margin = beta * (ratios[0] - ratios[1])
    if kind == "hinge":
        return torch.relu(1 - margin)
    if kind == "robust":
        return (smoothing * logsigmoid(-margin) - (1 - smoothing) * logsigmoid(margin)) / (1 - 2 * smoothing)
    return smoothed_logistic(margin, smoothing)


def log_odds(mean_logps: Tensor) -> Tensor:
    logps = mean_logps.clamp(max=_ALMOST_CERTAIN)
    return logps - torch.log(-torch.expm1(logps))


@dataclass(frozen=True)
class Totals:
    """What a whole optimiser step is averaged over, so that its split into ranks and micro-batches changes nothing."""

    pairs: int
    likelihood_tokens: int


class Objective:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.beta = defaults.beta(config)
        self.needs_reference = config.method == "dpo"
        self.scores_prompts = config.method == "orpo"  # its likelihood term covers the prompt too
        self.likelihood_weight = 1.0 if config.method == "orpo" else config.sft_weight
        empty = torch.zeros(3, 0)
        self.metric_names = list(self.terms(empty, empty, empty[:2], Totals(1, 1)))

    def totals(self, pairs: Sequence[Pair]) -> Totals:
        prompts = sum(len(pair.prompt) - 1 for pair in pairs) if self.scores_prompts else 0
        return Totals(len(pairs), prompts + sum(len(pair.chosen) for pair in pairs))

    def terms(self, sums: Tensor, lengths: Tensor, reference: Tensor | None, totals: Totals) -> dict[str, Tensor]:
        """These pairs' share of the step's loss and metrics. `sums` and `lengths` are laid out as in `Pack`."""
        config, extra = self.config, {}
        if config.method == "dpo":
            assert reference is not None
            logps = sums[:2]
            rewards = self.beta * (logps - reference)
            losses = dpo_loss(logps - reference, lengths[:2], config.loss_type, self.beta, config.label_smoothing)
        else:
            logps = sums[:2] / lengths[:2]
            rewards = self.beta * logps
            if config.method == "simpo":
                losses = smoothed_logistic(rewards[0] - rewards[1] - config.simpo_gamma, config.label_smoothing)
            else:
                odds = log_odds(logps[0]) - log_odds(logps[1])
                losses = -self.beta * logsigmoid(odds)
                extra = {"log_odds_ratio": logsigmoid(odds), "log_odds_chosen": odds}
        per_pair = {
            "loss": losses,
            "rewards/chosen": rewards[0],
            "rewards/rejected": rewards[1],
            "rewards/margins": rewards[0] - rewards[1],
            "rewards/accuracies": (rewards[0] > rewards[1]).to(sums.dtype),
            "logps/chosen": logps[0],
            "logps/rejected": logps[1],
            **extra,
        }
        terms = {name: values.sum() / totals.pairs for name, values in per_pair.items()}
        if self.likelihood_weight:
            terms["nll_loss"] = -(sums[0] + sums[2]).sum() / totals.likelihood_tokens
            terms["loss"] = terms["loss"] + self.likelihood_weight * terms["nll_loss"]
        return terms
