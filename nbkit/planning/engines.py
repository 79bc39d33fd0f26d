"""Which engine a config can run on. Whether the model can be packed is found out later, by a probe."""

from nbkit.config import Config

PACKED_LOSSES = ("sigmoid", "ipo", "hinge", "robust")

# The TrainingArguments that the packed loop honours.
PACKED_TRAINER_ARGS = frozenset(
    {
        "adam_beta1", "adam_beta2", "adam_epsilon", "eval_steps", "lr_scheduler_kwargs", "lr_scheduler_type",
        "max_grad_norm", "optim", "optim_args", "project", "report_to", "run_name", "warmup_steps", "weight_decay",
    }
)  # fmt: skip

# Arguments that nbkit sets itself, and the setting to use instead.
MANAGED_TRAINER_ARGS = {
    "learning_rate": "learning_rate", "num_train_epochs": "epochs", "max_steps": "max_steps", "seed": "seed",
    "per_device_train_batch_size": "batch_size", "gradient_accumulation_steps": "batch_size",
    "fp16": "precision", "bf16": "precision", "output_dir": "output_dir", "beta": "beta", "loss_type": "loss_type",
    "label_smoothing": "label_smoothing", "max_length": "max_length", "truncation_mode": "overlong",
    "save_steps": "save_steps", "save_strategy": "save_steps", "save_total_limit": "save_steps",
    "save_only_model": "save_steps", "gradient_checkpointing": "recompute", "activation_checkpointing": "recompute",
    "fsdp": "strategy", "deepspeed": "strategy", "push_to_hub": "mirror_repo", "packing": "engine",
    "precompute_ref_log_probs": "engine", "use_cpu": "num_processes",
}  # fmt: skip


def why_not_packed(config: Config) -> str | None:
    if config.method in ("kto", "sft"):
        return f"{config.method.upper()} runs on TRL's trainer"
    if config.loss_type not in PACKED_LOSSES:
        return f"only TRL has the {config.loss_type} loss"
    if others := sorted(config.trainer_args.keys() - PACKED_TRAINER_ARGS):
        return f"only TRL's trainer takes {', '.join(others)} from `trainer_args`"
    return None
