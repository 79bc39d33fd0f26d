"""Adapters on heads and embeddings, and tokens that the model was not trained with: from training to export."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

import nbkit
from tests import tiny
from tests.ranks import weights
from tests.supervised import plain, train

pytestmark = pytest.mark.full

ADDED = [f"<extra{index}>" for index in range(15)]  # the last two lie beyond the embeddings
IDS = torch.tensor([[5, 40, 100, tiny.VOCABULARY - 1]])
NEW_IDS = torch.tensor([[5, tiny.VOCABULARY, 100, tiny.VOCABULARY + 1]])
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def with_added_tokens(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(ADDED)
    tokenizer.save_pretrained(folder)
    return folder


def grown_adapter(base, folder, **options):
    model = plain(base)
    model.resize_token_embeddings(tiny.VOCABULARY + 2)
    get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **options)).save_pretrained(
        folder
    )
    return with_added_tokens(folder)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, tiny_model, pairs_file):
    root = tmp_path_factory.mktemp("vocabulary")
    tied = tiny.save_model(root / "tied-model", tie_word_embeddings=True)
    marked = root / "marked.jsonl"
    marked.write_text(
        "".join(json.dumps(pair | {"chosen": pair["chosen"] + ADDED[-1]}) + "\n" for pair in tiny.pairs())
    )
    new = {"model": with_added_tokens(tiny.save_model(root / "new-model")), "data": marked}
    new_tied = new | {"model": with_added_tokens(tiny.save_model(root / "new-tied-model", tie_word_embeddings=True))}
    saved = {"modules_to_save": ["embed_tokens", "lm_head"]}
    fields = {
        "head": {"method": "sft", "target_modules": [*ATTENTION, "lm_head"]},
        "head-then-wpo": {
            "adapter": root / "head", "method": "dpo", "quantization": "8bit", "use_weighting": True, "sft_weight": 0.2,
        },
        "tied-head": {"model": tied, "target_modules": ["q_proj", "lm_head"]},
        "tied-embedding": {"model": tied, "target_modules": ["embed_tokens"]},
        "tied-saved": {
            "model": tied, "method": "dpo", "modules_to_save": ["lm_head"], "use_dora": True, "use_rslora": True,
        },
        "new": new | {"method": "dpo"},
        "new-tied": new_tied,
        "new-tied-head": new_tied | {"target_modules": ["q_proj", "lm_head"]},
        "new-saved": new | {"modules_to_save": ["lm_head"]},
        "new-full": new | {"lora_r": 0},
        "new-continued": new | {"adapter": root / "new"},
        "grown": {"adapter": grown_adapter(tiny_model, root / "grown-adapter"), "data": marked},
        "grown-saved": {"adapter": grown_adapter(tiny_model, root / "grown-saved-adapter", **saved)},
        "too-late": {"model": new["model"], "adapter": root / "grown-nothing", "data": marked},
    }  # fmt: skip
    get_peft_model(plain(tiny_model), LoraConfig(target_modules=["q_proj"])).save_pretrained(root / "grown-nothing")
    base = nbkit.Config(model=tiny_model, data=pairs_file, max_steps=2, learning_rate=5e-3, eval_fraction=0.1)
    return train({name: base.replace(output_dir=root / name, **own) for name, own in fields.items()})


@pytest.mark.parametrize(
    "name",
    [
        "head", "head-then-wpo", "tied-head", "tied-embedding", "tied-saved", "new", "new-tied", "new-tied-head",
        "new-saved", "new-continued", "grown", "grown-saved",
    ],
)  # fmt: skip
def test_it_learns_and_its_export_is_the_adapted_model(name, outcomes, tmp_path, inline):
    assert outcomes[name].error is None
    run, ids = outcomes[name].run, NEW_IDS if name.startswith(("new", "grown")) else IDS
    before, after = run.evaluations["eval_loss"]
    assert after != pytest.approx(before) if name == "head-then-wpo" else after < before  # WPO's weights rise
    adapted, merged = AutoPeftModelForCausalLM.from_pretrained(run.adapter_dir), plain(run.export(tmp_path / "merged"))
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


def test_only_the_new_rows_train_and_the_user_is_told(outcomes, tiny_model, tmp_path, inline):
    assert "The embeddings grow to 274 rows" in outcomes["new"].notes
    merged, base = plain(outcomes["new"].run.export(tmp_path / "merged")), plain(tiny_model)
    old, new = merged.lm_head.weight.split([tiny.VOCABULARY, 2])
    assert torch.equal(old, base.lm_head.weight)
    assert (new[1] - old.mean(0)).abs().max() > 1e-3


def test_full_tuning_grows_too(outcomes):
    assert len(weights(outcomes["new-full"].run)["lm_head.weight"]) == tiny.VOCABULARY + 2


@pytest.mark.parametrize("name", ["new", "new-continued", "grown-saved"])
def test_a_grown_run_is_evaluated(name, outcomes, inline):
    assert len(outcomes[name].run.evaluate().pairs) == 2


def test_an_adapter_that_cannot_take_new_tokens_is_refused(outcomes):
    assert "only a new adapter can add them" in str(outcomes["too-late"].error)
