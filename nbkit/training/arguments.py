"""A config as transformers' TrainingArguments, which give both engines their optimiser, schedule and trackers."""

import dataclasses
import difflib
import math
from typing import Any

from nbkit.config import Config, resolved
from nbkit.errors import ConfigError
from nbkit.store.folder import RunFolder
from nbkit.training import collectives


def total_steps(config: Config, examples: int) -> int:
    return config.max_steps or math.ceil(config.epochs * math.ceil(examples / config.batch_size))


def build_arguments(kind: Any, config: Config, folder: RunFolder, steps: int, **own: Any) -> Any:
    """An instance of `kind`, TrainingArguments or one of TRL's subclasses, with `trainer_args` on top of `own`."""
    known = [field.name for field in dataclasses.fields(kind)]
    for name in config.trainer_args:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else "Remove it."
            raise ConfigError(f"`trainer_args` has {name}, which {kind.__name__} does not take. {hint}")
    shared = {
        "output_dir": str(folder.path / "trainer"),
        "run_name": folder.path.name,
        "learning_rate": resolved(config).learning_rate,
        "max_steps": steps,
        "warmup_steps": steps // 20,
        "seed": config.seed,
        "use_cpu": collectives.device().type == "cpu",
        "report_to": "none",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    try:
        return kind(**shared | own | config.trainer_args)
    except (TypeError, ValueError) as error:
        if not config.trainer_args:
            raise
        raise ConfigError(f"`trainer_args` was refused by {kind.__name__}: {error}") from error
