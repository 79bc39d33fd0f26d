"""Putting prompts to a run's base and tuned model, in a worker."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbkit.data.example import Conversation, Example
from nbkit.data.formats.messages import Turns, as_messages
from nbkit.data.formats.tool_use import as_tools
from nbkit.data.readers.cells import BadValue
from nbkit.data.row_log import Dropped
from nbkit.errors import ConfigError, DataError
from nbkit.jobs.tasks import Task
from nbkit.store.folder import RunFolder

MAX_NEW_TOKENS = 256


class Answer(NamedTuple):
    text: str
    tokens: int  # without the stop token
    stopped: bool  # false if it was cut off at the limit


class Generation(NamedTuple):
    prompt: Turns
    base: Answer
    tuned: Answer


class GenerationTask:
    """Starts at once. Call `answers` when `task` is done."""

    def __init__(
        self,
        folder: RunFolder,
        prompts: Any,
        max_new_tokens: int = MAX_NEW_TOKENS,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> None:
        if type(max_new_tokens) is not int or max_new_tokens < 1:
            raise ConfigError(f"`max_new_tokens` should be a whole number from 1, not {max_new_tokens!r}.")
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise ConfigError(f"`temperature` should be 0, for the likeliest answer, or above, not {temperature!r}.")
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise ConfigError(f"`seed` should be a whole number from 0 to 2**32 - 1, not {seed!r}.")
        self._prompts = _conversations(prompts)
        options = (max_new_tokens, float(temperature), seed)
        worker = "nbkit.inference.generation_worker:answer"
        self.task = Task(worker, folder, self._prompts, *options, items=len(self._prompts))

    def answers(self) -> list[Generation]:
        found = {index: sides for share in self.task.values() for index, sides in share.items()}
        return [Generation(prompt.prompt, *found[index]) for index, prompt in enumerate(self._prompts)]


def _conversations(prompts: Any) -> list[Conversation]:
    listed = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
    if not listed:
        raise DataError("There are no prompts. Give a text, a list of texts, or lists of messages.")
    if all(isinstance(item, Mapping) and item.keys() & {"role", "from"} for item in listed):
        listed = [listed]  # one conversation
    return [_conversation(number, prompt) for number, prompt in enumerate(listed, 1)]


def _conversation(number: int, prompt: Any) -> Conversation:
    defined = prompt.get("tools") if isinstance(prompt, Mapping) else None
    if isinstance(prompt, Mapping) and "prompt" in prompt:  # a pair
        prompt = prompt["prompt"]
    try:
        tools = as_tools(defined)
        turns = as_messages(
            list(prompt) if isinstance(prompt, Sequence) and not isinstance(prompt, str) else prompt, "user"
        )
    except BadValue as error:
        raise DataError(f"Prompt {number} {error}") from None
    except Dropped:
        turns = []
    if not any(turn["content"].strip() for turn in turns):
        raise DataError(f"Prompt {number} is empty. Fill it in or remove it.")
    if turns[-1]["role"] == "assistant":
        raise DataError(f"Prompt {number} ends with an answer. Remove that message, so that the model can write it.")
    return Example(turns, (), (), number, tools=tools)
