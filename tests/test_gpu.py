"""What only a card can show: `make test-gpu`. Any card is held to a T4's kernel, precision and memory."""

import contextlib
import functools
import gc
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import nbkit
from tests import tiny
from tests.ranks import train_all
from tests.training.packed.layouts import LAYOUTS, attending_by

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

T4_BYTES = 14.5 * 2**30


@contextlib.contextmanager
def like_a_t4(folder, limit=T4_BYTES):
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    gc.collect()  # or what an earlier run left would count towards this peak
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0))
    seen = {}
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # with no fallback, a call that it refuses is an error
        yield seen
    seen["peak"] = torch.cuda.max_memory_allocated()


@contextlib.contextmanager
def like_a_t4_by(layout, folder):
    with attending_by(layout), like_a_t4(folder) as seen:
        yield seen


def repeated(length, count):
    return [{"prompt": f"{n}" + "p" * length, "chosen": "c" * length, "rejected": "r" * length} for n in range(count)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("gpu")
    shape = {"hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 16384, "initializer_range": 0.05}
    shared = {"model": tiny.save_model(root / "model", **shape), "data": tiny.pairs(), "method": "dpo"}
    shared |= {"engine": "packed", "precision": "fp16", "learning_rate": 1e-3, "eval_fraction": 1 / 6}
    long = {"eval_fraction": 0, "batch_size": 1, "max_steps": 1, "recompute": 0}
    crowded = {"data": repeated(1000, 32), "eval_fraction": 0, "batch_size": 32, "token_budget": 10**5, "recompute": 0}
    fields = {
        "dpo": {},
        "fp32": {"precision": "fp32"},
        **{layout: {} for layout in LAYOUTS},
        "orpo": {"method": "orpo"},
        "4bit": {"quantization": "4bit"},
        "8bit": {"quantization": "8bit"},
        "offload": {"recompute": "offload"},
        "trl": {"engine": "trl", "epochs": 8},  # its first steps are skipped while the loss scale settles
        "window": {"model": tiny.save_model(root / "mistral", "mistral")},
        "2000": {"data": repeated(2000, 1), **long},
        "4000": {"data": repeated(4000, 1), **long},
        "roomy": crowded,
        "cramped": crowded,
    }
    configs = {name: nbkit.Config(**shared | own, output_dir=root / name) for name, own in fields.items()}
    around = dict.fromkeys(configs, like_a_t4) | {"cramped": lambda folder: like_a_t4(folder, 2**29)}
    around |= {layout: functools.partial(like_a_t4_by, layout) for layout in LAYOUTS}
    return train_all(configs, torch.cuda.device_count(), around)


@pytest.mark.parametrize("name", ["dpo", "orpo", "4bit", "8bit", "offload", "trl", "window"])
def test_fp16_learns(name, runs):
    assert all(map(math.isfinite, runs[name].losses))
    before, after = runs[name].run.evaluations["eval_loss"]
    assert after < before


@pytest.mark.parametrize("name", ["dpo", "offload", *LAYOUTS])
def test_fp16_follows_fp32(name, runs):
    assert runs[name].losses == pytest.approx(runs["fp32"].losses, rel=0.03)


def test_memory_is_linear_in_length(runs):
    assert runs["4000"].seen[0]["peak"] <= 2.05 * runs["2000"].seen[0]["peak"]


def test_really_running_out_of_memory_changes_nothing(runs):
    assert "ran out of memory" in runs["cramped"].notes
    assert runs["cramped"].losses == pytest.approx(runs["roomy"].losses, rel=0.01)


def test_a_kernel_that_has_used_cuda_launches_a_rank_on_each_gpu():
    def work(tensor):
        import torch.distributed as dist

        dist.all_reduce(total := tensor.cuda())
        return torch.cuda.current_device(), total

    count = torch.cuda.device_count()
    devices, totals = zip(*nbkit.launch(work, torch.ones((), device="cuda")), strict=True)
    assert devices == tuple(range(count))
    assert [(total.item(), total.is_cuda) for total in totals] == [(count, False)] * count


def test_auto_precision_follows_the_card(tiny_model, pairs_file, tmp_path):
    run = nbkit.train(model=tiny_model, data=pairs_file, output_dir=tmp_path / "run")
    expected = "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
    assert f'"precision": "{expected}"' in (run.folder / "settings.json").read_text()
    assert len(run.pids) == torch.cuda.device_count()
