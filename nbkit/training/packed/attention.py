"""Attention over a packed row. No mask spans the row, so memory stays linear on a CPU and on a T4."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from nbkit.errors import NotPackable
from nbkit.model.replay import product
from nbkit.model.structure import text_decoder
from nbkit.model.ungrouped_attention import attention_of
from nbkit.training.packed.attention_layouts import Blocks, Layout, Sequences, in_batches
from nbkit.training.packed.mixers import whole_sequences_in

NAME = "nbkit_packed"

_QUERIES = 256  # at a time, where the fused kernel cannot be used
_UNSUPPORTED = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "a position bias"}


@contextmanager
def packed_attention_in(model: Any, rows: str = "shared") -> Iterator[None]:
    """Inside the block the model takes only shared rows. Outside it, and for plain rows, it has its own attention."""
    if rows == "plain":
        yield
        return
    decoder: Any = text_decoder(model)
    own = attention_of(decoder)
    decoder.set_attn_implementation(NAME)
    try:
        with whole_sequences_in(model):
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
    # (positions, heads, size), as the projections left them. Indexing would cost the backward pass a copy.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    plain = not softcap and (sliding_window or packed_layout.longest) >= packed_layout.longest
    if plain and (blocks := packed_layout.cheaper_blocks(query.shape[1], key.shape[1])):
        output = _by_blocks(query, key, value, blocks, scale)
    else:
        output = _by_sequences(query, key, value, packed_layout.sequences, scale, sliding_window, softcap)
    if images := packed_layout.two_way:
        within = [_both_ways(query, key, value, queries, keys, scale, sliding_window) for queries, keys in images]
        output = output.index_copy(0, torch.cat([queries for queries, _ in images]), torch.cat(within))
    return output[None], None


def _both_ways(
    query: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor, scale: float, window: int | None
) -> Tensor:
    """Attention of an image's positions, which are the last of `keys` and see all of each other."""
    group = query.shape[1] // key.shape[1]
    q = query.index_select(0, queries).transpose(0, 1)[None]
    k, v = (
        states.index_select(0, keys).repeat_interleave(group, dim=1).transpose(0, 1)[None] for states in (key, value)
    )
    visible = None
    if window and window < len(keys):
        visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=q.device)
        visible = visible.triu(len(keys) - len(queries) - window + 1)
    return _fused(q, k, v, attn_mask=visible, scale=scale)[0].transpose(0, 1)


def _by_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scale: float) -> Tensor:
    # The heads that share keys become further rows of one head, so the keys need no repeating.
    group = query.shape[1] // key.shape[1]
    rows = query.unflatten(1, (-1, group)).transpose(1, 2).index_select(0, blocks.queries).flatten(0, 1)
    queries = _batches(rows, [(count, blocks.size * group) for count, _ in blocks.shapes])
    keys, values = (_batches(states.index_select(0, blocks.keys), blocks.shapes) for states in (key, value))
    outputs = [
        _fused(q, k, v, attn_mask=mask, scale=scale).transpose(1, 2).flatten(0, 1)
        for q, k, v, mask in zip(queries, keys, values, blocks.masks(group, query.dtype), strict=True)
    ]
    return torch.cat(outputs).unflatten(0, (-1, group)).transpose(1, 2).index_select(0, blocks.keep).flatten(1, 2)


def _by_sequences(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, window: int | None, cap: float | None
) -> Tensor:
    def batches(states: Tensor) -> list[Tensor]:
        slots = states.index_select(0, sequences.slots)
        # A T4's memory-efficient kernel refuses grouped heads, and what torch falls back to is quadratic.
        if slots.shape[1] < query.shape[1]:
            slots = slots.repeat_interleave(query.shape[1] // slots.shape[1], dim=1)
        return _batches(slots, sequences.shapes)

    outputs = [
        _causal(q, k, v, scale, window, cap).transpose(1, 2).flatten(0, 1)
        for q, k, v in zip(batches(query), batches(key), batches(value), strict=True)
    ]
    return torch.cat(outputs).index_select(0, sequences.keep)


def _batches(slots: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    return [batch.transpose(1, 2) for batch in in_batches(slots, shapes)]


def _fused(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return product(functools.partial(scaled_dot_product_attention, **options), q, k, v)


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None) -> Tensor:
    length = q.shape[2]
    window = min(window or length, length)
    if window == length and not softcap:
        return _fused(q, k, v, is_causal=True, scale=scale)
    # Recomputed in the backward pass, because all the scores together are quadratic.
    latest = functools.partial(_latest, scale=scale, window=window, softcap=softcap)
    latest = functools.partial(checkpoint, latest, use_reentrant=False, preserve_rng_state=False)
    outputs = []
    for start in range(0, length, _QUERIES):
        queries, keys = slice(start, start + _QUERIES), slice(max(start - window + 1, 0), start + _QUERIES)
        outputs.append(product(latest, q[:, :, queries], k[:, :, keys], v[:, :, keys]))
    return torch.cat(outputs, dim=2)


def _latest(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int, softcap: float | None) -> Tensor:
    """Attention of queries that belong to the last of the keys."""
    offset = k.shape[2] - q.shape[2]
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    visible = visible.tril(offset).triu(offset - window + 1)
    if not softcap:
        return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
    scores = softcap * torch.tanh(((q * scale) @ k.transpose(2, 3)).float() / softcap)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v


AttentionInterface.register(NAME, packed_attention)
