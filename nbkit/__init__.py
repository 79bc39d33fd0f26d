"""Preference fine-tuning from a notebook, one process per GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from nbkit.config import Config
from nbkit.errors import ConfigError, DataError, NbkitError, RunError
from nbkit.samples import DEMO_DATA
from nbkit.version import VERSION as __version__

if TYPE_CHECKING:
    from nbkit.api import compare, doctor, form, launch, monitor, plan, sweep, train
    from nbkit.data.pairs import Pairs, load_pairs
    from nbkit.run import Run
    from nbkit.training.callback import Callback as Callback

# Imported on first use: the supervisor needs none of these, and Callback needs torch.
_HOMES = {
    "Callback": "nbkit.training.callback",
    "Pairs": "nbkit.data.pairs",
    "Run": "nbkit.run",
    "compare": "nbkit.api",
    "doctor": "nbkit.api",
    "form": "nbkit.api",
    "launch": "nbkit.api",
    "load_pairs": "nbkit.data.pairs",
    "monitor": "nbkit.api",
    "plan": "nbkit.api",
    "sweep": "nbkit.api",
    "train": "nbkit.api",
}

__all__ = [
    "DEMO_DATA",
    "Config",
    "ConfigError",
    "DataError",
    "NbkitError",
    "Pairs",
    "Run",
    "RunError",
    "__version__",
    "compare",
    "doctor",
    "form",
    "launch",
    "load_pairs",
    "monitor",
    "plan",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES})
