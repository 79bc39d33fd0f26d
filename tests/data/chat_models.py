"""Byte-level tokenizers with small chat templates in the styles of the main model families."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast


def template(turn, cue="", start=""):
    turns = "{% for m in messages %}" + turn + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}{{ '" + cue + "' }}{% endif %}"


BOS = "{{ bos_token }}"
CHATML = template("{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}", "<|im_start|>assistant\\n")
LLAMA = template(
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}",
    "<|start_header_id|>assistant<|end_header_id|>\\n\\n",
    BOS,
)
GEMMA = template(
    "{% if m.role == 'system' %}{{ raise_exception('no system turn') }}{% endif %}"
    "{{ '<start_of_turn>' + m.role.replace('assistant', 'model') + '\\n' + m.content | trim + '<end_of_turn>\\n' }}",
    "<start_of_turn>model\\n",
    BOS,
)
MISTRAL = template(
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}",
    start=BOS,
)
# Opens a thought when asked for an answer, and leaves thoughts out of a finished conversation.
THINKING = template(
    "{{ '<|im_start|>' + m.role + '\\n' + m.content.split('</think>')[-1] + '<|im_end|>\\n' }}",
    "<|im_start|>assistant\\n<think>\\n",
)
UNENDED = template("{{ '### ' + m.role + ': ' + m.content + '\\n' }}", "### assistant: ")
BLOCKS = template("{{ m.role + ': ' + m.content[0].text + eos_token }}", "assistant: ")

# The template, the tokenizer's end token, and the stops that the generation config lists.
FAMILIES = {
    "chatml": (CHATML, "<|im_end|>", []),
    "llama": (LLAMA, "</s>", ["</s>", "<|eot_id|>"]),
    "gemma": (GEMMA, "</s>", ["</s>"]),
    "mistral": (MISTRAL, "</s>", []),
    "thinking": (THINKING, "<|im_end|>", []),
    "base": (None, "</s>", []),
    "base with a template": (CHATML, "</s>", ["</s>"]),
    "unended": (UNENDED, "</s>", []),
    "blocks": (BLOCKS, "</s>", []),
}
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>", "<think>", "</think>"]


def save_family(folder, family):
    return save_tokenizer(folder, *FAMILIES[family])


def save_tokenizer(folder, chat_template, eos, stops, special=SPECIAL):
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    # The merge of two line breaks lets a token straddle the end of a prompt.
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens.index(s) for s in stops]}))
    return folder
