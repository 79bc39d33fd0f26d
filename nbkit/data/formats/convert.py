"""One row as a prompt and its answers, given the layout."""

from collections.abc import Callable
from typing import Any, TypeVar

from nbkit.data import column_names
from nbkit.data.example import Conversation, Example
from nbkit.data.formats.layouts import Layout
from nbkit.data.formats.messages import Turns, as_history, as_messages, as_text, message, spells_messages
from nbkit.data.formats.transcripts import from_whole_texts
from nbkit.data.formats.winners import comparable
from nbkit.data.readers.cells import BadValue, Cells, is_blank, parse_cell
from nbkit.data.row_log import Dropped, RowLog

T = TypeVar("T")

_ASKERS = ("system", "user")


def convert(row: int, cells: Cells, layout: Layout, chosen_only: bool, row_log: RowLog) -> Conversation:
    """Raises Dropped for a row that holds no preference, and BadValue for one that is malformed."""
    return _Converter(row, cells, layout, row_log).example(chosen_only)


class _Converter:
    def __init__(self, row: int, cells: Cells, layout: Layout, row_log: RowLog) -> None:
        self.row, self.cells, self.layout, self.row_log = row, cells, layout, row_log

    def example(self, chosen_only: bool) -> Conversation:
        self._refuse_other_inputs()
        first_wins = self.layout.judge is None or self.layout.judge(self.cells)
        if chosen_only and not first_wins and not self.layout.paired:
            raise Dropped("labelled as bad")
        answers = self._answers()
        if not first_wins:
            answers.reverse()
        if chosen_only or not self.layout.paired:
            del answers[1:]
        if not all(answers):
            raise Dropped("null answer" if None in answers else "empty answer")
        prompt, replies = self._separate(self._prompt(), [answer for answer in answers if answer])
        prompt = self._with_context(self._before_answer(prompt, replies))
        _check(prompt, replies)
        self._repair_surrogates(prompt, *replies)
        self._compare_scores()
        first_rank = 0 if first_wins or self.layout.paired else 1
        return Example(prompt, tuple(replies), tuple(range(first_rank, first_rank + len(replies))), self.row)

    def _refuse_other_inputs(self) -> None:
        for name in self.layout.refused:
            if not is_blank(self.cells.get(name)) and self.cells[name] not in ("[]", "{}", "null"):
                why = (
                    "nbkit trains on text only"
                    if name in column_names.MEDIA
                    else "nbkit does not pass it to the template"
                )
                raise BadValue(
                    f'`{name}` is filled, but {why}. To train without it, set columns={{"ignore": "{name}"}}.'
                )

    def _read(self, column: str, reader: Callable[[Any], T], structured: bool = False) -> T | None:
        """None for a cell that is null, or has a null inside."""
        value = self.cells.get(column)
        try:
            if structured and isinstance(value, str) and value.lstrip().startswith("["):
                value = parse_cell(value)
            elif column in self.layout.spelled:
                value = parse_cell(value) if spells_messages(value) or value == "[]" else value  # type: ignore[arg-type]
            elif spells_messages(value):
                self.row_log.flag(
                    f"`{column}` looks like messages, but is read as text, as in the other rows.", self.row
                )
            if self.layout.shape == "turns" and isinstance(value, list) and len(value) > 1:
                raise Dropped("several turns")
            return None if value is None else reader(value)
        except Dropped as reason:
            if str(reason) != "null":
                raise
            return None
        except BadValue as error:
            raise BadValue(f"`{column}` {error}") from None

    def _answers(self) -> list[Turns | None]:
        if self.layout.shape != "ranked":
            listed = self.layout.shape == "turns"
            return [
                self._read(name, lambda value: as_messages(value, "assistant"), listed) for name in self.layout.answers
            ]
        ranking = self._read(self.layout.answers[0], _as_ranking, structured=True)
        if ranking and len(ranking) < 2:
            raise Dropped("only one answer")
        if ranking and len(ranking) > 2:
            self.row_log.flag("more than two answers are ranked. The best and the worst are used.", self.row)
        return [ranking[0], ranking[-1]] if ranking else [None, None]

    def _prompt(self) -> Turns | None:
        if self.layout.prompt is None:
            return []
        prompt = self._read(self.layout.prompt, lambda value: as_messages(value, "user"), self.layout.shape == "turns")
        for name in self.layout.unused:
            if not is_blank(self.cells.get(name)) and self.cells[name] != self.cells.get(self.layout.prompt):
                advice = f'To join it to `{self.layout.prompt}`, set columns={{"input": "{name}"}}.'
                self.row_log.flag(f"`{name}` is filled but not used. {advice}", self.row)
        addition = self._read(self.layout.addition, as_text) if self.layout.addition else None
        if addition and addition.strip():
            *earlier, last = prompt or [message("user", "")]
            return [*earlier, message(last["role"], f"{last['content']}\n{addition}" if last["content"] else addition)]
        return prompt

    def _separate(self, prompt: Turns | None, answers: list[Turns]) -> tuple[Turns, list[Turns]]:
        """Take the prompt out of answers that repeat or contain it."""
        prompt, answers = from_whole_texts(prompt, answers)
        if all(answer[0]["role"] not in _ASKERS for answer in answers):
            if prompt is None:
                raise Dropped("null prompt")
            return prompt, answers
        given = prompt or []
        if len(answers) == 1 and answers[0][-1]["role"] != "assistant":
            last = max((at for at, turn in enumerate(answers[0]) if turn["role"] == "assistant"), default=None)
            if last is not None:
                self.row_log.flag("the turns after the last answer were left out.", self.row)
                answers = [answers[0][: last + 1]]
        own, replies = _where_they_part([turns if turns[0]["role"] in _ASKERS else given + turns for turns in answers])
        if given[-len(own) :] == own:
            return given, replies
        if given and given[-1]["role"] != "user" and own[0]["role"] != "system" and own[0] != given[0]:
            return given + own, replies
        if given and not any(given[-1]["content"].strip() in turn["content"] for turn in own):
            self.row_log.flag(
                f"`{self.layout.prompt}` differs from the conversations' prompt, which is used.", self.row
            )
        return own, replies

    def _before_answer(self, prompt: Turns, replies: list[Turns]) -> Turns:
        if prompt[-1:] in replies:  # a column of conversations that also holds one of the answers
            return prompt[:-1]
        if prompt and prompt[-1]["role"] == "assistant":
            self.row_log.flag("the prompt ends with an assistant turn, so the answer is a second one.", self.row)
        return prompt

    def _with_context(self, prompt: Turns) -> Turns:
        layout = self.layout
        if layout.history and not is_blank(self.cells.get(layout.history)):
            history = self._read(layout.history, as_history, structured=True)
            if history is None:
                raise Dropped("null prompt")
            if prompt[: len(history)] != history:
                prompt = history + prompt
        system = self._read(layout.system, lambda value: as_messages(value, "system")) if layout.system else None
        if not system or is_blank(system[0]["content"]) or prompt[: len(system)] == system:
            return prompt
        if prompt and prompt[0]["role"] == "system":
            self.row_log.flag(
                f"the conversation has its own system message, so `{layout.system}` is not used.", self.row
            )
            return prompt
        return system + prompt

    def _repair_surrogates(self, *conversations: Turns) -> None:
        for turns in conversations:
            for turn in turns:
                try:
                    turn["content"].isascii() or turn["content"].encode()
                except UnicodeEncodeError:
                    turn["content"] = turn["content"].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                    if "\ufffd" in turn["content"]:
                        self.row_log.flag("half of a character (a lone surrogate) was replaced with \ufffd.", self.row)

    def _compare_scores(self) -> None:
        chosen, rejected = (comparable(self.cells.get(name)) for name in self.layout.scores or ("", ""))
        if isinstance(chosen, float) and isinstance(rejected, float) and chosen <= rejected:
            problem = "the two answers have tied scores" if chosen == rejected else "the rejected answer scores higher"
            self.row_log.flag(f"{problem}. They are kept, since the data names the chosen one.", self.row)


def _as_ranking(value: Any) -> list[Turns]:
    return [as_messages(answer, "assistant") for answer in (value if isinstance(value, list) else [value])]


def _where_they_part(conversations: list[Turns]) -> tuple[Turns, list[Turns]]:
    first, length = conversations[0], 0
    while all(length < len(turns) - 1 and turns[length] == first[length] for turns in conversations):
        length += 1
    if any(turns[length]["role"] != "assistant" for turns in conversations):
        shortest = min(map(len, conversations))
        raise Dropped("empty answer" if first[:shortest] == conversations[-1][:shortest] else "different prompts")
    return first[:length], [turns[length:] for turns in conversations]


def _check(prompt: Turns, replies: list[Turns]) -> None:
    asked = [turn for turn in prompt if turn["role"] != "system"]
    if not asked or not asked[-1]["content"].strip():
        raise Dropped("empty prompt")
    if any(reply[-1]["role"] != "assistant" or not reply[-1]["content"].strip() for reply in replies):
        raise Dropped("empty answer")
    if len(replies) == 2 and replies[0] == replies[1]:
        raise Dropped("identical answers")
