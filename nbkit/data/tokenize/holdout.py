"""Choosing the held-out pairs. Prompts recur, so all the pairs of a prompt go to the same side."""

import numpy as np

_AUTO_SHARE = 0.05
_AUTO_MOST = 200
_AUTO_LEAST_PAIRS = 10


def held_out(prompt_keys: np.ndarray, fraction: float | str, seed: int) -> np.ndarray:
    """A mask over the pairs. At least one prompt is always left to train on."""
    count = len(prompt_keys)
    if isinstance(fraction, str):
        wanted = min(_AUTO_MOST, max(1, round(_AUTO_SHARE * count))) if count >= _AUTO_LEAST_PAIRS else 0
    else:
        wanted = max(1, round(fraction * count)) if fraction else 0
    _, group_of, sizes = np.unique(prompt_keys, return_inverse=True, return_counts=True)
    held = np.zeros(len(sizes), dtype=bool)
    room = min(wanted, count - 1)
    for group in np.random.RandomState(seed).permutation(len(sizes)):  # this generator's stream never changes
        if room == 0:
            break
        if sizes[group] <= room:
            held[group] = True
            room -= sizes[group]
    if wanted and not held.any() and len(sizes) > 1:
        held[sizes.argmin()] = True
    return held[group_of]
