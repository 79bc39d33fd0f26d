"""Which pairs each step, rank and micro-batch gets. A step's pairs depend on the seed alone, never on the ranks."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from nbkit.training.packed.packing import Pair

_ATTENTION_PARITY = 8192  # about the length at which attention costs as much as the rest of a layer


def step_indices(step: int, count: int, batch_size: int, seed: int) -> list[int]:
    """The pairs of `step` (from 1). An epoch's last step may be short, since no pair is repeated to fill it."""
    epoch, place = divmod(step - 1, math.ceil(count / batch_size))
    return [int(index) for index in _order(count, seed, epoch)[place * batch_size : (place + 1) * batch_size]]


@functools.lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that this generator never changes, which a run resumed after an upgrade relies on.
    return np.random.RandomState([seed, epoch]).permutation(count)


def deal(pairs: Sequence[Pair], ranks: int) -> list[list[Pair]]:
    """Shares of about equal cost: the costliest pair left goes to the rank with the least so far."""
    shares: list[list[Pair]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for pair in sorted(pairs, key=_cost, reverse=True):
        rank = loads.index(min(loads))
        shares[rank].append(pair)
        loads[rank] += _cost(pair)
    return shares


def _cost(pair: Pair) -> float:
    return pair.tokens * (1 + pair.longest / _ATTENTION_PARITY)


def micro_batches(pairs: Sequence[Pair], token_budget: int) -> list[list[Pair]]:
    """First fit, longest first. A pair over the budget goes alone."""
    batches: list[list[Pair]] = []
    sizes: list[int] = []
    for pair in sorted(pairs, key=lambda pair: pair.tokens, reverse=True):
        place = next((place for place, size in enumerate(sizes) if size + pair.tokens <= token_budget), len(sizes))
        if place == len(sizes):
            batches.append([])
            sizes.append(0)
        batches[place].append(pair)
        sizes[place] += pair.tokens
    return batches
