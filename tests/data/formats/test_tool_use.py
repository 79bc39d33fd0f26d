"""Tool calls and reasoning in conversations."""

import json

import datasets
import pytest

from nbkit.data.pairs import load_pairs
from tests.data.samples import (
    CLOCK,
    assistant,
    calling,
    numbered,
    pair,
    row,
    user,
    write,
)

CALL = calling("read_clock", zone="Oslo", ahead=1.5)
FUNCTION = CALL["tool_calls"][0]["function"]
AS_TEXT = {**FUNCTION, "arguments": json.dumps(FUNCTION["arguments"])}
RESULT = {"role": "tool", "content": "14:05"}
TOOL_ROWS = {
    "transformers": row([user("Q"), CALL, RESULT], [CALL], tools=[CLOCK]),
    "openai": {
        "input": {"messages": [user("Q"), {**assistant(None), "function_call": AS_TEXT}, RESULT], "tools": [CLOCK]},
        "preferred_output": [{"role": "assistant", "tool_calls": [{"function": AS_TEXT}]}],
        "non_preferred_output": [assistant("bad")],
    },
    "sharegpt": {
        "conversations": [
            {"from": speaker, "value": text}
            for speaker, text in (("human", "Q"), ("function_call", json.dumps(FUNCTION)), ("observation", "14:05"))
        ],
        "chosen": {"from": "function_call", "value": json.dumps([FUNCTION])},
        "rejected": {"from": "gpt", "value": "bad"},
        "tools": json.dumps([CLOCK["function"]]),
    },
}


@pytest.mark.parametrize("spelling", TOOL_ROWS)
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_tools_in_every_spelling_keep_their_types(tmp_path, spelling, kind):
    pairs = load_pairs(write(tmp_path / f"p.{kind}", [TOOL_ROWS[spelling]]))
    expected = row([user("Q"), CALL, RESULT], [CALL], [assistant("bad")], tools=[CLOCK])
    assert (list(pairs), list(load_pairs(pairs)), pairs.warnings) == ([expected], [expected], [])


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_arguments_under_another_name_are_read(key):
    turn = {"role": "assistant", "tool_calls": [{"name": FUNCTION["name"], key: FUNCTION["arguments"]}]}
    assert load_pairs([row(chosen=[turn])])[0]["chosen"] == [CALL]


@pytest.mark.parametrize("arguments", ['{"zone": Oslo', '{"zone": "Oslo" "ahead": 1}', "Oslo", [1]])
def test_a_call_that_no_template_can_write_is_dropped_and_counted(arguments):
    broken = {"role": "assistant", "tool_calls": [{"function": {**FUNCTION, "arguments": arguments}}]}
    pairs = load_pairs([row(chosen=[CALL], rejected=[broken]), row()])
    assert (list(pairs), pairs.dropped_rows) == ([pair()], {"call with unreadable arguments": [1]})
    ranked = [{"prompt": "Q", "answers": [first, "good", "bad"], "ranks": [1, 2, 3]} for first in (broken, None)]
    assert load_pairs(ranked).dropped_rows == pairs.dropped_rows


def test_the_nulls_that_arrow_pads_arguments_with_are_left_out():
    calls = [calling("read_clock", zone="Oslo"), calling("ring", times=2)]
    pairs = load_pairs(datasets.Dataset.from_list([row(chosen=[call]) for call in calls]))
    assert [item["chosen"] for item in pairs] == [[call] for call in calls]
    assert "arguments that are null" in pairs.warnings[0]


def test_reasoning_may_first_appear_late_and_as_a_block():
    blocks = [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "good"}]
    pairs = load_pairs(iter([*numbered(600), row(chosen=[assistant(blocks)])]))
    assert (pairs[0], pairs[-1]["chosen"]) == (pair("Q0"), [{**assistant("good"), "reasoning_content": "why"}])
    assert pairs.rows == list(range(1, 602))
