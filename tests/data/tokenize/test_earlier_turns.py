"""SFT scores every assistant turn."""

import pytest

from nbkit.data.pairs import load_pairs
from nbkit.data.tokenize.prepared import examples_in
from tests.data.samples import assistant, pair, system, user

TALK = [system("S"), user("Hi"), assistant("Hello"), user("Café?"), assistant("Oui 😀"), user("Q"), assistant("A")]


def earlier(result):
    (example,) = examples_in(result.train[:])
    return [result.tokenizer.decode(example.prompt[start:end]) for start, end in example.earlier]


@pytest.mark.parametrize(
    ("family", "written"),
    [("chatml", "{}<|im_end|>"), ("gemma", "{}<end_of_turn>"), ("mistral", " {}</s>"), ("base", " {}</s>")],
)
def test_each_turn_is_scored_from_its_cue_to_its_stop(prepare, family, written):
    result = prepare(family, [{"messages": TALK}], method="sft")
    assert earlier(result) == [written.format("Hello"), written.format("Oui 😀")]
    assert [text for text, scored in result.report.sample["chosen"] if scored][:-1] == earlier(result)


@pytest.mark.parametrize("source", [list, load_pairs])
def test_a_turn_of_no_weight_is_not_scored(prepare, source):
    talk = [*TALK[:2], {**TALK[2], "weight": 0}, *TALK[3:-1]]
    assert earlier(prepare("chatml", source([pair(talk)]), method="sft")) == ["Oui 😀<|im_end|>"]


def test_other_methods_score_the_answers_alone(prepare):
    result = prepare("chatml", [pair(TALK[:-1])])
    assert (earlier(result), "earlier" in result.train.column_names) == ([], False)


def test_the_turns_that_cutting_leaves_are_still_scored(prepare):
    whole = prepare("chatml", [{"messages": TALK}], method="sft").report.percentiles["max"]
    assert earlier(prepare("chatml", [{"messages": TALK}], method="sft", max_length=whole - 1)) == ["Oui 😀<|im_end|>"]
    talk = [user("x" * 200), assistant("Looking"), {"role": "tool", "content": "7"}, assistant("A")]
    assert earlier(prepare("chatml", [{"messages": talk}], method="sft", max_length=80)) == ["Looking<|im_end|>"]


def test_a_turn_that_the_template_rewrites_is_reported(prepare):
    result = prepare("thinking", [{"messages": TALK}], method="sft")
    assert earlier(result) == []
    assert "an earlier assistant turn is not scored" in result.warnings
