"""Each method's loss, as a pure function of log-probabilities. Values and metric names follow TRL."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nbkit.config import Config

_ALMOST_CERTAIN = -1e-7  # a log-probability of 0 has infinite odds


class Scores(NamedTuple):
    """Each is (chosen, rejected) by pairs."""

    sums: Tensor  # of the answer's log-probabilities
    lengths: Tensor
    reference: Tensor  # the same sums before training; the policy's own for a method without a reference


class Loss(NamedTuple):
    """For each pair. `logps` and `rewards` are shaped like the scores, and are only reported."""

    values: Tensor
    logps: Tensor
    rewards: Tensor
    metrics: dict[str, Tensor] | None = None


def dpo(scores: Scores, beta: float, config: Config) -> Loss:
    ratios, smoothing = scores.sums - scores.reference, config.label_smoothing
    margin = beta * (ratios[0] - ratios[1])
    if config.loss_type == "ipo":
        chosen, rejected = ratios / scores.lengths
        values = (chosen - rejected - 1 / (2 * beta)) ** 2
    elif config.loss_type == "hinge":
        values = torch.relu(1 - margin)
    elif config.loss_type == "robust":
        values = (smoothing * logsigmoid(-margin) - (1 - smoothing) * logsigmoid(margin)) / (1 - 2 * smoothing)
    else:
        values = _smoothed_logistic(margin, smoothing)
    return Loss(values, scores.sums, beta * ratios)


def orpo(scores: Scores, beta: float, config: Config) -> Loss:
    logps = scores.sums / scores.lengths
    odds = _log_odds(logps[0]) - _log_odds(logps[1])
    metrics = {"log_odds_ratio": logsigmoid(odds), "log_odds_chosen": odds}
    return Loss(-beta * logsigmoid(odds), logps, beta * logps, metrics)


def simpo(scores: Scores, beta: float, config: Config) -> Loss:
    logps = scores.sums / scores.lengths
    rewards = beta * logps
    margin = rewards[0] - rewards[1] - config.simpo_gamma
    return Loss(_smoothed_logistic(margin, config.label_smoothing), logps, rewards)


def _smoothed_logistic(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def _log_odds(mean_logps: Tensor) -> Tensor:
    logps = mean_logps.clamp(max=_ALMOST_CERTAIN)
    return logps - torch.log(-torch.expm1(logps))
