"""An example as the texts that the tokenizer gets: templated once, with one start token and one end token."""

import re
from typing import NamedTuple

from nbkit.data.example import Conversation
from nbkit.data.formats.messages import Message, Turns, message
from nbkit.data.formats.transcripts import is_templated, parse_templated, without_end_marks
from nbkit.data.row_log import Dropped, RowLog
from nbkit.data.tokenize.templates import QUESTION, SYSTEM, Chat

_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class Texts(NamedTuple):
    prompt: str
    wholes: list[str]  # the prompt with each answer


class Renderer:
    def __init__(self, chat: Chat, row_log: RowLog) -> None:
        self.chat, self.row_log = chat, row_log
        self.bos = chat.tokenizer.bos_token or ""
        self.stops = tuple(filter(None, (chat.decode([number]) for number in chat.stop_ids)))
        question = [message("user", QUESTION)]
        opened = chat.render(question, open_answer=True)
        self.after_question = opened.rpartition(QUESTION)[2]
        starts = [opened, chat.render([message("system", SYSTEM), *question], True) if chat.takes_system else ""]
        tags = [_TAG.match(text.removeprefix(self.bos).lstrip()) for text in starts]
        # SmolLM2's start token also opens each turn.
        self.bos_opens_turns = bool(self.bos) and self.bos in self.after_question
        self.openings = (self.bos,) if self.bos_opens_turns else tuple(tag[0] for tag in tags if tag)
        self.start = self.bos if opened.startswith(self.bos) and not self.bos_opens_turns else ""

    def tidy(self, example: Conversation) -> Conversation:
        """The example without what the template would add again."""
        row, prompt, answers = example.row, example.prompt, list(example.answers)
        text = prompt[-1]["content"]
        if not self._is_rendered(prompt) and prompt[-1]["role"] == "user" and is_templated(text):
            turns = parse_templated(text)
            if len(prompt) == 1 + (prompt[0]["role"] == "system") and turns:
                self.row_log.flag("the text had chat template marks, which were replaced with this model's.", row)
                prompt = prompt[:-1] + turns
                answers = [[message(t["role"], without_end_marks(t["content"])) for t in answer] for answer in answers]
        if not self._is_rendered(prompt):
            prompt = [self._without_marks(turn, row) for turn in prompt]
        answers = [[self._without_marks(turn, row) for turn in answer] for answer in answers]
        if any(not answer[-1]["content"].strip() for answer in answers):
            raise Dropped("empty answer")
        return example.rewritten(prompt, answers)

    def render(self, example: Conversation) -> Texts:
        answers = example.answers
        if self._is_rendered(example.prompt):
            if any(len(answer) > 1 for answer in answers):
                raise Dropped("several turns after a templated prompt")
            self.row_log.flag("the text already has this model's chat template, so it is used as it is.", example.row)
            return self._as_written(example.prompt[0]["content"], [answer[-1]["content"] for answer in answers])
        prompt = example.prompt
        if not self.chat.takes_system and any(turn["role"] == "system" for turn in prompt):
            self.row_log.flag("the system message joined the user's, since the chat template takes none.", example.row)
            prompt = _fold_system(prompt)
        try:
            texts = Texts(self.chat.render(prompt, True), [self.chat.render(prompt + answer) for answer in answers])
        except Exception as error:  # a template can raise anything
            self.row_log.note(f"The chat template refused some rows: {error!s:.200}")
            raise Dropped("refused by the chat template") from None
        for answer, whole in zip(answers, texts.wholes, strict=True):
            opening = answer[-1]["content"].strip().removeprefix("<think>").partition("</think>")[0].strip()[:24]
            if opening not in whole:
                self.row_log.flag("the chat template leaves out part of an answer, such as its reasoning.", example.row)
        return texts

    def earlier_turns(self, example: Conversation, text: str) -> list[tuple[int, int]]:
        """Where the prompt's `text` has an assistant turn just as the model would have generated it."""
        spans = []
        for at, turn in enumerate(example.prompt):
            if turn["role"] != "assistant" or not any(said["role"] == "user" for said in example.prompt[:at]):
                continue
            opened, (whole,) = self.render(example.rewritten(example.prompt[:at], [[turn]]))
            end = max(whole.rfind(stop) + len(stop) for stop in self.stops)
            if end > len(opened) and whole.startswith(opened) and text.startswith(whole[:end]):
                spans.append((len(opened), end))
            else:
                self.row_log.flag(
                    "an earlier assistant turn is not scored, since the chat template writes it differently once "
                    "another follows. To train on it, give it a row of its own that ends with it.",
                    example.row,
                )
        return spans

    def _is_rendered(self, prompt: Turns) -> bool:
        if len(prompt) != 1:
            return False
        text, cue = prompt[0]["content"].strip(), self.after_question.strip()
        body = text.removeprefix(self.start).removeprefix(self.start).lstrip()
        # A question that only mentions a tag has no second one.
        return (body.startswith(self.openings) and len(_TAG.findall(body)) + body.count("[/INST]") > 1) or (
            bool(cue) and text.endswith(self.after_question.rstrip())
        )

    def _as_written(self, prompt: str, answers: list[str]) -> Texts:
        prompt = self.start + prompt
        while self.bos and prompt.startswith(self.bos * 2):
            prompt = prompt.removeprefix(self.bos)
        # A prompt that stops at the end of the user's turn still needs the cue for the answer.
        closing = next((stop for stop in self.stops if self.after_question.startswith(stop)), None)
        if closing and prompt.rstrip().endswith(closing) and not answers[0].lstrip().startswith(self.openings):
            prompt = prompt.rstrip().removesuffix(closing) + self.after_question
        return Texts(prompt, [prompt + answer + self.chat.ending for answer in answers])

    def _without_marks(self, turn: Message, row: int) -> Message:
        text = turn["content"]
        while self.start and text.startswith(self.start):
            text = text.removeprefix(self.start)
        while text.rstrip().endswith(self.stops):
            text = text.rstrip()
            text = text.removesuffix(next(stop for stop in self.stops if text.endswith(stop)))
        if len(text) < len(turn["content"]):
            self.row_log.flag("a start or end token was taken out of the text, since the template adds its own.", row)
        if any(stop in text for stop in self.stops):
            self.row_log.flag("a message has an end token in its middle, which the model reads as a stop.", row)
        return message(turn["role"], text)


def _fold_system(prompt: Turns) -> Turns:
    folded: Turns = []
    waiting = ""
    for turn in prompt:
        if turn["role"] == "system":
            waiting += turn["content"] + "\n\n"
        elif turn["role"] == "user":
            folded.append(message("user", waiting + turn["content"]))
            waiting = ""
        else:
            folded.append(turn)
    return [*folded, message("user", waiting.rstrip())] if waiting else folded
