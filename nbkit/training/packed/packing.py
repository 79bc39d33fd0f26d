"""Laying pairs out in one row, with no padding and no token twice.

The sequences (each prompt with each of its answers) form a prefix tree, and the row holds the tree's nodes. So a pair's
prompt is there once, and so is a system prompt or an opening that several sequences share. A sequence's last token
predicts nothing, and is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbkit.training.packed.layouts import Layout, indices


class Pair(NamedTuple):
    prompt: Sequence[int]
    chosen: Sequence[int]
    rejected: Sequence[int]

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.chosen) + len(self.rejected)

    @property
    def longest(self) -> int:
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))


@dataclass(frozen=True)
class Pack:
    input_ids: Tensor  # (1, positions)
    position_ids: Tensor  # (1, positions)
    layout: Layout
    sources: Tensor  # the distinct predictions: the position that predicts,
    targets: Tensor  # and the token that it should
    picks: Tensor  # for every scored token of every pair: its prediction,
    owners: Tensor  # and the sum that it goes into, an index into `lengths.flatten()`
    lengths: Tensor  # (3, pairs): the scored tokens of the chosen answer, the rejected answer and the prompt


def pack(pairs: Sequence[Pair], score_prompts: bool, device: torch.device) -> Pack:
    sequences = [np.array([*pair.prompt, *pair.chosen]) for pair in pairs]
    sequences += [np.array([*pair.prompt, *pair.rejected]) for pair in pairs]
    paths, tokens, positions = _prefix_tree([sequence[:-1] for sequence in sequences])

    # Each span is (sequence, its first scored token, the end). A sequence's very first token has no predictor.
    spans = [(index, len(pairs[index % len(pairs)].prompt), len(ids)) for index, ids in enumerate(sequences)]
    spans += [(index, 1, len(pair.prompt) if score_prompts else 1) for index, pair in enumerate(pairs)]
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
        lengths=indices(lengths.reshape(3, -1), device),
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
