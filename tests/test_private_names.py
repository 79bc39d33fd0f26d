"""The libraries' private names that nbkit uses, each in one place. An upgrade that moves one fails here."""

import importlib
import operator
import re
from pathlib import Path

import pytest
import torch

import nbkit
from tests import tiny

SOURCES = {path: path.read_text() for path in Path(nbkit.__file__).parent.rglob("*.py")}
IN_MODULES = {
    "torch.utils._python_dispatch": ["TorchDispatchMode"],
    "torch.utils._pytree": ["tree_map_only"],
    "transformers.core_model_loading": ["WeightConverter", "WeightRenaming", "dot_natural_key", "rename_source_key"],
    "transformers.conversion_mapping": ["get_model_conversion_mapping"],
    "bitsandbytes.autograd._functions": ["logger"],
}
ON_MODELS = [
    "config._attn_implementation",
    "_no_split_modules",
    "_keep_in_fp32_modules_strict",
    "_keep_in_fp32_modules",
]


def users_of(name):
    return [path.name for path, text in SOURCES.items() if re.search(rf"\b{re.escape(name)}\b", text)]


@pytest.mark.parametrize(("module", "names"), IN_MODULES.items())
def test_names_in_modules(module, names):
    assert all(hasattr(importlib.import_module(module), name) for name in names)
    assert len(users_of(module)) == 1


@pytest.mark.parametrize("name", ON_MODELS)
def test_names_on_models(name):
    operator.attrgetter(name)(tiny.model())
    assert len(users_of(name)) == 1


def test_names_on_experts():
    assert callable(tiny.model("qwen3_moe").model.layers[0].mlp.experts._apply_gate)
    assert len(users_of("_apply_gate")) == len(users_of("_apply_post_expert_norm")) == 1


def test_an_operation_says_whether_it_works_in_place():
    assert (torch.ops.aten.add_.Tensor._schema.is_mutable, torch.ops.aten.add.Tensor._schema.is_mutable) == (
        True,
        False,
    )
    assert len(users_of("_schema")) == 1


def test_a_tensor_counts_its_changes():
    tensor = torch.zeros(1)
    assert tensor._version < tensor.detach().add_(1)._version == tensor._version
    assert users_of("output._version") == ["replay.py"]
