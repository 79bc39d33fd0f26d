"""A file's first rows, and what its columns seem to hold."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nbkit.data.formats.nested import leaves
from nbkit.data.formats.winners import comparable
from nbkit.data.readers.cells import Cells, is_blank

_NOT_TEXT = re.compile(r"(^|[._])(u?u?id|idx|index|hash|model|name|type|status|len(gth)?|tokens|time|url)s?([._]|$)")
_NUMBERED_ANSWER = re.compile(
    r"((resp|answer|output|compl|gener|reply|cand|option|summary|text|conv|model)[a-z]*_?(\d|[ab]|left|right)"
    r"|(^|\.)([ab]|left|right|first|second)(_[a-z]+)?)(\.text|\.content)?$"
)


class Sample(NamedTuple):
    file: str
    titles: dict[str, str]  # each column's key, and its name as written
    rows: list[Cells]

    def values(self, column: str) -> list[Any]:
        return [cells[column] for cells in self.rows if not is_blank(cells.get(column))]

    def mostly(self, column: str, test: Callable[[Any], bool]) -> bool:
        values = self.values(column)
        return 2 * sum(map(test, values)) > len(values)

    def holds_text(self, column: str) -> bool:
        """Whether it could be a prompt or an answer, and not an id, a number, a verdict or a container."""
        return self.mostly(column, _is_text) and not self.is_bookkeeping(column)

    def is_bookkeeping(self, column: str) -> bool:
        return bool(_NOT_TEXT.search(column)) and not self.mostly(column, _has_words)

    def numbered_answers(self, columns: Iterable[str]) -> list[str]:
        """In the order of their names, such as `response_a` and `response_b`."""
        return sorted(filter(self.holds_text, filter(_NUMBERED_ANSWER.search, columns)))


def is_flag(value: Any) -> bool:
    return str(value).strip().lower() in ("a", "b", "0", "1", "2", "true", "false")


def _has_words(value: Any) -> bool:
    return any(str(item).count(" ") > 1 for item in leaves(value))


def _is_text(value: Any) -> bool:
    if isinstance(value, str):
        return not is_flag(value) and not isinstance(comparable(value), float)
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))
