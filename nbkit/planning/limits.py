"""What cannot be packed or sharded, and why. It needs no weights, so a run is refused before they are downloaded."""

import importlib.util
from typing import Any

from nbkit.config import Config, method_of
from nbkit.errors import field_error
from nbkit.model.adapters import PLAIN_STARTS
from nbkit.model.loading import stored_quantization
from nbkit.model.locating import ModelFiles
from nbkit.settings import Settings
from nbkit.system.files import read_json

PACKED_LOSSES = ("sigmoid", "ipo", "hinge", "robust")

# The TrainingArguments that the packed loop honours.
PACKED_TRAINER_ARGS = frozenset(
    {
        "adam_beta1", "adam_beta2", "adam_epsilon", "eval_steps", "lr_scheduler_kwargs", "lr_scheduler_type",
        "max_grad_norm", "optim", "optim_args", "project", "report_to", "run_name", "warmup_steps", "weight_decay",
    }
)  # fmt: skip

# Optimisers that update each value from its own history alone, so that a part of a weight behaves as the whole would.
_TORCH_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_BNB_OPTIMIZERS = (
    "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit",
    "lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit",
)  # fmt: skip
_OPTIMIZERS = {"fsdp": _TORCH_OPTIMIZERS + _BNB_OPTIMIZERS, "zero3": _TORCH_OPTIMIZERS}

# PEFT reads or copies the base weights to set these up, and no rank has them.
_ADAPTER_OPTIONS = ("use_dora", "modules_to_save", "trainable_token_indices", "target_parameters", "layer_replication")


def why_not_packed(config: Config) -> str | None:
    if not method_of(config).loss:
        return f"{method_of(config).title} runs on TRL's trainer"
    if config.loss_type not in PACKED_LOSSES:
        return f"only TRL has the {config.loss_type} loss"
    if others := sorted(config.trainer_args.keys() - PACKED_TRAINER_ARGS):
        return f"only TRL's trainer takes {', '.join(others)} from `trainer_args`"
    return None


def check_shardable(config: Config, settings: Settings, files: ModelFiles) -> None:
    if settings.strategy != "ddp" and (reason := _why_not(config, settings, files)):
        problem = f"cannot be {settings.strategy} here: {reason}."
        raise field_error("strategy", problem)


def _why_not(config: Config, settings: Settings, files: ModelFiles) -> str | None:
    strategy, use_ddp = settings.strategy, '`strategy="ddp"`'
    if settings.num_processes < 2:
        return f"one process has no other to share the weights with. Use more, or {use_ddp}"
    if settings.engine != "packed":
        return f"only the packed engine shards, and {why_not_packed(config) or 'this is the trl one'}. Use {use_ddp}"
    stored = stored_quantization(read_json(files.model / "config.json"))
    if stored and not (stored.get("load_in_4bit") or stored.get("load_in_8bit")):
        return f"the model's {stored.get('quant_method')} weights cannot be split. Use its unquantised original"
    if settings.quantization == "8bit" or stored.get("load_in_8bit"):
        return f"8-bit layers keep their own copy of each weight. Use 4-bit or unquantised weights, or {use_ddp}"
    if strategy == "zero3" and (settings.quantization == "4bit" or stored):
        return 'DeepSpeed does not split 4-bit weights. Use `strategy="fsdp"`, or unquantised weights'
    optimizer = config.trainer_args.get("optim", "adamw_torch")
    if optimizer not in _OPTIMIZERS[strategy]:
        return f"the {optimizer} optimiser cannot work on shards. Use {', '.join(_OPTIMIZERS[strategy])}, or {use_ddp}"
    if files.adapter and (feature := _needs_base_weights(read_json(files.adapter / "adapter_config.json"))):
        return (
            f"the adapter uses {feature}, and only plain LoRA is continued on shards. Merge it first, or use {use_ddp}"
        )
    if strategy == "zero3" and not importlib.util.find_spec("deepspeed"):
        return 'DeepSpeed is not installed. Install it (`pip install deepspeed`), or use `strategy="fsdp"`'
    return None


def _needs_base_weights(adapter: dict[str, Any]) -> str | None:
    if adapter.get("peft_type") != "LORA":
        return str(adapter.get("peft_type"))
    if (start := adapter.get("init_lora_weights", True)) not in PLAIN_STARTS:
        return f"{start} initialisation"
    return next((option for option in _ADAPTER_OPTIONS if adapter.get(option)), None)
