"""Attention over a packed row. It builds no mask over the row, so memory stays linear on a CPU and on a T4."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from nbkit.training.loading import text_decoder
from nbkit.training.packed.packing import Layout

NAME = "nbkit_packed"

_BLOCK = 256  # queries at a time, where the fused kernel cannot be used
_UNSUPPORTED = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "a position bias"}


class NotPackable(Exception):
    """The model asks for something that attention over a packed row would get wrong."""


@contextmanager
def packed_attention_in(model: Any) -> Iterator[None]:
    """Inside the block the model takes only packed rows. Outside it, as for generation, it has its own attention."""
    decoder: Any = text_decoder(model)
    own = decoder.config._attn_implementation
    decoder.set_attn_implementation(NAME)
    try:
        yield
    finally:
        decoder.set_attn_implementation(own)


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    packed_layout: Layout | None = None,
    packed_windows: list[int | None] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, positions, size) and returns (1, positions, heads, size). Dropout is off, as everywhere."""
    if packed_layout is None:
        # transformers gives a registered function no mask, so an ordinary padded batch would be silently wrong.
        raise NotPackable("its attention was called without the row's layout")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotPackable("its attention is not plainly causal")
    for name, feature in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise NotPackable(f"its attention uses {feature}")
    if packed_windows is not None:  # the probe asks what each layer does
        packed_windows.append(sliding_window)

    device = query.device.type
    # Under autocast, rotary embeddings leave queries and keys in fp32 beside fp16 values.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    batches = (_batches(states.to(dtype), packed_layout, query.shape[1]) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs = [
        _causal(q, k, v, scale, sliding_window, softcap).transpose(1, 2).flatten(0, 1)
        for q, k, v in zip(*batches, strict=True)
    ]
    return torch.cat(outputs).index_select(0, packed_layout.keep)[None], None


def _batches(states: Tensor, layout: Layout, heads: int) -> list[Tensor]:
    slots = states[0].transpose(0, 1).index_select(0, layout.gather)
    # A T4's memory-efficient kernel refuses grouped heads, and what torch falls back to is quadratic.
    if slots.shape[1] < heads:
        slots = slots.repeat_interleave(heads // slots.shape[1], dim=1)
    parts = slots.split([count * length for count, length in layout.shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, layout.shapes, strict=True)]


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None) -> Tensor:
    length = q.shape[2]
    window = min(window or length, length)
    if window == length and not softcap:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    blocks = []
    for start in range(0, length, _BLOCK):
        queries, keys = slice(start, start + _BLOCK), slice(max(start - window + 1, 0), start + _BLOCK)
        # Recomputed in the backward pass, because all the blocks' scores together are quadratic.
        inputs = (q[:, :, queries], k[:, :, keys], v[:, :, keys], scale, window, softcap)
        blocks.append(checkpoint(_block, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(blocks, dim=2)


def _block(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float | None) -> Tensor:
    """Attention of queries that belong to the last of the keys."""
    offset = k.shape[2] - q.shape[2]
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    visible = visible.tril(offset).triu(offset - window + 1)
    if not softcap:
        return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    scores = softcap * torch.tanh(((q * scale) @ k.transpose(2, 3)).float() / softcap)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v


AttentionInterface.register(NAME, packed_attention)
