"""Plans for models that exist only as a config, and data that exists only as lengths."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from nbkit import Config
from nbkit.model.locating import ModelFiles
from nbkit.planning import machines
from nbkit.planning.planner import Planner
from tests import tiny

# Few, wide layers: as large as a 7B model, and quick to build.
LARGE = {
    "vocab_size": 32_000, "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 8,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128,
}  # fmt: skip


def lengths(*sizes):
    """A pair for each size, with half of it in the prompt and half in each answer."""
    return np.array([[size // 2 for size in sizes]] * 3)


def planner(model_config, adapter=None, **fields):
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    model_config.save_pretrained(folder)
    return Planner(
        Config(model="some/model", data="pairs", **fields), ModelFiles("some/model", folder, adapter), model_config
    )


@functools.cache
def large(**fields):
    return planner(tiny.model_config(**LARGE), **fields)


def plan(hardware, sizes=(1024,) * 8, **fields):
    machine = hardware if isinstance(hardware, machines.Machine) else machines.described(hardware)
    return large(**fields).plan(lengths(*sizes), machine)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()
