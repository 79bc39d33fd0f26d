"""The optimiser and the schedule that TrainingArguments describe."""

from typing import Any

import torch
from transformers import Trainer, get_scheduler

from nbkit.errors import ConfigError
from nbkit.model.adapters import trainable


def build_optimizer(model: Any, arguments: Any) -> torch.optim.Optimizer:
    kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    if options.keys() & {"params", "model", "optimizer_dict"} or "schedule_free" in arguments.optim:
        raise ConfigError(f'The {arguments.optim.value} optimiser needs Trainer\'s own loop. Set `engine="trl"`.')
    parameters = trainable(model).values()
    groups = [  # as in Trainer, biases and norms do not decay
        {"params": [p for p in parameters if _ndim(p) > 1], "weight_decay": arguments.weight_decay},
        {"params": [p for p in parameters if _ndim(p) <= 1], "weight_decay": 0.0},
    ]
    return kind([group for group in groups if group["params"]], **options)


def _ndim(parameter: torch.Tensor) -> int:
    return len(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 leaves a weight empty between its uses


def build_schedule(optimizer: torch.optim.Optimizer, arguments: Any) -> torch.optim.lr_scheduler.LambdaLR:
    schedule = get_scheduler(
        arguments.lr_scheduler_type,
        optimizer,
        num_warmup_steps=arguments.get_warmup_steps(arguments.max_steps),
        num_training_steps=arguments.max_steps,
        scheduler_specific_kwargs=arguments.lr_scheduler_kwargs,
    )
    if not isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
        raise ConfigError(f'The {arguments.lr_scheduler_type.value} schedule follows a metric. Set `engine="trl"`.')
    return schedule


def set_learning_rate(schedule: torch.optim.lr_scheduler.LambdaLR, steps_done: int) -> float:
    """The rate is a function of the step, so there is no schedule state to save or to get out of step."""
    for group, base, factor in zip(
        schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True
    ):
        group["lr"] = base * factor(steps_done)
    return float(schedule.optimizer.param_groups[0]["lr"])
