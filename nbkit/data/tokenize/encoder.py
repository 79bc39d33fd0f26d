"""Examples as token ids, split at the end of the generation prompt, and fitted to a length."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from nbkit.data.example import Conversation, Tokens
from nbkit.data.row_log import Dropped, RowLog
from nbkit.data.tokenize.chat import Chat
from nbkit.data.tokenize.rendering import Renderer, Texts
from nbkit.errors import DataError

CUT = "the pair is over the length limit and was cut: old turns first, then the middle of the prompt, then of answers."
_FRAME = 2  # tokens on each side of an image
_STRADDLING = 4  # at most so many of a prompt's last tokens merge with an answer's first


class Encoder:
    def __init__(self, chat: Chat, limit: int | None, cut: bool, every_turn: bool, row_log: RowLog) -> None:
        self.every_turn = every_turn  # whether earlier assistant turns are scored
        self.chat, self.limit, self.cut, self.row_log = chat, limit, cut, row_log
        self.renderer = Renderer(chat, row_log)
        self.ending_length = len(chat.encode([self.renderer.ending])[0])

    def encode(self, examples: list[Conversation]) -> Iterator[tuple[Conversation, Tokens, Tokens | None]]:
        """Each usable example, its whole ids, and the ids to train on: None if it was dropped for its length."""
        rendered = []
        for example in examples:
            try:
                tidy = self.renderer.tidy(example)
                rendered.append((example, tidy, self.renderer.render(tidy)))
            except Dropped as reason:
                self.row_log.drop(str(reason), example.row)
        flat = [text for _, _, texts in rendered for text in (texts.prompt, *texts.wholes)]
        encoded = iter(self.chat.encode(flat) if flat else [])
        for example, tidy, texts in rendered:
            ids = self._split(tidy, texts, next(encoded), [next(encoded) for _ in texts.wholes])
            if not ids.prompt or ids.has_twins or not any(ids.answers):
                self.row_log.drop("identical once templated" if ids.prompt else "empty prompt", example.row)
                continue
            try:
                yield example, ids, self._fit(tidy, texts.prompt, ids)
            except Dropped as reason:
                self.row_log.drop(str(reason), example.row)
                yield example, ids, None

    def _split(self, example: Conversation, texts: Texts, prompt: list[int], wholes: list[list[int]]) -> Tokens:
        """The renderer's rule was kept in text. Here it is checked on the ids, which are what is trained on."""
        length = min(len(prompt) if whole[: len(prompt)] == prompt else _shared(prompt, whole) for whole in wholes)
        ids = example.rewritten(prompt[:length], (whole[length:] for whole in wholes))
        # A merged token is scored, as in TRL, unless that would score part of a think block.
        if len(prompt) - length > (0 if self.renderer.thinking.split_cue(texts.prompt)[1] else _STRADDLING):
            ids = ids.rewritten(prompt, self.chat.encode([whole[len(texts.prompt) :] for whole in texts.wholes]))
        ends = (answer[-self.ending_length - _STRADDLING :] for answer in ids.answers)
        ids = replace(ids, tools=(), images=self.chat.pictures(example.prompt))
        placeholders = ids.images and sum(part.count(self.chat.images.token_id) for part in ids.columns)
        if ids.images and placeholders != sum(picture.tokens for picture in ids.images):
            raise DataError(f"Row {example.row}: its text holds the model's own image token. Take that out.")
        if any(set(end).isdisjoint(self.chat.stop_ids) for end in ends):
            raise DataError(
                f"Row {example.row}: the tokenizer does not read the end of an answer as a stop token. "
                "Set `eos_token` to a special token of this model."
            )
        return ids

    def _with_earlier(self, example: Conversation, text: str, ids: Tokens) -> Tokens:
        """A tokenizer starts afresh at a stop token, so each turn is found by encoding from the stop before it."""
        spans, character, position = [], 0, 0
        for start, end in self.renderer.earlier_turns(example, text) if self.every_turn else ():
            opened, whole = self.chat.encode([text[character:start], text[character:end]])
            spans.append((position + _shared(opened, whole), position + len(whole)))
            character, position = end - len(self.chat.decode(whole[-1:])), position + len(whole) - 1
        return replace(ids, earlier=tuple(spans))

    def _fit(self, example: Conversation, text: str, ids: Tokens) -> Tokens:
        limit = self.limit
        if limit is None or ids.longest <= limit:
            return self._with_earlier(example, text, ids)
        if not self.cut:
            raise Dropped("too long")
        ids = self._with_earlier(*self._without_old_turns(example, text, ids, limit))
        # The prompt gives way first, but enough of it stays for the answers to be answers to something.
        least = max(limit // 4, min(32, limit // 2))
        pictured = self._pictured(ids)
        if pictured and len(pictured) + min(least, len(ids.prompt) - len(pictured)) + self.ending_length >= limit:
            self.row_log.note("A cut never goes through an image. Set `max_image_tokens`, or raise `max_length`.")
            raise Dropped("images over the length limit")
        size = max(limit - max(map(len, ids.answers)) - len(pictured), least)
        written = [position for position in range(len(ids.prompt)) if position not in pictured]
        kept = sorted([*pictured, *_without_middle(written, size, head_share=0.25)])
        prompt = [ids.prompt[position] for position in kept]
        moved = ((bisect_left(kept, start), bisect_left(kept, end)) for start, end in ids.earlier)
        earlier = tuple((start, end) for start, end in moved if start < end)
        room = limit - len(prompt)
        ids = ids.rewritten(prompt, (_without_middle(answer, room, 0.5, self.ending_length) for answer in ids.answers))
        if room <= self.ending_length or not prompt:
            raise Dropped("empty once cut")
        if ids.has_twins:
            raise Dropped("identical once cut")
        self.row_log.flag(CUT, example.row)
        return replace(ids, earlier=earlier)

    def _pictured(self, ids: Tokens) -> set[int]:
        """The positions of the images, with the tokens that frame them."""
        slots = iter([at for at, token in enumerate(ids.prompt) if ids.images and token == self.chat.images.token_id])
        spans = [list(islice(slots, picture.tokens)) for picture in ids.images]
        framed = (range(max(span[0] - _FRAME, 0), min(span[-1] + _FRAME + 1, len(ids.prompt))) for span in spans)
        return {position for positions in framed for position in positions}

    def _without_old_turns(
        self, example: Conversation, text: str, ids: Tokens, limit: int
    ) -> tuple[Conversation, str, Tokens]:
        """Drop the fewest exchanges that make the pair fit, or else all but the last. The system message stays."""
        starts = [index for index, turn in enumerate(example.prompt) if turn["role"] == "user"][1:]
        if not starts:
            return example, text, ids

        def from_turn(start: int) -> tuple[Conversation, str, Tokens]:
            system = [turn for turn in example.prompt[:start] if turn["role"] == "system"]
            shorter = example.rewritten(system + example.prompt[start:], example.answers)
            texts = self.renderer.render(shorter)
            prompt, *wholes = self.chat.encode([texts.prompt, *texts.wholes])
            return shorter, texts.prompt, self._split(shorter, texts, prompt, wholes)

        first_fit = bisect_left(
            starts, True, hi=len(starts) - 1, key=lambda start: from_turn(start)[2].longest <= limit
        )
        return from_turn(starts[first_fit])


def _shared(first: list[int], second: list[int]) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (it takes any sequences)


def _without_middle(ids: list[int], size: int, head_share: float, least_tail: int = 1) -> list[int]:
    """Both ends stay: they hold the start token, the cue for the answer, and the stop token."""
    if len(ids) <= size:
        return ids
    tail = min(size, max(size - int(size * head_share), least_tail))
    return ids[: size - tail] + ids[len(ids) - tail :]
