import pytest
import torch

from nbkit import Config
from nbkit.data.example import Example
from nbkit.model.adapters import make_trainable, trainable
from nbkit.model.loading import load_base
from nbkit.model.locating import ModelFiles
from nbkit.settings import Settings
from nbkit.training.packed.attention import packed_attention_in
from nbkit.training.packed.fused_lora import fused_lora_in
from nbkit.training.packed.packed_scorer import PackedScorer
from nbkit.training.packed.probe import overflows
from tests import tiny

PAIR = Example.of(list(range(3, 20)), list(range(30, 45)), list(range(50, 60)))


@pytest.mark.parametrize("architecture", ["gemma3_text", "llama"])
@pytest.mark.parametrize("quantization", ["none", "4bit"])
def test_a_model_that_overflows_agrees_with_fp32_once_widened(architecture, quantization, tmp_path):
    tiny.overflowing(architecture).save_pretrained(tmp_path)
    config = Config(model="m", data="d")

    def outcome(precision, wide=False):
        settings = Settings("packed", "ddp", quantization, precision, 1, 2048, 2, 0, False, False, wide=wide)
        model = make_trainable(
            load_base(config, settings, ModelFiles("m", tmp_path), torch.device("cpu")), config, None
        )
        if overflows(model, settings, PAIR.prompt):
            return None
        with packed_attention_in(model), fused_lora_in(model):
            scores = PackedScorer(model, precision)([PAIR]).answers
            (64 * scores.sum()).backward()
        return scores, torch.cat([parameter.grad.flatten() for parameter in trainable(model).values()])

    assert outcome("fp16") is None
    for wide, exact in zip(outcome("fp16", wide=True), outcome("fp32"), strict=True):
        assert (wide - exact).norm() < 0.05 * exact.norm()
