"""The values behind those "auto" settings that depend on the config alone, and what a first try trains on."""

from pathlib import Path

from nbkit.config import Config

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written and model-labelled: a plain answer beats a padded or a dismissive one.
DEMO_DATA = str(Path(__file__).with_name("demo.jsonl"))

# LoRA needs ten times or more the rate that papers give for tuning every weight.
_LORA_RATES = {"orpo": 1e-4, "dpo": 5e-5, "simpo": 5e-5, "kto": 5e-5, "sft": 2e-4}
_FULL_RATES = {"orpo": 8e-6, "dpo": 1e-6, "simpo": 1e-6, "kto": 1e-6, "sft": 2e-5}


def learning_rate(config: Config) -> float:
    rates = _LORA_RATES if config.lora_r else _FULL_RATES
    return rates[config.method] if config.learning_rate == "auto" else config.learning_rate


def beta(config: Config) -> float:
    if config.beta != "auto":
        return config.beta
    return 2.0 if config.method == "simpo" else 0.1  # SimPO's rewards are per token, so far smaller


def lora_alpha(config: Config) -> float:
    return 2 * config.lora_r if config.lora_alpha == "auto" else config.lora_alpha
