"""What a refusal says about columns, and the mapping that it suggests."""

import json
import re

import pytest

from nbkit.data.pairs import load_pairs
from nbkit.errors import DataError
from tests.data.samples import (
    TWO,
    assistant,
    pair,
    refusal,
    user,
)


@pytest.mark.parametrize(
    "cells",
    [
        {"q": "Q", "answer_a_id": "a1", "answer_b_id": "b1", "answer_a": "bad", "answer_b": "good", "winner": "B"},
        {"question": "Q", "worst_answer": "bad", "best_answer": "good", "best_score": 9},
        {
            "conversation_a": [user("Q"), assistant("bad")],
            "conversation_b": [user("Q"), assistant("good")],
            "won_by_vote": "b",
        },
        {"prompt": "Q", "reply_a": {"text": "bad", "score": 1}, "reply_b": {"text": "good", "score": 2}},
        {"ask": "Q", "models": ["m", "n"], "tries": [{"out": "bad", "reward": 0}, {"out": "good", "reward": 1}]},
        {
            **TWO,
            "best_suggestion": "answer1",
            "best": [{"user_id": "u", "value": "answer2"}],
            "longest": [{"user_id": "u", "value": "answer1"}],
        },
        {**TWO, "pw": "right", "annotator": 1},
        {"ask": "Q", "incorrect": "bad", "correct": "good"},
        {"prompt": "Q", "score_2": 5, "score_1": 1, "output_2": "good", "output_1": "bad"},
        {"prompt": "Q", "drafts": ["bad", "good"], "draft_rewards": [0.1, 0.7]},
    ],
)
def test_a_suggested_mapping_gives_the_right_pair(cells):
    suggested = json.loads(re.search(r"set columns=(\{.*\})", refusal([cells]))[1])
    assert list(load_pairs([cells], columns=suggested)) == [pair()]


def test_a_bad_score_is_named_by_its_own_column():
    columns = {"answers": ["answer1", "answer2"], "scores": ["first", "second"]}
    with pytest.raises(DataError, match="`second` is 'high', where a number"):
        load_pairs([{**TWO, "first": 1, "second": "high"}], columns=columns)


def test_a_mapping_that_makes_no_pairs_is_not_suggested():
    assert "set columns" not in refusal([{"prompt": "Q", "best_answer": "same", "worst_answer": "same"}])
