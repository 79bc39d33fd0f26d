"""Experts in 4 bits against the same model with the rounded values put back into ordinary weights."""

from dataclasses import replace

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit

from nbkit import Config
from nbkit.model import experts
from nbkit.model.adapters import make_trainable, trainable
from nbkit.model.loading import load_base
from nbkit.model.locating import ModelFiles
from nbkit.settings import Settings
from tests import tiny

SETTINGS = Settings("packed", "ddp", "4bit", "fp32", 1, 2048, layers=2, recompute=0, offload=False, probe=False)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "granitemoehybrid"])
def test_packed_experts_give_the_outputs_and_gradients_of_their_rounded_values(architecture, tmp_path):
    model = tiny.model(architecture)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(tmp_path)
    files, config = ModelFiles("m", tmp_path), Config(model="m", data="d")
    small, whole = (
        load_base(config, replace(SETTINGS, small_experts=packed), files, torch.device("cpu"))
        for packed in (True, False)
    )
    for (module, name), other in zip(experts.stacks(whole), experts.stacks(small), strict=True):
        stack = getattr(module, name).data
        assert 8 * getattr(*other).nbytes == stack.nbytes
        for matrix in stack.mT if module.is_transposed else stack:
            matrix.copy_(dequantize_4bit(*experts.quantised(matrix)))

    def outcome(model):
        embedded = model.get_input_embeddings()(torch.arange(3, 43).view(2, 20)).detach().requires_grad_()
        logits = model(inputs_embeds=embedded, use_cache=False).logits
        return logits, *torch.autograd.grad(logits.logsumexp(-1).sum(), embedded)

    assert experts.stacks(small)
    torch.testing.assert_close(outcome(small), outcome(whole), atol=1e-3, rtol=1e-3)


def test_a_shared_expert_gets_an_adapter_and_the_stacks_none_unless_the_run_began_so():
    def adapted(**options):
        return " ".join(
            trainable(make_trainable(tiny.model("qwen2_moe"), Config(model="m", data="d"), None, **options))
        )

    assert "shared_expert.down_proj.lora_A" in adapted() and ".experts." not in adapted()
    assert ".experts." in adapted(on_experts=True)
