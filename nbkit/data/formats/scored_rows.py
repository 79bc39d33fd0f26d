"""Pairs from data that has one scored answer a row. A prompt's rows may lie anywhere, so they are sorted on disk."""

import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from nbkit.data.example import Conversation, Example
from nbkit.data.formats.winners import average, best_and_worst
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
        """Each prompt's best answer against its worst, numbered as its first row. An answer's ratings are averaged."""
        query = "SELECT min(row) OVER (PARTITION BY prompt), row, score, example FROM answers ORDER BY 1, 2"
        for first, group in groupby(self._store.execute(query), lambda found: found[0]):
            rated, ratings = list(group), defaultdict(list)
            for _, _, score, content in rated:
                ratings[content].append(score)
            try:
                used = best_and_worst({content: average(scores) for content, scores in ratings.items()}, best_only)
                why = "not the best answer" if best_only else "neither the best nor the worst answer"
            except Dropped as reason:
                used, why = [], str(reason)
            for row in (row for _, row, _, content in rated if content not in used):
                row_log.drop(why, row)
            if used:
                prompts, tools, answers = zip(*map(json.loads, used), strict=True)
                yield Example(prompts[0], answers, (0, 1)[: len(used)], first, tools=tuple(tools[0]))

    def close(self) -> None:
        self._store.close()
