"""A run's settings as they took effect, for the card and the comparison."""

import contextlib
from typing import Any

from nbkit import defaults
from nbkit.config import methods_using, section_of
from nbkit.files import read_json
from nbkit.runs.folder import RunFolder

_WITHOUT_EFFECT = ("token_budget", "recompute", "ignore_plan", "trust_remote_code")
_SETTLED = ("num_processes", "strategy", "quantization", "precision", "engine")


def resolved_settings(folder: RunFolder) -> dict[str, Any]:
    """Each "auto" is what it came to, and a field that played no part is left out. `trainer_args` is spread out."""
    config = folder.config()
    values = dict(config) | {
        "beta": defaults.beta(config),
        "learning_rate": defaults.learning_rate(config),
        "lora_alpha": defaults.lora_alpha(config),
    }
    with contextlib.suppress(OSError):  # a run that has not started has settled nothing
        settled = read_json(folder.settings_file)
        values |= {name: settled[name] for name in _SETTLED}
    with contextlib.suppress(OSError):
        if (base := read_json(folder.base_file))["adapter"]:  # a continued adapter keeps its own shape
            values |= {"model": base["name"], "adapter": config.adapter or config.model}
            saved = read_json(folder.adapter / "adapter_config.json")
            targets = saved.get("target_modules")
            values |= {"lora_r": saved.get("r"), "lora_alpha": saved.get("lora_alpha")}
            values |= {"lora_dropout": saved.get("lora_dropout")}
            values["target_modules"] = sorted(targets) if isinstance(targets, list) else targets

    def counts(name: str) -> bool:
        if section_of(name) == "LoRA" and not config.lora_r:
            return name == "lora_r"
        unused = (*_WITHOUT_EFFECT, "trainer_args", "epochs" if config.max_steps else "max_steps")
        used = config.method in (methods_using(name) or [config.method])
        return used and section_of(name) != "Saving" and name not in unused

    return {name: value for name, value in values.items() if counts(name)} | config.trainer_args
