"""Tiny random vision-language models with their processors, and pairs with pictures."""

import json

import numpy as np
from PIL import Image

from tests import tiny

_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARE = {**_TOWER, "image_size": 16, "patch_size": 4, "initializer_range": 0.15}
_QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
_QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4,
    "size": {"shortest_edge": 64, "longest_edge": 10**6},
}  # fmt: skip
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_IDS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]

# Each family's named tokens, further tokens, what its template writes for an image, config and processors' settings.
FAMILIES = {
    "qwen2_5_vl": (
        _QWEN_TOKENS, ["<|vision_end|>"], _QWEN_MARK, _QWEN_IDS,
        {"text_config": ("qwen2", _AXES), "vision_config": {**_QWEN, "window_size": 16, "fullatt_block_indexes": [1]}},
        _QWEN_PIXELS, {},
    ),
    "qwen3_vl": (
        _QWEN_TOKENS, ["<|vision_end|>"], _QWEN_MARK, _QWEN_IDS,
        {
            "text_config": ("qwen3", _AXES),
            "vision_config": {**_QWEN, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        },
        _QWEN_PIXELS, {},
    ),
    "qwen3_5": (
        _QWEN_TOKENS, ["<|vision_end|>"], _QWEN_MARK, _QWEN_IDS,
        {
            "text_config": ("qwen3_5_text", {**_AXES, "partial_rotary_factor": 1.0}),
            "vision_config": {**_QWEN, "num_position_embeddings": 16},
        },
        _QWEN_PIXELS, {},
    ),
    "gemma3": (
        {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}, [],
        "<start_of_image>", {"image_token_index": "<image_soft_token>"},
        {"text_config": ("gemma3_text", {}), "vision_config": _SQUARE, "mm_tokens_per_image": 4},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}, {"image_seq_length": 4},
    ),
    "idefics3": (
        {}, ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILES], "<image>",
        {"image_token_id": "<image>"},
        {"text_config": ("llama", {}), "vision_config": _SQUARE, "scale_factor": 2, "pad_token_id": 0},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32},
         "max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4},
    ),
    "llava": (
        {"image_token": "<image>"}, [], "<image>\n", {"image_token_index": "<image>"},
        {"text_config": ("llama", {}), "vision_config": {**_SQUARE, "model_type": "clip_vision_model"},
         "vision_feature_layer": -1},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16},
         "crop_size": {"height": 16, "width": 16}},
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
}  # fmt: skip


def save_model(folder, family):
    import torch
    import transformers

    named, others, mark, ids, parts, pixels, processing = FAMILIES[family]
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*named.values(), *others], special_tokens=True)
    content = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ {mark!r} if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
    )
    tokenizer.chat_template = tiny.CHATML.replace("{{ message.content }}", content)
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(saved | {"extra_special_tokens": named}))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(processing))
    architecture, changes = parts["text_config"]
    text = tiny.model_config(architecture, vocab_size=320, **changes).to_dict()
    if family.startswith("qwen"):  # their decoders are kinds of their own
        del text["model_type"]
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in ids.items()}
    config = transformers.AutoConfig.for_model(family, **parts | ids | {"text_config": text, "initializer_range": 0.15})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():  # some start at zero, which would hide the image
        if "projector" in name and weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def pairs():
    """Rows with one image, two and none. The first two differ in the image alone, and the third repeats an image."""
    rows = tiny.pairs(6)
    rows[1] = dict(rows[0])
    shown = [[picture(0)], [picture(1)], [picture(0)], [picture(2, (16, 40)), picture(3)], [], [picture(4, (32, 32))]]
    return [row | {"images": images} for row, images in zip(rows, shown, strict=True)]
