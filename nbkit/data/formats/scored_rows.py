"""Pairs from data that has one scored answer a row. A prompt's rows may lie anywhere, so they are sorted on disk."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from itertools import groupby

from nbkit.data.example import Conversation, Example
from nbkit.data.formats.winners import best_and_worst
from nbkit.data.row_log import Dropped, RowLog


class ScoredRows:
    def __init__(self) -> None:
        self._store = sqlite3.connect("")  # a temporary file, gone when this closes
        self._store.execute("CREATE TABLE answers (prompt, row, score, example)")

    def add(self, example: Conversation, score: float) -> None:
        prompt = hashlib.sha256(json.dumps([example.prompt, example.tools]).encode()).digest()
        content = json.dumps([example.prompt, example.tools, example.answers[0]])
        self._store.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", (prompt, example.row, score, content))

    def examples(self, best_only: bool, row_log: RowLog) -> Iterator[Conversation]:
        """Each prompt's best answer against its worst, numbered as its first row."""
        query = "SELECT min(row) OVER (PARTITION BY prompt), row, score, example FROM answers ORDER BY 1, 2"
        for first, group in groupby(self._store.execute(query), lambda found: found[0]):
            _, rows, scores, contents = zip(*group, strict=True)
            try:
                places = best_and_worst(dict(enumerate(scores)), best_only)
                prompts, tools, answers = zip(*(json.loads(contents[place]) for place in places), strict=True)
                example = Example(prompts[0], answers, (0, 1)[: len(places)], first, tools=tuple(tools[0]))
                if example.has_twins:
                    raise Dropped("identical answers")
            except Dropped as reason:
                for row in rows:
                    row_log.drop(str(reason), row)
                continue
            for row in (row for place, row in enumerate(rows) if place not in places):
                row_log.drop("not the best answer" if best_only else "neither the best nor the worst answer", row)
            yield example

    def close(self) -> None:
        self._store.close()
