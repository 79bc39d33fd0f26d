"""Laying examples out in one row, with no padding and no token twice.

The sequences (each prompt with each of its answers) form a prefix tree, and the row holds the tree's nodes. So a
prompt is there once, and so is a system prompt or an opening that several sequences share. A sequence's last token
predicts nothing, and is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nbkit.data.example import Tokens
from nbkit.training.packed.attention_layouts import Layout, indices


@dataclass(frozen=True)
class Pack:
    input_ids: Tensor  # (1, positions)
    position_ids: Tensor  # (1, positions)
    layout: Layout
    sources: Tensor  # the distinct predictions: the position that predicts,
    targets: Tensor  # and the token that it should
    picks: Tensor  # for every scored token of every example: its prediction,
    owners: Tensor  # and the sum that it goes into, a flat index into the shape below
    sums: tuple[int, int]  # a row for each answer and a last one for scored prompts, by examples


def pack(examples: Sequence[Tokens], score_prompts: bool, device: torch.device) -> Pack:
    """The examples have the same number of answers."""
    places = range(len(examples[0].answers))
    sequences = [np.array(example.prompt + example.answers[place]) for place in places for example in examples]
    paths, tokens, positions = _prefix_tree([sequence[:-1] for sequence in sequences])
    # Each span is (sequence, its first scored token, the end). A sequence's very first token has no predictor.
    spans = [(index, len(examples[index % len(examples)].prompt), len(ids)) for index, ids in enumerate(sequences)]
    spans += [(index, 1, len(example.prompt)) for index, example in enumerate(examples) if score_prompts]
    sources = np.concatenate([paths[index][start - 1 : end - 1] for index, start, end in spans])
    targets = np.concatenate([sequences[index][start:end] for index, start, end in spans])
    lengths = np.array([end - start for _, start, end in spans])
    _, distinct, picks = np.unique((sources << 32) | targets, return_index=True, return_inverse=True)
    return Pack(
        input_ids=indices(tokens[None], device),
        position_ids=indices(positions[None], device),
        layout=Layout(paths, len(tokens), device),
        sources=indices(sources[distinct], device),
        targets=indices(targets[distinct], device),
        picks=indices(picks, device),
        owners=indices(np.repeat(np.arange(len(spans)), lengths), device),
        sums=(len(places) + score_prompts, len(examples)),
    )


def _prefix_tree(sequences: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Each sequence as a path of nodes, and each node's token and position."""
    paths = [np.arange(0)] * len(sequences)
    tokens, positions, count = [], [], 0
    previous = path = np.arange(0)
    # In sorted order, a sequence shares the most with the one before it.
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tolist()):
        ids = sequences[index]
        overlap = min(len(ids), len(previous))
        shared = int(np.argmin(np.append(ids[:overlap] == previous[:overlap], False)))
        paths[index] = path = np.concatenate([path[:shared], count + np.arange(len(ids) - shared)])
        tokens.append(ids[shared:])
        positions.append(np.arange(shared, len(ids)))
        count, previous = count + len(ids) - shared, ids
    return paths, np.concatenate(tokens), np.concatenate(positions)
