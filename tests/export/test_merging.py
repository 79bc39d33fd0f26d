"""Merging adapters that PEFT made, into bases of many shapes, against PEFT's own forward pass."""

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.export import merging
from nbkit.export.base_files import BaseFiles
from nbkit.export.lora_updates import plan_updates
from nbkit.model.weight_files import WeightFiles
from nbkit.system.files import read_json, write_json
from tests import tiny
from tests.supervised import logits, plain


def adapt(base, folder, config=None, kind=transformers.AutoModelForCausalLM, **options):
    model = get_peft_model(plain(base, kind=kind), config or LoraConfig(**{"target_modules": "all-linear"} | options))
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "adapter"


def merge(base, adapter, floats=None):
    out, weights = adapter.with_name("merged"), BaseFiles(base)
    out.mkdir()
    merging.write(weights, plan_updates(adapter, merging._skeleton(base, False, images=False), weights), out, floats)
    write_json(out / "config.json", read_json(base / "config.json") | weights.config_changes)
    return out


def assert_merges(base, adapter, kind=transformers.AutoModelForCausalLM):
    expected = logits(plain(base, adapter, kind))
    assert (expected - logits(plain(base, kind=kind))).abs().max() > 0.01
    torch.testing.assert_close(logits(plain(merge(base, adapter), kind=kind)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 12}, "alpha_pattern": {"^model.layers.0.*v_proj": 50}},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True},
    ],
    ids=lambda options: list(options)[-1],
)
def test_lora_variants(tmp_path, options):
    base = tiny.save_model(tmp_path / "base", attention_bias=True)
    assert_merges(base, adapt(base, tmp_path, **options))


@pytest.mark.parametrize("use_dora", [False, True])
def test_conv1d_layers_stored_without_the_models_prefix(tmp_path, use_dora):
    tiny.model("gpt2").transformer.save_pretrained(tmp_path / "base")  # as GPT-2's own files are
    assert "h.0.attn.c_proj.weight" in WeightFiles(tmp_path / "base").entries
    assert_merges(tmp_path / "base", adapt(tmp_path / "base", tmp_path, fan_in_fan_out=True, use_dora=use_dora))


@pytest.mark.parametrize("architecture", ["gpt_neox", "phi3", "mixtral"])
def test_other_architectures(tmp_path, architecture):
    base = tiny.save_model(tmp_path / "base", architecture)
    targets = ["q_proj", "v_proj"] if architecture == "mixtral" else "all-linear"
    assert_merges(base, adapt(base, tmp_path, target_modules=targets))


def test_a_vision_language_model_whose_files_use_older_names(tmp_path):
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny.model_config(), image_token_index=270)
    kind, base = transformers.AutoModelForImageTextToText, tmp_path / "base"
    kind.from_config(config).save_pretrained(base)
    before = load_file(base / "model.safetensors")
    assert "language_model.model.layers.0.self_attn.q_proj.weight" in before
    assert_merges(base, adapt(base, tmp_path, kind=kind, target_modules=r"model\.language_model\..*q_proj"), kind)
    after = load_file(tmp_path / "merged/model.safetensors")
    assert len([name for name in before if not before[name].equal(after[name])]) == 2


def test_shards_in_and_out(tmp_path, monkeypatch):
    base = tmp_path / "base"
    tiny.model().save_pretrained(base, max_shard_size="150KB")
    save_file({"other.layout": torch.ones(1)}, base / "consolidated.safetensors")
    monkeypatch.setattr(merging, "SHARD_BYTES", 80_000)
    assert_merges(base, adapt(base, tmp_path))
    shards = [load_file(path) for path in (tmp_path / "merged").glob("*.safetensors")]
    assert len(shards) > 4
    assert max(sum(tensor.nbytes for tensor in shard.values()) for shard in shards) <= 80_000


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 9]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_head_is_untied_if_the_adapter_changes_either_side(tmp_path, options):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    assert_merges(base, adapt(base, tmp_path, **options))


def test_pytorch_weights_with_tied_embeddings(tmp_path):
    model, base = tiny.model(tie_word_embeddings=True), tmp_path / "base"
    model.config.save_pretrained(base)
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    assert_merges(base, adapt(base, tmp_path))


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (IA3Config(), "IA3, not LoRA"),
        (LoraConfig(init_lora_weights="pissa"), "pissa initialisation"),
        (LoraConfig(layer_replication=[(0, 2), (1, 2)]), "uses layer_replication"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_merged_is_refused(tmp_path, config, why):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    with pytest.raises(nbkit.ConfigError, match=f'{why}.*format="adapter"'):
        merge(base, adapt(base, tmp_path, config))


@pytest.mark.parametrize("change", ["extra", "missing"])
def test_every_tensor_of_the_adapter_is_accounted_for(tiny_model, tmp_path, change):
    file = adapt(tiny_model, tmp_path) / "adapter_model.safetensors"
    saved = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if change == "extra":
        saved["base_model.model.score.weight"] = torch.ones(2, 2)
    else:
        saved.popitem()
    save_file(saved, file)
    with pytest.raises(nbkit.ConfigError, match=r"score\.weight" if change == "extra" else "has the tensors"):
        merge(tiny_model, file.parent)


@pytest.mark.parametrize(
    ("changes", "why"), [({"num_hidden_layers": 1}, "no layer"), ({"intermediate_size": 96}, "shape")]
)
def test_another_models_base_is_refused(tiny_model, tmp_path, changes, why):
    with pytest.raises(nbkit.ConfigError, match=f"does not match.*{why}"):
        merge(tiny.save_model(tmp_path / "other", **changes), adapt(tiny_model, tmp_path))


def test_a_weight_beyond_fp16_is_refused(tmp_path):
    model = tiny.model()
    model.model.norm.weight.data[0] = 1e6
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(nbkit.RunError, match=r"model\.norm\.weight is not finite in float16"):
        merge(tmp_path / "base", adapt(tmp_path / "base", tmp_path), torch.float16)
