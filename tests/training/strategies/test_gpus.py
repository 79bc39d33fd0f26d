"""Sharding over NCCL, in half precision. Needs two GPUs."""

import importlib.util

import pytest

import nbkit
from nbkit.store.folder import RunFolder
from nbkit.store.progress import Progress
from nbkit.system.gpus import read_gpus

pytestmark = pytest.mark.gpu


def weights_held(run):
    progress = Progress(RunFolder(run))
    progress.update()
    return max(rank.memory[-1].weights for rank in progress.ranks.values())


@pytest.mark.parametrize(
    ("way", "fields"),
    [
        ("fsdp", {}),
        ("fsdp", {"quantization": "4bit"}),
        ("fsdp", {"lora_r": 0}),
        ("zero3", {}),
        ("zero3", {"lora_r": 0}),
    ],
)
def test_two_gpus_hold_half_each_and_learn_what_ddp_learns(way, fields, tiny_model, pairs_file, tmp_path):
    if len(read_gpus()) < 2:
        pytest.skip("needs two GPUs")
    if way == "zero3" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs the zero3 extra")
    config = nbkit.Config(model=tiny_model, data=pairs_file, method="dpo", precision="fp16", num_processes=2, **fields)
    config = config.replace(batch_size=5, learning_rate=1e-4, recompute=1)
    ddp, sharded = (nbkit.train(config, strategy=name, output_dir=tmp_path / name) for name in ("ddp", way))
    assert sharded.metrics["loss"].tolist() == pytest.approx(ddp.metrics["loss"].tolist(), abs=5e-3)
    assert weights_held(sharded) / weights_held(ddp) == pytest.approx(0.5, abs=0.05)
