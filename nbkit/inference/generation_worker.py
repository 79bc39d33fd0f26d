"""Both sides' answers to the same prompts, with the template and the stop tokens that training saved."""

from typing import Any

import torch
from transformers import GenerationConfig

from nbkit.data.example import Conversation
from nbkit.data.row_log import Dropped, RowLog
from nbkit.data.tokenize.chat import Chat
from nbkit.data.tokenize.rendering import Renderer
from nbkit.data.tokenize.templates import load_chat
from nbkit.errors import DataError
from nbkit.inference.before_after import context_of, on_both, say, tokenizer_config
from nbkit.inference.generation import Answer
from nbkit.store.folder import RunFolder
from nbkit.system.files import read_json
from nbkit.training import collectives

_BATCH = 8


def answer(
    folder: RunFolder, prompts: list[Conversation], max_new_tokens: int, temperature: float, seed: int
) -> dict[int, tuple[Answer, Answer]]:
    """This rank's share of the base and tuned answers, by the prompt's index."""
    result = folder.result()
    chat = load_chat(tokenizer_config(folder.config()), result, result)
    stops = read_json(result / "generation_config.json")["eos_token_id"]
    context = context_of(folder)
    renderer = Renderer(chat, RowLog())
    encoded = [_encode(renderer, prompt, context) for prompt in prompts]
    by_length = sorted(range(len(prompts)), key=lambda index: len(encoded[index]))
    own = by_length[collectives.rank() :: collectives.world_size()]
    # Each prompt stops where the model's context does.
    room = {index: min(max_new_tokens, context - len(encoded[index])) if context else max_new_tokens for index in own}
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}

    def work(model: Any, name: str) -> dict[int, Answer]:
        # A fresh config, so that the base's own stops and penalties do not make the two sides differ.
        plain = model.get_base_model() if hasattr(model, "get_base_model") else model
        plain.generation_config = GenerationConfig(
            eos_token_id=stops, pad_token_id=chat.tokenizer.pad_token_id, use_cache=True, **sampling
        )
        torch.manual_seed(seed)
        found: dict[int, Answer] = {}
        size = _BATCH
        while waiting := own[len(found) :]:
            say(f"asking the {name} model" + f", {len(found)} of {len(own)}" * (len(own) > 1))
            batch = [index for index in waiting[:size] if room[index] == room[waiting[0]]]
            try:
                added = _generate(plain, [encoded[index] for index in batch], room[batch[0]])
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                size = len(batch) // 2
            else:
                found |= {index: _described(chat, ids, stops) for index, ids in zip(batch, added, strict=True)}
        return found

    base, tuned = on_both(folder, work)
    return {index: (base[index], tuned[index]) for index in own}


def _encode(renderer: Renderer, prompt: Conversation, context: int | None) -> list[int]:
    """The saved template carries the run's switches and system prompt."""
    number = prompt.row
    try:
        text = renderer.generation_prompt(renderer.tidy(prompt))
    except Dropped as reason:
        notes = " ".join(renderer.row_log.notes)
        raise DataError(f"Prompt {number} is {reason}. {notes} Change its messages.") from None
    ids = renderer.chat.encode([text])[0]
    if context and len(ids) >= context:
        raise DataError(f"Prompt {number} has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it.")
    return ids


def _generate(model: Any, prompts: list[list[int]], most: int) -> list[list[int]]:
    width, pad = max(map(len, prompts)), model.generation_config.pad_token_id
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    return model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=most)[:, width:].tolist()


def _described(chat: Chat, ids: list[int], stops: list[int]) -> Answer:
    end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
    # Other special tokens stay in: a model that writes them has something wrong with it.
    closing = chat.ending.partition(chat.decode(ids[end : end + 1]) or chat.ending)[0]  # a mark before the stop
    return Answer(chat.decode(ids[:end]).removesuffix(closing).strip(), end, stopped=end < len(ids))
