"""Recognising which column holds what. Where that is open to doubt, the user is asked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nbkit.data import column_names
from nbkit.data.formats import winners
from nbkit.data.formats.mapping import mapping_advice, named_columns
from nbkit.data.formats.messages import as_messages, spells_messages
from nbkit.data.formats.transcripts import is_templated, is_transcript
from nbkit.data.readers.cells import BadValue, Cells, is_blank, parse_cell
from nbkit.data.row_log import Dropped
from nbkit.errors import DataError

_LABELLED = "unpaired, with labels"


@dataclass
class Layout:
    name: str
    # pairs: two answer columns. ranked: one that lists them, best first. turns: two that hold a list, an item a turn.
    # labelled: one answer and whether it is good. single: one answer.
    shape: Literal["pairs", "ranked", "turns", "labelled", "single"]
    answers: tuple[str, ...]
    judge: winners.Judge | None = None  # None: the first answer is the better
    prompt: str | None = None
    addition: str | None = None
    system: str | None = None
    history: str | None = None
    scores: tuple[str, str] | None = None  # only compared, for a warning
    spelled: set[str] = field(default_factory=set)  # the columns that hold messages as JSON or Python text
    refused: list[str] = field(default_factory=list)  # the columns that must be empty
    unused: list[str] = field(default_factory=list)  # other columns that could be the prompt or a part of it

    @property
    def paired(self) -> bool:
        return self.shape not in ("labelled", "single")

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.system, self.history, self.prompt, self.addition, *self.answers) if name]


def recognise(titles: Mapping[str, str], sample: Sequence[Cells], mapping: Mapping[str, Any], source: str) -> Layout:
    """`titles` maps each column's key to its name as written. `mapping` comes from `checked_mapping`."""
    return _Recogniser(titles, sample, mapping, source).layout()


class _Recogniser:
    def __init__(
        self, titles: Mapping[str, str], sample: Sequence[Cells], mapping: Mapping[str, Any], source: str
    ) -> None:
        self.titles, self.sample, self.mapping, self.source = titles, sample, mapping, source
        self.free = titles.keys() - set(named_columns(mapping))

    def layout(self) -> Layout:
        for name in named_columns(self.mapping):
            if name not in self.titles and name not in self.mapping.get("ignore", []):
                raise self._unclear(f"`columns` names `{name}`, which {self.source} does not have.")
        layout = self._judged() or self._named() or self._unpaired()
        if layout is None:
            raise self._unclear(f"It is not clear which columns of {self.source} hold the better and the worse answer.")
        self.free -= set(layout.answers)
        layout.system = self._find("system", column_names.SYSTEM)
        self._find_prompt(layout)
        layout.spelled = {
            name for name in layout.columns if self._mostly(name, spells_messages) or not self._values(name)
        }
        layout.refused = [name for name in column_names.MEDIA + column_names.TEMPLATE_INPUTS if name in self.free]
        if layout.name == "plain":
            layout.name = self._nickname(layout)
        return layout

    def _judged(self) -> Layout | None:
        mapping = self.mapping
        if "answer_a" in mapping:
            answers = (mapping["answer_a"], mapping["answer_b"])
            if "winner" in mapping:
                return Layout("two answers and a winner", "pairs", answers, winners.by_winner(mapping))
            judge = winners.by_scores(mapping["score_a"], mapping["score_b"])
            return Layout("two scored answers", "pairs", answers, judge)
        if mapping.keys() & {"chosen", "rejected", "completion", "messages"} or self.free >= {"chosen", "rejected"}:
            return None
        if self.free.issuperset(column_names.SHP):
            judge = winners.by_winner({"winner": "labels", "a_wins": [1], "b_wins": [0]})
            return Layout("SHP", "pairs", column_names.SHP[:2], judge)
        if self.free.issuperset(column_names.HELPSTEER):
            return Layout("HelpSteer3", "pairs", column_names.HELPSTEER[:2], winners.by_sign(column_names.HELPSTEER[2]))
        if self.free.issuperset(column_names.ARENA):
            listed = self._mostly("response_a", lambda value: isinstance(value, list) or _spells_list(value))
            shape: Any = "turns" if listed else "pairs"
            return Layout("Chatbot Arena", shape, column_names.ARENA[:2], winners.by_flags(*column_names.ARENA[2:]))
        if self.free.issuperset(column_names.STACK_EXCHANGE):
            return Layout("Stack Exchange", "pairs", column_names.STACK_EXCHANGE)
        return None

    def _named(self) -> Layout | None:
        if self.mapping.keys() & {"completion", "messages"}:
            return None
        chosen, rejected = self._find("chosen", column_names.CHOSEN), self._find("rejected", column_names.REJECTED)
        if chosen and rejected:
            if self._mostly(chosen, _is_flag) and self.free & {"response_a", "response1", "response_1", "answer_a"}:
                raise self._unclear(
                    f"`{self.titles[chosen]}` in {self.source} seems to point at an answer, not be one."
                )
            if all([cells.get(chosen), cells.get(rejected)].count([]) == 1 for cells in self.sample):
                # This is how `load_pairs` returns labelled rows, which may come back as `data`.
                return Layout(_LABELLED, "labelled", (chosen, rejected), lambda cells: cells.get(chosen) != [])
            scores = next((pair for pair in column_names.TIED_SCORES if self.free.issuperset(pair)), None)
            return Layout("plain", "pairs", (chosen, rejected), scores=scores)
        if chosen or rejected:
            missing = "rejected" if chosen else "chosen"
            raise self._unclear(f"There is no column for the {missing} answer in {self.source}.")
        if "output" in self.free and self._mostly("output", _is_ranking):
            return Layout("Alpaca, best first", "ranked", ("output",))
        return None

    def _unpaired(self) -> Layout | None:
        answer = self.mapping.get("messages") or self._find("completion", column_names.COMPLETION)
        answer = answer or self._find("messages", column_names.CONVERSATION)
        label = self._find("label", column_names.LABEL)
        rivals = [
            name for name in self.free - {answer} if re.search(r"(response|answer|output|completion)_?\w?$", name)
        ]
        if label and rivals and "label" not in self.mapping:  # the label may say which of two answers is better
            return None
        if answer and label:
            return Layout(_LABELLED, "labelled", (answer,), lambda cells: winners.is_true(cells, label))
        return Layout("one answer a row", "single", (answer,)) if answer else None

    def _find_prompt(self, layout: Layout) -> None:
        whole = self._mostly(layout.answers[0], _holds_prompt)
        filled = [name for name in column_names.PROMPT if name in self.free and self._values(name)]
        if whole:  # other conversations are copies, answer and all
            filled = [name for name in filled if name not in column_names.CONVERSATION]
        empty = [name for name in column_names.PROMPT if name in self.free and not whole]
        layout.prompt = self.mapping.get("prompt") or next(iter(filled or empty), None)
        if layout.prompt is None and "history" in self.free:
            layout.prompt = "history"
        if layout.prompt is None and not whole and self._values(layout.answers[0]):
            raise self._unclear(f"It is not clear which column of {self.source} holds the prompt.")
        self.free.discard(layout.prompt or "")
        layout.addition = self._find("input", ("input",) if layout.prompt == "instruction" else ())
        layout.history = self._find("history", ("history",))
        if whole or "prompt" in self.mapping:
            return
        layout.unused = [name for name in column_names.PROMPT if name in self.free and name != layout.addition]
        for rival in layout.unused:
            if layout.prompt != "prompt" and self._values(rival) not in ([], self._values(layout.prompt or "")):
                both = f"`{self.titles[layout.prompt or '']}` and `{self.titles[rival]}`"
                raise self._unclear(
                    f'Both {both} in {self.source} could be the prompt; "input" joins one to the other.'
                )

    def _nickname(self, layout: Layout) -> str:
        if layout.prompt is None:
            return "whole conversations"
        if layout.answers[0] == "preferred_output":
            return "OpenAI"
        return {"conversations": "ShareGPT", "instruction": "Alpaca"}.get(layout.prompt, "plain")

    def _find(self, key: str, aliases: Sequence[str]) -> str | None:
        if key in self.mapping:
            return self.mapping[key]
        found = [name for name in aliases if name in self.free]
        if len(found) > 1 and found[0] != aliases[0]:
            first, second = (self.titles[name] for name in found[:2])
            raise self._unclear(f'Both `{first}` and `{second}` in {self.source} could be "{key}".')
        return found[0] if found else None

    def _values(self, column: str) -> list[Any]:
        return [cells[column] for cells in self.sample if not is_blank(cells.get(column))]

    def _mostly(self, column: str, test: Any) -> bool:
        values = self._values(column)
        return 2 * sum(map(test, values)) > len(values)

    def _unclear(self, problem: str) -> DataError:
        return DataError(f"{problem} {mapping_advice(self.titles)}")


def _spells_list(value: Any) -> bool:
    return isinstance(value, str) and re.match(r"""\s*\[\s*(["']|null|None)""", value) is not None


def _is_ranking(value: Any) -> bool:
    return _spells_list(value) or (isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict))


def _is_flag(value: Any) -> bool:
    return str(value).strip().lower() in ("a", "b", "0", "1", "2", "true", "false")


def _holds_prompt(answer: Any) -> bool:
    try:
        turns = as_messages(parse_cell(answer) if spells_messages(answer) else answer, "assistant")
    except (BadValue, Dropped):  # reported, with its row, when that is reached
        return not isinstance(answer, dict)
    return any(t["role"] != "assistant" or is_transcript(t["content"]) or is_templated(t["content"]) for t in turns[:1])
