"""How the loop holds its weights, and the plain way: data parallelism with a full copy on each rank.

Gradients are added up once a step, after every rank's backward passes, rather than during them as torch's DDP does.
So ranks may run different numbers of micro-batches, or none, and one that runs out of memory can start its share again
without the others knowing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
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


class Weights(ABC):
    """A model's trainable weights with their gradients and optimiser, however they are spread over the ranks."""

    lockstep: bool  # whether every rank must run the same number of passes
    scorer: Callable[..., Tensor]
    optimizer: torch.optim.Optimizer

    def __init__(self, model: Any, arguments: Any, precision: str) -> None:
        self.parameters = trainable(model)
        self.scaler = loss_scaler(collectives.device(), precision)
        self._max_norm = arguments.max_grad_norm or math.inf

    @property
    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    @property
    @abstractmethod
    def moments_size(self) -> int:
        """The bytes of optimiser state on this rank."""

    @property
    @abstractmethod
    def checkpoint_size(self) -> int:
        """The bytes that all ranks together write."""

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    @abstractmethod
    def discard_gradients(self) -> None: ...

    @abstractmethod
    def update(self) -> float:
        """Step by the sum of the ranks' gradients. Returns its norm; if that is not finite, no weight has changed."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    @abstractmethod
    def local_weights(self) -> list[Tensor]:
        """What this rank holds of each trainable weight. The next pass sees what is written into them."""

    @abstractmethod
    def whole_weights(self) -> dict[str, Tensor] | None:
        """The weights to save, gathered on rank 0. None means that the model's own are whole."""

    def _clipping(self, norm: float) -> float:
        return min(self._max_norm / (norm + 1e-6), 1.0)


def gradient_norm(gradients: Iterable[Tensor]) -> float:
    pieces = [piece for gradient in gradients for piece in gradient.flatten().split(_NORM_PIECE)]
    return float(torch.nn.utils.get_total_norm(pieces))


class Replicas(Weights):
    lockstep = False

    def __init__(self, model: Any, arguments: Any, precision: str) -> None:
        super().__init__(model, arguments, precision)
        self.scorer = Scorer(model, precision)
        self.optimizer = build_optimizer(model, arguments)
        # Every gradient is a view of one buffer, so a step takes one all-reduce and no copy.
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        self._gradients = torch.zeros(sum(sizes), device=collectives.device())
        for parameter, part in zip(self.parameters.values(), self._gradients.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)

    @property
    def moments_size(self) -> int:
        return 2 * self._gradients.nbytes

    @property
    def checkpoint_size(self) -> int:
        return self._gradients.nbytes + self.moments_size

    def discard_gradients(self) -> None:
        self._gradients.zero_()

    def update(self) -> float:
        collectives.add_up_in_place(self._gradients)
        self.scaler.unscale_(self.optimizer)  # after the sum, so that every rank sees the same overflow
        norm = gradient_norm([self._gradients])
        if math.isfinite(norm):
            self._gradients.mul_(self._clipping(norm))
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

    def local_weights(self) -> list[Tensor]:
        return [parameter.data for parameter in self.parameters.values()]

    def whole_weights(self) -> None:
        return None
