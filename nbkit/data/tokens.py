"""Pairs as token ids, split where TRL's DPOTrainer splits them, and fitted to a length."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from nbkit.data.convert import Pair
from nbkit.data.ledger import Dropped, Ledger
from nbkit.data.rendering import Renderer, Texts
from nbkit.data.templates import Chat

CUT = "the pair is over the length limit and was cut: old turns first, then the middle of the prompt, then of answers."


class Ids(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))


class Encoder:
    def __init__(self, chat: Chat, limit: int | None, cut: bool, ledger: Ledger) -> None:
        self.chat, self.limit, self.cut, self.ledger = chat, limit, cut, ledger
        self.renderer = Renderer(chat, ledger)
        self.ending_length = len(chat.encode([chat.ending])[0])

    def encode(self, pairs: list[Pair]) -> Iterator[tuple[Pair, Ids, Ids | None]]:
        """Each usable pair, its whole ids, and the ids to train on: None if it was dropped for its length."""
        rendered = []
        for pair in pairs:
            try:
                tidy = self.renderer.tidy(pair)
                rendered.append((pair, tidy, self.renderer.render(tidy)))
            except Dropped as reason:
                self.ledger.drop(str(reason), pair.row)
        flat = [text for _, _, texts in rendered for text in (texts.prompt, *texts.wholes)]
        encoded = iter(self.chat.encode(flat) if flat else [])
        for pair, tidy, texts in rendered:
            ids = self._split(tidy, texts, next(encoded), [next(encoded) for _ in texts.wholes])
            if not ids.prompt or ids.chosen == ids.rejected:
                self.ledger.drop("identical once templated" if ids.prompt else "empty prompt", pair.row)
                continue
            try:
                yield pair, ids, self._fit(tidy, ids)
            except Dropped as reason:
                self.ledger.drop(str(reason), pair.row)
                yield pair, ids, None

    def _split(self, pair: Pair, texts: Texts, prompt: list[int], wholes: list[list[int]]) -> Ids:
        """The answers start where the prompt alone and the whole conversations first differ."""
        length = min(_shared_length(prompt, whole) for whole in wholes)
        if not all(whole.startswith(texts.prompt) for whole in texts.wholes):
            self.ledger.flag(
                "the chat template writes the prompt differently once an answer follows, as thinking models' do. "
                "Scoring starts where the two differ.",
                pair.row,
            )
        answers = [whole[length:] for whole in wholes]
        return Ids(prompt[:length], answers[0] if pair.chosen else [], answers[-1] if pair.rejected else [])

    def _fit(self, pair: Pair, ids: Ids) -> Ids:
        limit = self.limit
        if limit is None or ids.length <= limit:
            return ids
        if not self.cut:
            raise Dropped("too long")
        prompt, chosen, rejected = self._without_old_turns(pair, ids, limit)
        # The prompt gives way first, but enough of it stays for the answers to be answers to something.
        least = max(limit // 4, min(32, limit // 2))
        prompt = _without_middle(prompt, max(limit - max(len(chosen), len(rejected)), least), head_share=0.25)
        room = limit - len(prompt)
        chosen, rejected = (_without_middle(answer, room, 0.5, self.ending_length) for answer in (chosen, rejected))
        if room <= self.ending_length or not prompt:
            raise Dropped("empty once cut")
        if chosen == rejected:
            raise Dropped("identical once cut")
        self.ledger.flag(CUT, pair.row)
        return Ids(prompt, chosen, rejected)

    def _without_old_turns(self, pair: Pair, ids: Ids, limit: int) -> Ids:
        """Drop the fewest exchanges that make the pair fit, or else all but the last. The system message stays."""
        starts = [index for index, turn in enumerate(pair.prompt) if turn["role"] == "user"][1:]
        if not starts:
            return ids

        def from_turn(start: int) -> Ids:
            system = [turn for turn in pair.prompt[:start] if turn["role"] == "system"]
            shorter = pair._replace(prompt=system + pair.prompt[start:])
            texts = self.renderer.render(shorter)
            prompt, *wholes = self.chat.encode([texts.prompt, *texts.wholes])
            return self._split(shorter, texts, prompt, wholes)

        first_fit = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: from_turn(start).length <= limit)
        return from_turn(starts[first_fit])


def _shared_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), len(second))


def _without_middle(ids: list[int], size: int, head_share: float, least_tail: int = 1) -> list[int]:
    """Both ends stay: they hold the start token, the cue for the answer, and the stop token."""
    if len(ids) <= size:
        return ids
    tail = min(size, max(size - int(size * head_share), least_tail))
    return ids[: size - tail] + ids[len(ids) - tail :]
