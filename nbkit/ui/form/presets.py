"""Starting points. They leave precision, quantisation and sharding to the memory plan, which knows the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbkit.config import default_of


@dataclass(frozen=True)
class Preset:
    about: str
    fields: Mapping[str, Any]


PRESETS = {
    "Automatic": Preset("All the data, on every GPU that is here.", {}),
    "Quick trial": Preset(
        "Ten steps on a few short pairs, to see that everything works.",
        {"max_steps": 10, "max_samples": 100, "max_length": 512, "batch_size": 4},
    ),
    "One T4": Preset(
        "As on Colab: one process, which saves every five minutes since sessions end without warning.",
        {"num_processes": 1, "save_minutes": 5.0},
    ),
    "Two T4s": Preset(
        "As on Kaggle: two processes with eight pairs each a step, which save and stop within 11 hours.",
        {"num_processes": 2, "batch_size": 16, "time_budget": "11h"},
    ),
}

_GOVERNED = sorted({name for preset in PRESETS.values() for name in preset.fields})


def values_of(title: str) -> dict[str, Any]:
    """What choosing a preset sets, which includes undoing the other presets."""
    return {name: PRESETS[title].fields.get(name, default_of(name)) for name in _GOVERNED}


def matching(values: Mapping[str, Any]) -> str | None:
    return next((title for title in PRESETS if all(values.get(k) == v for k, v in values_of(title).items())), None)
