"""Keeping a pass's saved tensors in pinned host memory."""

import torch


class Offloader:
    """torch hands pinned memory out in powers of two, and keeps each size's freed blocks for that size alone.

    Micro-batches of several sizes would pin twice what the largest needs, so the blocks go when the size changes.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self._width, self._device = width, device
        self._block: int | None = None

    def saving(self, positions: int) -> torch.autograd.graph.save_on_cpu:
        block = (positions * self._width - 1).bit_length()
        if self._device.type == "cuda" and self._block not in (None, block):
            torch.cuda.synchronize(self._device)  # a block is busy until the copy out of it has ended
            _empty_host_cache()
        self._block = block
        return torch.autograd.graph.save_on_cpu(pin_memory=True)


def _empty_host_cache() -> None:
    """The platforms' torch has it only under the private name."""
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()
