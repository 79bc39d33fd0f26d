"""The two ways in which attention can see a packed row, and the choice between them.

Both make batches of similar length, for the ordinary fused kernel. `Sequences` needs no mask, and attends over a shared
prefix again for each sequence. `Blocks` attends from each position once, and needs masks, which long sequences cannot
afford.
"""

import functools
import itertools
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_MAX_PADDING = 0.15  # of an attention call's keys
_SHORT = 128  # up to this length, another call costs more than padding does
_BLOCK = 96  # positions; smaller blocks make fewer scores, and gather more keys
_CALL_SCORES = 2**17  # estimated, not measured, to cost a T4 as much as another call, even with a small model
_MOST_MASKED = 2**23  # values in the masks of a row: 16 MiB in fp16, which the margin of the plan covers
_ALIGNMENT = 8  # a GPU's kernel would copy a mask of any other width in every layer
_CPU_TILE, _GPU_TILE = 512, 64  # a causal kernel skips keys a tile at a time


class Sequences:
    """The row as whole sequences again, padded on the right."""

    def __init__(self, paths: list[np.ndarray], positions: int, device: torch.device) -> None:
        whole, covered = [], np.zeros(positions, dtype=bool)
        for path in sorted(paths, key=len, reverse=True):
            if not covered[path[-1]]:  # or it is the start of a longer one
                covered[path] = True
                whole.append(path)
        self.shapes = _similar_lengths([len(path) for path in whole])  # each batch's (sequences, length)
        slots, keep, offset = [], np.zeros(positions, dtype=np.int64), 0
        for path, length in zip(whole, _padded_lengths(self.shapes), strict=True):
            # Causal attention never looks right, so what fills the padding does not matter.
            slots.append(np.pad(path, (0, length - len(path)), mode="wrap"))
            keep[path] = offset + np.arange(len(path))
            offset += length
        self.slots = indices(np.concatenate(slots), device)  # the row position of each slot of each batch
        self.keep = indices(keep, device)  # for each row position, the slot that holds its output
        self.scores = sum(count * causal_scores(length, device.type != "cpu") for count, length in self.shapes)
        self._keep = keep

    @functools.cached_property
    def kept_in_batches(self) -> list[Tensor]:
        """For each batch, those of its slots that are kept."""
        starts = np.cumsum([0, *(count * length for count, length in self.shapes)])
        kept = np.sort(self._keep)
        parts = np.split(kept, np.searchsorted(kept, starts[1:-1]))
        return [indices(part - start, self.keep.device) for part, start in zip(parts, starts[:-1], strict=True)]


class Blocks:
    """The row cut into blocks of equal size. A block's keys are itself and the prefix that leads up to it.

    The row lists its tree depth first. So a position is seen from an unbroken run of positions that starts with it, and
    whatever a block sees before its own start, its first position sees too.
    """

    def __init__(self, paths: list[np.ndarray], positions: int, calls: int, device: torch.device) -> None:
        ends = np.zeros(positions + 1, dtype=np.int64)  # of those runs; the last entry is for padding
        for path in paths:
            ends[path] = np.maximum(ends[path], path[-1] + 1)
        self.size = math.ceil(positions / math.ceil(positions / _BLOCK))
        starts = np.arange(0, positions, self.size)
        seen = [np.flatnonzero(ends[: start + self.size] > start) for start in starts]
        order = np.argsort([-len(keys) for keys in seen], kind="stable")
        lengths = [math.ceil(len(seen[block]) / _ALIGNMENT) * _ALIGNMENT for block in order]
        self.shapes = _few_lengths(lengths, calls, _CALL_SCORES // self.size)  # each batch's (blocks, keys)
        padded = zip(order, _padded_lengths(self.shapes), strict=True)
        keys = np.concatenate([np.pad(seen[i], (0, length - len(seen[i])), constant_values=-1) for i, length in padded])
        self.queries = indices((starts[order, None] + np.arange(self.size)).ravel().clip(max=positions - 1), device)
        self.keep = indices((self.size * order.argsort()[:, None] + np.arange(self.size)).ravel()[:positions], device)
        self.key_count, self.scores = len(keys), self.size * len(keys)
        self._keys, self._ends = keys, ends[keys]  # these grow faster than the row, and stay on the host unless used
        self._masks: dict[tuple[int, torch.dtype], list[Tensor]] = {}

    @functools.cached_property
    def keys(self) -> Tensor:
        return indices(self._keys.clip(min=0), self.queries.device)

    def masks(self, group: int, dtype: torch.dtype) -> list[Tensor]:
        """What to add to each batch's scores, with `group` rows for each position. All layers share them."""
        if (group, dtype) not in self._masks:
            sizes = [count * length for count, length in self.shapes]
            queries = self.queries.split([count * self.size for count, _ in self.shapes])
            ends = indices(self._ends, self.queries.device)
            batches = zip(queries, self.keys.split(sizes), ends.split(sizes), strict=True)
            self._masks[group, dtype] = [self._mask(*batch, group, dtype) for batch in batches]
        return self._masks[group, dtype]

    def _mask(self, queries: Tensor, keys: Tensor, ends: Tensor, group: int, dtype: torch.dtype) -> Tensor:
        rows = queries.repeat_interleave(group).view(-1, 1, self.size * group, 1)
        hidden = (rows < keys.view(len(rows), 1, 1, -1)) | (rows >= ends.view(len(rows), 1, 1, -1))
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class Layout:
    """Both, since which is cheaper depends on a layer's heads."""

    def __init__(
        self,
        paths: list[np.ndarray],
        positions: int,
        device: torch.device,
        two_way: Iterable[Iterable[np.ndarray]] = (),
    ) -> None:
        """`paths` holds the row positions of each sequence, and `two_way` some images' queries and keys."""
        self.two_way = [[indices(part, device) for part in image] for image in two_way]
        self.sequences = Sequences(paths, positions, device)
        self.longest = max(map(len, paths))
        short = self.longest**2 / 2 <= _MOST_MASKED  # or even the list of the blocks' keys would be large
        self.blocks = Blocks(paths, positions, len(self.sequences.shapes), device) if short else None

    def cheaper_blocks(self, heads: int, key_heads: int) -> Blocks | None:
        """The blocks, if they make fewer scores and a layer keeps no more for them, which the plan counts on."""
        sequences, blocks = self.sequences, self.blocks
        if blocks is None or blocks.scores >= sequences.scores or blocks.scores * heads // key_heads > _MOST_MASKED:
            return None
        # Queries and outputs, and keys and values. Sequences hold all four for every head.
        kept = heads * len(blocks.queries) + key_heads * blocks.key_count
        return blocks if kept <= 2 * heads * len(sequences.slots) else None


def causal_scores(length: int, on_gpu: bool) -> float:
    return length * min(length, (length + (_GPU_TILE if on_gpu else _CPU_TILE)) / 2)


def indices(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).long().to(device, non_blocking=True)


def in_batches(slots: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    parts = slots.split([count * length for count, length in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _similar_lengths(descending: list[int]) -> list[tuple[int, int]]:
    """Each batch's count and length, with little padding in any."""
    shapes = [(0, descending[0])]
    for length in descending:
        count, longest = shapes[-1]
        if longest > _SHORT and length < (1 - _MAX_PADDING) * longest:
            shapes.append((1, length))
        else:
            shapes[-1] = (count + 1, longest)
    return shapes


def _few_lengths(descending: list[int], few: int, most_padding: int) -> list[tuple[int, int]]:
    """Each batch's count and length. The neighbours that need the least padding are joined, down to `few` batches."""
    shapes = [(1, length) for length in descending]
    while len(shapes) > few:
        padding = [count * (longer - length) for (_, longer), (count, length) in itertools.pairwise(shapes)]
        if min(padding) > most_padding:
            break
        place = padding.index(min(padding))
        shapes[place] = (shapes[place][0] + shapes.pop(place + 1)[0], shapes[place][1])
    return shapes


def _padded_lengths(shapes: list[tuple[int, int]]) -> list[int]:
    return [length for count, length in shapes for _ in range(count)]
