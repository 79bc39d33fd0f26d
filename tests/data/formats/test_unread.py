"""The warning about text that is left unread."""

import re

import pytest

from nbkit.data.pairs import load_pairs
from tests.data.samples import (
    numbered,
    row,
    user,
)


def test_unread_text_is_named_but_not_ids_numbers_or_copies():
    quiet = {"id": "a1f", "model": "m-1", "seconds": "2.5", "copy": "good", "meta": {"created_at": "2024-01-02T10:00Z"}}
    rows = [row(**quiet), row(source="Il pleut à verse."), row(meta={"note": "See above"})]
    rows += [*numbered(200), row([{**user("Q"), "name": "Ada"}])]
    (warning,) = load_pairs(rows).warnings
    assert re.findall(r"`(\S+)` \(row (\d+)\)", warning) == [("source", "2"), ("meta.note", "3"), ("name", "204")]
    assert load_pairs(rows, columns={"ignore": ["source", "meta", "name"]}).warnings == []


@pytest.mark.parametrize("value", ["12, 15, 19", "2 + 2 = ?"])
def test_unread_text_without_letters_is_named(value):
    figures = dict(
        zip("abcdefg", ["$1,200.50", "-3e-4", "45 %", "2024-01-02 10:00:05", "—", "4/5", "18-24"], strict=True)
    )
    assert re.findall(r"`(\S+)` \(row", load_pairs([row(given=value, **figures)]).warnings[0]) == ["given"]


def test_an_unread_verdict_beside_its_status_is_named():
    cells = row(**{"check.responses": ["swap them"], "check.responses.status": ["submitted"]})
    assert "`check.responses`" in load_pairs([cells]).warnings[0]
