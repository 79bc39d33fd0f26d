import json

import pandas as pd
import pytest
import torch
from datasets import Dataset

import nbkit
from nbkit.inference import generation_worker
from nbkit.inference.prompts import as_given, read_prompts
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

    def small(model, batch, *options):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return generate(model, batch, *options)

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


@pytest.mark.parametrize(
    ("rows", "columns", "prompt"),
    [
        ([{"id": 1, "Question": "tea?", "label": 0}], None, "tea?"),
        ([{"anything": "tea?"}], None, "tea?"),
        ([{"instruction": "tea?", "input": "now", "output": ""}], None, "tea?\nnow"),
        ([{"a": "sun", "b": "tea?"}], {"prompt": "b"}, "tea?"),
        ([{"system": "Be brief.", "prompt": CHAT[1]["content"]}], None, CHAT),
        ([{"messages": [*CHAT, {"role": "assistant", "content": "No."}]}], None, CHAT),
    ],
)
def test_a_tables_rows_are_read_as_training_reads_them(rows, columns, prompt):
    (found,) = read_prompts(pd.DataFrame(rows), columns)
    assert as_given(found.prompt) == prompt


def test_predict_adds_the_tuned_answers_in_order_and_leaves_the_table_alone(runs, capsys, tmp_path):
    table = pd.DataFrame({"prompt": ["a much longer one", "b", "tea?", "b"], "n": range(4)}, index=[7, 3, 3, 1])
    expected = [one.tuned.text for one in runs["sft-dpo"].generate(table, max_new_tokens=5)]
    found = runs["sft-dpo"].predict(table, max_new_tokens=5)
    pd.testing.assert_frame_equal(found, table.assign(answer=expected))
    assert (list(table), len(set(expected))) == (["prompt", "n"], 3)
    assert "4 of 4 answers were cut off" in capsys.readouterr().err
    table.to_csv(tmp_path / "asked.csv", index=False)
    for other in (Dataset.from_pandas(table, preserve_index=False), str(tmp_path / "asked.csv"), list(table["prompt"])):
        assert list(runs["sft-dpo"].predict(other, max_new_tokens=5)["answer"]) == expected
    narrowed = runs["sft-dpo"].predict(table, max_new_tokens=5, temperature=5, top_k=1)
    assert narrowed["answer"].tolist() == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"prompt": ["a"], "answer": ["b"]}, "has a column `answer` already"),
        ({"prompt": ["a", None, " "]}, "Prompt 2 is empty"),
        ({"prompt": [None]}, "Prompt 1 is empty"),
        ({"x": ["a"], "y": ["b"]}, "which column holds the prompt: x, y"),
    ],
)
def test_predict_refuses_what_it_would_lose_or_guess(runs, table, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        runs["dpo"].predict(pd.DataFrame(table))


@pytest.mark.parametrize("name", ["sft-dpo", "full", "4bit"])
def test_a_loaded_model_answers_as_the_run_does(runs, name):
    model, tokenizer = runs[name].load()
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    added = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(added).strip() == runs[name].generate(CHAT, max_new_tokens=6)[0].tuned.text
