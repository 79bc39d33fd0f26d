"""Finding out, on a few made-up tokens, whether a loaded model gives the same scores packed as it does plainly."""

from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from nbkit.data.example import Example, Tokens
from nbkit.errors import NotPackable
from nbkit.model.precision import autocast
from nbkit.model.structure import mixers, text_decoder
from nbkit.settings import Settings
from nbkit.training import collectives
from nbkit.training.out_of_memory import is_device_error
from nbkit.training.packed.attention import packed_attention_in
from nbkit.training.packed.fused_lora import fused_lora_in
from nbkit.training.packed.packed_scorer import PackedScorer
from nbkit.training.scorers import PlainScorer
from nbkit.training.strategies.weights import Weights
from nbkit.training.vision import Vision

# Sorted order puts the chosen answer at positions 4 to 8 of the row, just before the rejected one.
_PAIR = Example.of([11, 23, 35, 47], [12, 24, 36, 48, 19, 31], [43, 17, 29, 41, 22, 34])
_CHOSEN = slice(4, 9)
_ANSWERED = 8  # tokens after an image

# Relative to the score. Rounding stays well below these; a head or position scheme that differs goes far above.
_TOLERANCE = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.05}
_TOLERANCE_8BIT = 0.1  # which outliers are kept in 16 bits depends on the other tokens of the batch


def overflows(model: Any, settings: Settings, opening: list[int], shards: Weights | None = None) -> bool:
    """Whether a text's first tokens, where a model's numbers are at their largest, give no finite score."""
    return not _plain_scores(model, settings, Example.of(opening[:1], opening[1:], []), shards).isfinite().all()


def _plain_scores(
    model: Any, settings: Settings, example: Tokens, shards: Weights | None, vision: Vision | None = None
) -> Tensor:
    model.eval()
    with torch.no_grad(), autocast(collectives.device(), settings.precision):
        plainly = PlainScorer(model, collectives.device(), vision)
        return (shards.scorer([example], plain=plainly) if shards else plainly([example]))[:, 0]


def why_not_packable(model: Any, settings: Settings, longest: int, shards: Weights | None = None) -> str | None:
    """None if `settings.rows` are exact for sequences of up to `longest` tokens."""
    plain = _plain_scores(model, settings, _PAIR, shards)
    scorer = shards.scorer if shards else PackedScorer(model, settings.precision)
    shared = settings.rows == "shared"
    windows: list[int | None] = []
    try:
        with packed_attention_in(model, settings.rows), fused_lora_in(model):
            packed, leak = _packed_scores(model, scorer, windows) if shared else (_padded_scores(scorer), False)
    except NotPackable as refusal:
        return str(refusal)
    except Exception as error:  # the plain pass worked, so it is the packed call that this architecture cannot take
        if is_device_error(error):
            raise
        return f"it does not accept a packed row ({type(error).__name__}: {error})"
    finally:
        model.zero_grad()

    if shared and (reason := _why_not_shared(model, windows, leak, longest)):
        return reason
    return "its packed scores differ from its plain ones" if _differ(packed, plain, settings) else None


def why_not_with_images(
    model: Any, settings: Settings, vision: Vision, examples: Iterable[Tokens], shards: Weights | None = None
) -> str | None:
    """As `why_not_packable`, on the shortest of `examples` that has an image. Plain rows use the model's own tower."""
    example = min((one for one in examples if one.images), key=lambda one: len(one.prompt), default=None)
    if settings.rows == "plain" or example is None:
        return None
    decoder = {
        id(weight) for part in (text_decoder(model), model.get_output_embeddings()) for weight in part.parameters()
    }
    if any(weight.requires_grad and id(weight) not in decoder for weight in model.parameters()):
        return "its adapter trains the vision tower"
    example = replace(example, answers=(example.answers[0][:_ANSWERED],), ranks=(0,), earlier=())
    plain = _plain_scores(model, settings, example, shards, vision)
    scorer = shards.scorer if shards else PackedScorer(model, settings.precision)
    try:
        with torch.no_grad(), packed_attention_in(model), fused_lora_in(model):
            packed = scorer([example], vision=vision).answers[:, 0]
    except NotPackable as refusal:
        return str(refusal)
    except Exception as error:
        if is_device_error(error):
            raise
        return f"it does not accept an image in a packed row ({type(error).__name__}: {error})"
    return "its packed scores of an image differ from its plain ones" if _differ(packed, plain, settings) else None


def _differ(packed: Tensor, plain: Tensor, settings: Settings) -> bool:
    """False for an overflow, which training reports."""
    tolerance = _TOLERANCE_8BIT if settings.quantization == "8bit" else _TOLERANCE[settings.precision]
    return bool(((packed - plain).abs() > tolerance * plain.abs()).any())


def _why_not_shared(model: Any, windows: list[int | None], leak: bool, longest: int) -> str | None:
    if not windows and not mixers(model):
        return "its attention cannot be replaced"
    if leak:
        return "it has layers besides attention that carry the chosen answer over into the rejected one"
    config = model.config.get_text_config()
    if (getattr(config, "attention_chunk_size", None) or longest) < longest:
        return "it attends in chunks"
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if (
        "sliding_attention" in kinds
        and not any(windows)
        and (getattr(config, "sliding_window", 0) or longest) < longest
    ):
        return "it keeps its sliding window in a mask"
    return None


def _padded_scores(scorer: Any) -> Tensor:
    """Beside a longer pair, which shows up a model that looks at the padding."""
    with torch.no_grad():
        return scorer([_PAIR, _PAIR.rewritten(_PAIR.prompt * 2, _PAIR.answers)], shared=False).answers[:, 0]


def _packed_scores(model: Any, scorer: Any, windows: list[int | None]) -> tuple[Tensor, bool]:
    """The scores, and whether the rejected one depends on the chosen tokens.

    That gradient is exactly zero in any precision, so it shows a leak that is smaller than fp16's rounding.
    """
    embedded: list[Tensor] = []

    def watch(module: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[0].clone()

    record = SimpleNamespace(append=windows.append)  # FSDP2 would hand each layer a copy of a list
    with model.get_input_embeddings().register_forward_hook(watch):
        sums = scorer([_PAIR], packed_windows=record).answers
    sums[1, 0].backward()
    assert embedded[0].grad is not None
    return sums[:, 0].detach(), bool(embedded[0].grad[0, _CHOSEN].nan_to_num().any())
