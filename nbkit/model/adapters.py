"""Choosing what is trained: a new LoRA adapter, an earlier one, or every weight of the text decoder."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from nbkit.config import Config, resolved
from nbkit.errors import ConfigError, field_error
from nbkit.model.loading import text_decoder

PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the `init_lora_weights` that leave the base as it is


def make_trainable(model: PreTrainedModel, config: Config, adapter: Path | None) -> Any:
    torch.manual_seed(config.seed)  # every rank must start from the same adapter
    if not config.lora_r:
        model.requires_grad_(False)
        for part in (text_decoder(model), model.get_output_embeddings()):
            part.requires_grad_(True)
        return model
    if adapter:
        tuned = PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device=str(model.device))
        if tuned.active_peft_config.is_prompt_learning:
            raise ConfigError(f"{adapter} is a prompt-tuning adapter, which cannot be continued. Give a LoRA one.")
    else:
        tuned = get_peft_model(model, lora_config(model, config))
    for parameter in trainable(tuned).values():
        parameter.data = parameter.data.float()  # fp16 gradients cannot be unscaled
    return tuned


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def lora_config(model: PreTrainedModel, config: Config) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_r,
        lora_alpha=resolved(config).lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=_targets(model, config.target_modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def _targets(model: PreTrainedModel, wanted: str | list[str]) -> str | list[str]:
    decoder = text_decoder(model)
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    linear = [
        name for name, module in decoder.named_modules(prefix=prefix) if isinstance(module, torch.nn.Linear | Conv1D)
    ]
    kinds = sorted({name.rpartition(".")[2] for name in linear})
    if wanted == "all-linear":
        targets = kinds
    else:
        targets = list(wanted)
        for target in targets:
            _check_target(model, target, linear, kinds)
    if model.config.get_text_config() is model.config:
        return targets
    # A vision tower has layers of the same names.
    return rf"{re.escape(prefix)}\.(.*\.)?({'|'.join(map(re.escape, targets))})"


def _check_target(model: PreTrainedModel, target: str, linear: list[str], kinds: list[str]) -> None:
    if any(f".{name}".endswith(f".{target}") for name in linear):
        return
    named = [module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")]
    if any(module is model.get_output_embeddings() or isinstance(module, torch.nn.Embedding) for module in named):
        problem = (
            f"names {target}, the model's head or an embedding. Those often share their weights, so an adapter on one "
            "cannot be merged, and TRL's trainers skip it. Remove it, or tune every weight with `lora_r=0`."
        )
    else:
        problem = f"names {target}, which is not a linear layer of this model. Choose from {', '.join(kinds)}."
    raise field_error("target_modules", problem)
