"""Random models and pairs, so that a check needs no download."""

import json
import random
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEMPLATE_TOKENS = {"prompt": 19, "chosen": 2, "rejected": 2}  # that it adds


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """One token a byte, with a ChatML template."""
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=special[0], eos_token=special[2], chat_template=CHATML
    )


def save_llama(folder: Path, **shape: Any) -> None:
    """In fp16, so that a run in any precision starts from the same values."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", pad_token_id=0, bos_token_id=1, eos_token_id=2, **shape)
    AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def save_pairs(path: Path, length: int, count: int) -> Path:
    """The prompt and the chosen answer have half of `length` tokens each; the rejected answer is a quarter shorter.

    Random letters leave the pairs no opening in common.
    """
    generator = random.Random(0)
    sizes = {"prompt": length // 2, "chosen": length // 2, "rejected": length * 3 // 8}
    sizes = {name: size - _TEMPLATE_TOKENS[name] for name, size in sizes.items()}
    pairs = [
        {name: "".join(generator.choices(string.ascii_letters, k=size)) for name, size in sizes.items()}
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path
