"""Putting prompts to a model, in workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from nbkit.config import Config
from nbkit.data.example import Example
from nbkit.data.formats.messages import Turns
from nbkit.data.images.marks import for_users
from nbkit.errors import ConfigError
from nbkit.inference.prompts import read_prompts
from nbkit.jobs.tasks import Task, Wait
from nbkit.store.folder import RunFolder

Side = Literal["base", "tuned"]
SIDES: tuple[Side, ...] = ("base", "tuned")
_WORKER = "nbkit.inference.generation_worker:answer"


class Answer(NamedTuple):
    text: str
    tokens: int  # without the stop token
    stopped: bool  # false if it was cut off at the limit


class Generation(NamedTuple):
    prompt: Turns
    base: Answer
    tuned: Answer


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0
    seed: int = 0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, kinds, holds, wanted in (
            ("max_new_tokens", (int,), lambda value: value >= 1, "a whole number from 1"),
            ("temperature", (int, float), lambda value: 0 <= value < math.inf, "0, for the likeliest answer, or above"),
            ("seed", (int,), lambda value: 0 <= value < 2**32, "a whole number from 0 to 2**32 - 1"),
            ("top_p", (int, float), lambda value: 0 < value <= 1, "above 0 and at most 1"),
            ("top_k", (int,), lambda value: value >= 0, "a whole number, or 0 for all tokens"),
            ("repetition_penalty", (int, float), lambda value: 0 < value < math.inf, "above 0, where 1 is none"),
        ):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kinds) or not holds(value):
                raise ConfigError(f"`{name}` should be {wanted}, not {value!r}.")
        if not self.temperature and (self.top_p < 1 or self.top_k):
            raise ConfigError("`top_p` and `top_k` narrow sampling, which is off. Set a `temperature` above 0.")


def ask(
    subject: RunFolder | Config, prompts: Sequence[Example[Any]], sampling: Sampling, sides: Sequence[Side], wait: Wait
) -> list[list[Answer]]:
    """Each prompt's answer from each side. They are kept as they come, so a repeated call does only the rest."""
    return _in_order(wait(Task(_WORKER, subject, prompts, sampling, sides, True, items=len(prompts)), "Generating"))


class GenerationTask:
    """Both sides' answers. It starts at once. Call `answers` when `task` is done."""

    def __init__(self, folder: RunFolder, prompts: Any, sampling: Sampling | None = None) -> None:
        self._prompts = read_prompts(prompts)
        self.task = Task(_WORKER, folder, self._prompts, sampling or Sampling(), SIDES, False, items=len(self._prompts))

    def answers(self) -> list[Generation]:
        return [
            Generation(for_users(one.prompt), *sides)
            for one, sides in zip(self._prompts, _in_order(self.task), strict=True)
        ]


def _in_order(task: Task) -> list[list[Answer]]:
    found = {index: sides for share in task.values() for index, sides in share.items()}
    return [found[index] for index in range(len(found))]
