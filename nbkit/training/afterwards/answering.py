"""Both sides' answers to the same prompts, with the template and the stop tokens that training saved."""

from typing import Any

import torch
from transformers import GenerationConfig

from nbkit.data.convert import Pair
from nbkit.data.ledger import Dropped, Ledger
from nbkit.data.messages import Turns, message
from nbkit.data.rendering import Renderer
from nbkit.data.templates import Chat, load_chat
from nbkit.errors import DataError
from nbkit.files import read_json
from nbkit.runs.folder import RunFolder
from nbkit.training import collectives
from nbkit.training.afterwards.sides import context_of, on_both, say, tokenizer_config

_BATCH = 8


def answer(
    folder: RunFolder, prompts: list[Turns], max_new_tokens: int, temperature: float, seed: int
) -> dict[int, dict[str, Any]]:
    """This rank's share of the answers, by the prompt's index."""
    result = folder.result()
    chat = load_chat(tokenizer_config(folder.config()), result, result)
    stops = read_json(result / "generation_config.json")["eos_token_id"]
    context = context_of(folder)
    encoded = [_encode(chat, number, turns, context) for number, turns in enumerate(prompts, 1)]
    by_length = sorted(range(len(prompts)), key=lambda index: len(encoded[index]))
    own = by_length[collectives.rank() :: collectives.world_size()]
    # Each prompt stops where the model's context does.
    room = {index: min(max_new_tokens, context - len(encoded[index])) if context else max_new_tokens for index in own}
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}

    def work(model: Any, name: str) -> dict[int, dict[str, Any]]:
        # A fresh config, so that the base's own stops and penalties do not make the two sides differ.
        plain = model.get_base_model() if hasattr(model, "get_base_model") else model
        plain.generation_config = GenerationConfig(
            eos_token_id=stops, pad_token_id=chat.tokenizer.pad_token_id, use_cache=True, **sampling
        )
        torch.manual_seed(seed)
        found: dict[int, dict[str, Any]] = {}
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
    return {index: {"base": base[index], "tuned": tuned[index]} for index in own}


def _encode(chat: Chat, number: int, turns: Turns, context: int | None) -> list[int]:
    """The prompt as training would have rendered it."""
    ledger = Ledger()
    renderer = Renderer(chat, ledger)
    try:
        text = renderer.render(renderer.tidy(Pair(number, turns, [message("assistant", "a")], []))).prompt
    except Dropped as reason:
        raise DataError(f"Prompt {number} is {reason}. {' '.join(ledger.notes)} Change its messages.") from None
    ids = chat.encode([text])[0]
    if context and len(ids) >= context:
        raise DataError(f"Prompt {number} has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it.")
    return ids


def _generate(model: Any, prompts: list[list[int]], most: int) -> list[list[int]]:
    width, pad = max(map(len, prompts)), model.generation_config.pad_token_id
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    return model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=most)[:, width:].tolist()


def _described(chat: Chat, ids: list[int], stops: list[int]) -> dict[str, Any]:
    end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
    # Other special tokens stay in: a model that writes them has something wrong with it.
    return {"text": chat.decode(ids[:end]).strip(), "tokens": end, "stopped": end < len(ids)}
