import json

import pytest
import torch

import nbkit
from nbkit.inference import generation_worker
from tests import tiny
from tests.supervised import sides

pytestmark = pytest.mark.usefixtures("inline")

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A much longer question, this one?"}]


def greedy(model, turns, count):
    """Token by token, with no cache and no padding."""
    prompt = tiny.tokenizer().apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    ids = []
    with torch.no_grad():
        while len(ids) < count and 2 not in ids:
            ids.append(model(input_ids=torch.tensor([prompt + ids])).logits[0, -1].argmax().item())
    return ids


@pytest.mark.parametrize("name", ["sft-dpo", "full", "plain-rows"])
def test_answers_are_those_of_each_model_alone(runs, name):
    found = runs[name].generate([CHAT, "tea?"], max_new_tokens=8)
    assert [one.prompt for one in found] == [CHAT, [{"role": "user", "content": "tea?"}]]
    for label, model in zip(("base", "tuned"), sides(runs[name]), strict=True):
        for one in found:
            ids = greedy(model, one.prompt, 8)
            said = [token for token in ids if token != 2]
            assert getattr(one, label) == (tiny.tokenizer().decode(said).strip(), len(said), 2 in ids)
    assert found[0].base != found[0].tuned


def test_the_saved_template_and_stop_tokens_are_used(copy_of):
    run = copy_of("dpo")
    (run.adapter_dir / "chat_template.jinja").write_text("Saved. " + tiny.CHATML)
    prompt = tiny.tokenizer().encode("Saved. <|im_start|>user\ntea?<|im_end|>\n<|im_start|>assistant\n")
    ids = sides(run)[1].generate(input_ids=torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :].tolist()
    (run.adapter_dir / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, ids[3]]}))
    (one,) = run.generate("tea?", max_new_tokens=6)
    length = ids.index(ids[3])
    assert one.tuned == (tiny.tokenizer().decode(ids[:length]).strip(), length, True)


def test_sampling_follows_its_seed(runs):
    first, again, other = (runs["dpo"].generate(CHAT, max_new_tokens=8, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_batch_that_does_not_fit_is_halved(runs, monkeypatch):
    prompts = ["a", "bbb", "cc", "dddd", "e"]
    expected, generate = runs["dpo"].generate(prompts, max_new_tokens=4), generation_worker._generate

    def small(model, batch, most):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return generate(model, batch, most)

    monkeypatch.setattr(generation_worker, "_generate", small)
    assert runs["dpo"].generate(prompts, max_new_tokens=4) == expected


def test_answers_end_with_the_models_context(runs):
    long, short = runs["dpo"].generate(["x" * 1002, "x"], max_new_tokens=6)  # the template adds 19 tokens
    assert (long.base.tokens, long.base.stopped, short.base.tokens) == (3, False, 6)
    with pytest.raises(nbkit.DataError, match=r"Prompt 2 has 1,119 tokens.*1,024"):
        runs["dpo"].generate(["x", "x" * 1100])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        (["a", " "], {}, "Prompt 2 is empty"),
        (None, {}, "Prompt 1 is empty"),
        ([*CHAT, {"role": "assistant", "content": "a"}], {}, "ends with an answer"),
        ([[{"role": "narrator", "content": "a"}]], {}, "Prompt 1 has the unknown role"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"temperature": -1}, "temperature"),
    ],
)
def test_bad_input_is_refused(runs, prompts, options, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        runs["dpo"].generate(prompts, **options)
