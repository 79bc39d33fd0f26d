"""Each kind of model and adapter, trained for real on two ranks, on the engine that `auto` picks for it."""

import json
import math

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from nbkit import Config, ConfigError
from nbkit.data.tokenize.prepared import load_split
from nbkit.model.loading import ready_for_training
from tests import faults, tiny
from tests.ranks import assert_same_weights, train_all, weights

pytestmark = pytest.mark.full

REFUSED = {
    "typo": ({"target_modules": ["q_proj", "vproj"]}, "names vproj, which cannot take an adapter"),
    "argument": ({"trainer_args": {"weight_decoy": 0.1}}, "Did you mean weight_decay?"),
    "uneven": ({"engine": "trl", "batch_size": 3}, "needs a multiple of 2"),
}


def save_prequantised(base, folder):
    """As the Hub's *-bnb-4bit checkpoints are: with bf16 for everything that is not quantised."""
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=options, dtype="bfloat16", device_map="cpu")
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def save_vision_model(folder):
    tower = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=tower, text_config=tiny.model_config(), image_token_index=271)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def runs(root, tiny_model, pairs_file):
    hybrid, first = tiny.save_model(root / "lfm2-model", "lfm2"), root / "first"
    one_step = {"batch_size": 20, "max_steps": 3, "learning_rate": 0.02, "trainer_args": {"optim": "sgd"}}
    vision = save_vision_model(root / "vision-model")
    fields = {
        "first": {},
        "continued": {"adapter": first},
        "continued-trl": {"adapter": first, "engine": "trl"},
        "continued-trl-stopped": {"adapter": first, "engine": "trl"},
        "adapter-as-model": {"model": first},
        "hybrid": {"model": hybrid},
        "gpt2": {"model": tiny.save_model(root / "gpt2-model", "gpt2")},
        "experts": {"model": tiny.save_model(root / "experts-model", "mixtral", num_local_experts=4), "max_steps": 1},
        "vision": {"model": vision},
        "vision-trl": {"model": vision, "engine": "trl"},
        "4bit": {"quantization": "4bit"},
        "8bit": {"quantization": "8bit"},
        "prequantised": {"model": save_prequantised(tiny_model, root / "4bit-model"), "precision": "fp16"},
        "bf16": {"precision": "bf16"},
        "4bit-bf16-trl": {"quantization": "4bit", "precision": "bf16", "engine": "trl", "max_steps": 1},
        "full-trl": {"lora_r": 0, "engine": "trl", "learning_rate": 1e-4},
        "rare-loss": {"loss_type": "aot"},
        "scheduled": {
            "trainer_args": {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2, "eval_steps": 2}
        },
        **{
            f"{engine}-smoothed": {"engine": engine, "label_smoothing": 0.2, **one_step} for engine in ("packed", "trl")
        },
        **{f"{engine}-simpo": {"engine": engine, "method": "simpo", **one_step} for engine in ("packed", "trl")},
        **{f"{engine}-orpo": {"engine": engine, "method": "orpo", **one_step} for engine in ("packed", "trl")},
        **{name: changes for name, (changes, _) in REFUSED.items()},
    }
    shared = {"model": tiny_model, "data": pairs_file, "method": "dpo", "batch_size": 4, "eval_fraction": 1 / 6}
    shared["learning_rate"] = 1e-3
    configs = {name: Config(**shared | changes, output_dir=root / name) for name, changes in fields.items()}
    configs["continued-trl-resumed"] = configs["continued-trl-stopped"]
    around = {"continued-trl-stopped": faults.stop_at(3)}
    return train_all(configs, 2, around)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *(
            (name, "packed")
            for name in ("first", "continued", "hybrid", "gpt2", "vision", "4bit", "8bit", "prequantised", "bf16")
        ),
        *((name, "trl") for name in ("continued-trl", "vision-trl", "full-trl")),
    ],
)
def test_dpo_starts_at_its_reference_and_learns(name, engine, runs):
    outcome = runs[name]
    assert outcome.losses[0] == pytest.approx(math.log(2), abs=0.02 if name == "bf16" else 2e-3)
    assert f"{engine} engine, ddp" in outcome.notes
    before, after = outcome.run.evaluations["eval_loss"]
    assert after < before - 0.02


def test_the_engine_is_announced_with_its_reason(runs):
    assert "Using the trl engine: the aot loss couples" in runs["rare-loss"].notes


def test_a_mixture_of_experts_reports_its_balancing_loss(runs):
    assert 2 <= runs["experts"].run.metrics["aux_loss"][0] < 4  # two experts a token, of four
    assert "aux_loss" not in runs["first"].run.metrics


@pytest.mark.parametrize("name", ["first", "hybrid"])
def test_the_saved_adapter_gives_the_reported_held_out_loss_in_plain_peft(name, runs):
    run = runs[name].run
    model = AutoPeftModelForCausalLM.from_pretrained(run.adapter_dir)

    def logp(prompt, answer):
        logps = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return logps[range(len(answer)), answer].sum()

    def preference(row):
        return logp(row["prompt_ids"], row["chosen_ids"]) - logp(row["prompt_ids"], row["rejected_ids"])

    rows = load_split(run.folder / "data", "eval")
    tuned = torch.stack([preference(row) for row in rows])
    with model.disable_adapter():
        base = torch.stack([preference(row) for row in rows])
    loss = -torch.nn.functional.logsigmoid(0.1 * (tuned - base)).mean()
    assert run.evaluations["eval_loss"].iloc[-1] == pytest.approx(loss.item(), rel=1e-3)
    assert AutoTokenizer.from_pretrained(run.adapter_dir).chat_template == tiny.CHATML
    assert 2 in json.loads((run.adapter_dir / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize("name", ["continued", "continued-trl", "adapter-as-model"])
def test_a_continued_adapter_starts_where_the_earlier_one_ended(name, runs):
    ended, began = runs["first"].run.evaluations.iloc[-1], runs[name].run.evaluations.iloc[0]
    assert began["eval_logps/chosen"] == pytest.approx(ended["eval_logps/chosen"], rel=1e-4)
    assert weights(runs[name].run).keys() == weights(runs["first"].run).keys()


def test_trl_leaves_a_quantised_models_adapter_in_fp32(runs):
    assert {tensor.dtype for tensor in weights(runs["4bit-bf16-trl"].run).values()} == {torch.float32}


def test_the_trl_engine_resumes_exactly(runs):
    assert runs["continued-trl-stopped"].status == "stopped"
    assert "Resuming after step" in runs["continued-trl-resumed"].notes
    assert runs["continued-trl-resumed"].losses == pytest.approx(runs["continued-trl"].losses)
    assert_same_weights(runs["continued-trl-resumed"].run, runs["continued-trl"].run)


@pytest.mark.parametrize("name", ["smoothed", "simpo", "orpo"])
def test_both_engines_take_the_same_steps(name, runs):
    # TRL averages ORPO's likelihood term by micro-batch, and the packed engine over the step.
    tolerance = 0.01 if name == "orpo" else 1e-3
    assert runs[f"packed-{name}"].losses == pytest.approx(runs[f"trl-{name}"].losses, rel=tolerance)


def test_only_the_text_decoder_of_a_vision_model_gets_an_adapter(runs):
    names = list(weights(runs["vision"].run))
    assert names
    assert all("language_model" in name for name in names)


def test_trainer_args_reach_the_packed_loop(runs):
    run = runs["scheduled"].run
    assert run.metrics["learning_rate"].tolist() == pytest.approx([0, 5e-4, 1e-3, 1e-3, 1e-3])
    assert run.evaluations["step"].tolist() == [0, 2, 4, 5]


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_cause(name, runs):
    assert isinstance(runs[name].error, ConfigError)
    assert REFUSED[name][1] in str(runs[name].error)


def test_a_prequantised_checkpoint_leaves_bf16_behind(root, runs):
    model = AutoModelForCausalLM.from_pretrained(root / "4bit-model", dtype=torch.float16, device_map="cpu")
    ready_for_training(model, torch.float16)
    layer = model.model.layers[0].mlp.up_proj
    assert (layer.compute_dtype, layer.weight.quant_state.dtype) == (torch.float16, torch.float16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.uint8}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("training", [False, True])
def test_dora_on_8bit_weights_gives_the_same_loss_on_every_pass(dtype, training, tiny_model):
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu", "dtype": dtype}
    ready_for_training(base := AutoModelForCausalLM.from_pretrained(tiny_model, **options), dtype)
    model = get_peft_model(base, LoraConfig(use_dora=True, target_modules="all-linear")).train(training)
    ids = torch.arange(10, 40)[None]
    first, second = (model(ids, labels=ids).loss for _ in range(2))
    second.backward()
    assert first == second
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in model.parameters())
