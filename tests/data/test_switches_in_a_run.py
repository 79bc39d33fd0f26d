"""What a run does with the template's switches, a system prompt and tools, from `train` to the export."""

import pytest
from transformers import AutoTokenizer

import nbkit
from nbkit.data.tokenize.prepared import load_split
from tests.data.samples import CLOCK, calling, numbered, row, user
from tests.data.tokenize.test_every_template import FOLDER


@pytest.mark.full
def test_the_export_renders_what_training_saw(tiny_model, tmp_path):
    called = nbkit.load_pairs([row(chosen=[calling("read_clock", zone="Oslo")], tools=[CLOCK])])
    run = nbkit.train(
        model=tiny_model,
        data=called + nbkit.load_pairs(numbered(9)).sample(3),
        chat_template=str(FOLDER / "qwen3.jinja"),
        chat_template_kwargs={"enable_thinking": False},
        system_prompt="Be brief.",
        eval_fraction=0,
        max_steps=1,
        num_processes=1,
        output_dir=tmp_path / "run",
    )
    run.wait()
    run.export(tmp_path / "export")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    text = tokenizer.apply_chat_template([user("Q")], tools=[CLOCK], add_generation_prompt=True, tokenize=False)
    assert "Be brief." in text
    assert text.endswith("</think>\n\n")
    assert text == tokenizer.decode(load_split(tmp_path / "run/data", "train")[0]["prompt_ids"])
    assert run.generate(called[0], max_new_tokens=1)[0].prompt == [user("Q")]
