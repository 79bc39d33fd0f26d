"""One row as a prompt and its answers, given the layout."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from nbkit.data import names
from nbkit.data.layouts import Layout
from nbkit.data.ledger import Dropped, Ledger
from nbkit.data.messages import Message, as_history, as_messages, as_text, message, spells_messages
from nbkit.data.transcripts import is_templated, is_transcript, parse_transcript, split_shared
from nbkit.data.values import BadValue, Cells, is_blank, parse_cell
from nbkit.data.winners import comparable

T = TypeVar("T")
Turns = list[Message]


class Pair(NamedTuple):
    """In unpaired data one of the answers is an empty list."""

    row: int
    prompt: Turns
    chosen: Turns
    rejected: Turns


def convert(row: int, cells: Cells, layout: Layout, chosen_only: bool, ledger: Ledger) -> Pair:
    """Raises Dropped for a row that holds no preference, and BadValue for one that is malformed."""
    return _Converter(row, cells, layout, ledger).pair(chosen_only)


class _Converter:
    def __init__(self, row: int, cells: Cells, layout: Layout, ledger: Ledger) -> None:
        self.row, self.cells, self.layout, self.ledger = row, cells, layout, ledger

    def pair(self, chosen_only: bool) -> Pair:
        self._refuse_other_inputs()
        first_wins = self.layout.judge is None or self.layout.judge(self.cells)
        if chosen_only and not first_wins and not self.layout.paired:
            raise Dropped("labelled as bad")
        answers = self._answers()
        if not first_wins:
            answers.reverse()
        if chosen_only and not all(answers[1:]):
            del answers[1:]
        if not all(answers):
            raise Dropped("null answer" if None in answers else "empty answer")
        prompt, replies = _separate(self._prompt(), [answer for answer in answers if answer])
        prompt = self._with_context(prompt)
        replies = replies[:1] if chosen_only else replies
        _check(prompt, replies)
        self._repair_surrogates(prompt, *replies)
        self._compare_scores()
        if len(replies) == 2:
            return Pair(self.row, prompt, *replies)
        is_good = first_wins or self.layout.paired
        return Pair(self.row, prompt, replies[0] if is_good else [], [] if is_good else replies[0])

    def _refuse_other_inputs(self) -> None:
        for name in self.layout.refused:
            if not is_blank(self.cells.get(name)) and self.cells[name] not in ("[]", "{}", "null"):
                why = "nbkit trains on text only" if name in names.MEDIA else "nbkit does not pass it to the template"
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
                self.ledger.flag(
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
            self.ledger.flag("more than two answers are ranked. The best and the worst are used.", self.row)
        return [ranking[0], ranking[-1]] if ranking else [None, None]

    def _prompt(self) -> Turns | None:
        if self.layout.prompt is None:
            return []
        prompt = self._read(self.layout.prompt, lambda value: as_messages(value, "user"), self.layout.shape == "turns")
        addition = self._read(self.layout.addition, as_text) if self.layout.addition else None
        if addition and addition.strip():
            *earlier, last = prompt or [message("user", "")]
            return [*earlier, message(last["role"], f"{last['content']}\n{addition}" if last["content"] else addition)]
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
            self.ledger.flag(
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
                        self.ledger.flag("half of a character (a lone surrogate) was replaced with \ufffd.", self.row)

    def _compare_scores(self) -> None:
        chosen, rejected = (comparable(self.cells.get(name)) for name in self.layout.scores or ("", ""))
        if isinstance(chosen, float) and isinstance(rejected, float) and chosen <= rejected:
            problem = "the two answers have tied scores" if chosen == rejected else "the rejected answer scores higher"
            self.ledger.flag(f"{problem}. They are kept, since the data names the chosen one.", self.row)


def _as_ranking(value: Any) -> list[Turns]:
    return [as_messages(answer, "assistant") for answer in (value if isinstance(value, list) else [value])]


def _bare_text(turns: Turns | None, role: str) -> str:
    return turns[0]["content"] if turns and len(turns) == 1 and turns[0]["role"] == role else ""


def _separate(prompt: Turns | None, answers: list[Turns]) -> tuple[Turns, list[Turns]]:
    """Take the prompt out of answers that repeat or contain it."""
    question, texts = _bare_text(prompt, "user"), [_bare_text(answer, "assistant") for answer in answers]
    shared = split_shared(texts[0], texts[-1]) if texts[0] and texts[-1] else None
    if shared and (not prompt or question.strip() in shared[0]):
        question, texts = shared[0], list(shared[1 : 1 + len(texts)])
        prompt, answers = [message("user", question)], [[message("assistant", text)] for text in texts]
    if question.rstrip().endswith("Assistant:") and is_transcript(question) and not is_templated(question):
        replies = [[{**turn, "content": turn["content"].removeprefix(" ")} for turn in answer] for answer in answers]
        return parse_transcript(question.rstrip())[:-1], replies
    if not any(answer[0]["role"] in ("system", "user") for answer in answers):
        if prompt is None:
            raise Dropped("null prompt")
        return prompt, answers
    # Whole conversations. The prompt ends where they part, or before their last turn.
    length = 0
    while all(length < len(answer) - 1 and answer[length] == answers[0][length] for answer in answers):
        length += 1
    if any(answer[length]["role"] != "assistant" for answer in answers):
        raise Dropped("different prompts" if answers[0][: length + 1] != answers[-1][: length + 1] else "empty answer")
    own = answers[0][:length]
    leads_in = prompt and prompt[-1]["role"] != "user" and own[:1] != prompt[:1] and own[0]["role"] != "system"
    return (prompt + own if prompt and leads_in else own), [answer[length:] for answer in answers]


def _check(prompt: Turns, replies: list[Turns]) -> None:
    if not any(turn["role"] != "system" and turn["content"].strip() for turn in prompt):
        raise Dropped("empty prompt")
    if any(reply[-1]["role"] != "assistant" or not reply[-1]["content"].strip() for reply in replies):
        raise Dropped("empty answer")
    if len(replies) == 2 and replies[0] == replies[1]:
        raise Dropped("identical answers")
