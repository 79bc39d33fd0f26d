"""Data parallelism with a full copy of the weights on each rank.

Gradients are added up once a step, after every rank's backward passes, rather than during them as torch's DDP does.
So ranks may run different numbers of micro-batches, or none, and one that runs out of memory can start its share again
without the others knowing.
"""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nbkit.training import collectives
from nbkit.training.adapters import trainable
from nbkit.training.packed.optimizers import build_optimizer
from nbkit.training.packed.scorer import Scorer
from nbkit.training.precision import loss_scaler

_NORM_PIECE = 2**20  # on a CPU, one fp32 norm over far more values than this loses digits


class Replicas:
    lockstep = False  # whether every rank must run the same number of passes

    def __init__(self, model: Any, arguments: Any, precision: str) -> None:
        self.scorer = Scorer(model, precision)
        self.parameters = trainable(model)
        self.optimizer = build_optimizer(model, arguments)
        self.scaler = loss_scaler(collectives.device(), precision)
        self._max_norm = arguments.max_grad_norm or math.inf
        # Every gradient is a view of one buffer, so a step takes one all-reduce and no copy.
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        self._gradients = torch.zeros(sum(sizes), device=collectives.device())
        for parameter, part in zip(self.parameters.values(), self._gradients.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)

    @property
    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    @property
    def moments_size(self) -> int:
        """The bytes of optimiser state on this rank."""
        return 2 * self._gradients.nbytes

    @property
    def checkpoint_size(self) -> int:
        """The bytes that all ranks together write."""
        return self._gradients.nbytes + self.moments_size

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def discard_gradients(self) -> None:
        self._gradients.zero_()

    def update(self) -> float:
        """Add the ranks' gradients up and step. Returns their norm; if that is not finite, no weight has changed."""
        collectives.add_up_in_place(self._gradients)
        self.scaler.unscale_(self.optimizer)  # after the sum, so that every rank sees the same overflow
        norm = float(torch.nn.utils.get_total_norm(self._gradients.split(_NORM_PIECE)))
        if math.isfinite(norm):
            self._gradients.mul_(min(self._max_norm / (norm + 1e-6), 1.0))
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.discard_gradients()
        return norm

    def save(self, folder: Path) -> None:
        if collectives.rank() == 0:
            save_file(
                {name: p.detach().contiguous() for name, p in self.parameters.items()}, folder / "weights.safetensors"
            )
            torch.save(
                {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}, folder / "optimizer.pt"
            )

    def load(self, folder: Path) -> None:
        weights = load_file(folder / "weights.safetensors")
        for name, parameter in self.parameters.items():
            parameter.data.copy_(weights[name])
        state = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def whole_weights(self) -> dict[str, Tensor] | None:
        """The weights to save, gathered on rank 0. None means that the model's own are whole."""
        return None
