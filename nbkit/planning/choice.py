"""Resolving every "auto" setting."""

from typing import Any

from nbkit.config import Config
from nbkit.errors import ConfigError
from nbkit.hardware.gpus import Gpu
from nbkit.planning.engines import why_not_packed
from nbkit.planning.settings import Settings


def choose(config: Config, model_config: Any, gpus: list[Gpu], ranks: int) -> Settings:
    reason = why_not_packed(config)
    if reason and config.engine == "packed":
        raise ConfigError(f'`engine="packed"` cannot run this: {reason}. Use `engine="auto"`.')
    precision = config.precision
    if precision == "auto":
        precision = "fp32" if not gpus else "bf16" if all((gpu.capability or (0,))[0] >= 8 for gpu in gpus) else "fp16"
    stored = getattr(model_config, "quantization_config", None) or {}
    quantization = config.quantization
    if quantization == "auto":
        quantization = "4bit" if stored.get("load_in_4bit") else "8bit" if stored.get("load_in_8bit") else "none"
    layers = model_config.get_text_config().num_hidden_layers
    recompute = {"auto": layers if gpus else 0, "all": layers, "offload": layers}.get(str(config.recompute))
    return Settings(
        engine="trl" if reason or config.engine == "trl" else "packed",
        strategy="ddp" if config.strategy == "auto" else config.strategy,
        quantization=quantization,
        precision=precision,
        num_processes=ranks,
        token_budget=2048 if config.token_budget == "auto" else config.token_budget,
        layers=layers,
        recompute=int(config.recompute) if recompute is None else recompute,
        offload=config.recompute == "offload",
        probe=bool(gpus),
    )
