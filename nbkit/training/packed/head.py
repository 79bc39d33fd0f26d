"""Log-probabilities of target tokens, a chunk at a time. The logits of a whole micro-batch never exist."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from nbkit.training import collectives

CHUNK_LOGITS = 2**24  # 64 MiB in fp32
_GPU_ROWS = 256  # with fewer, a card spends its time reading the head's weights
_LIFT = 1024.0  # keeps small probabilities above fp16's floor while the head's slope is worked out

# From a chunk's logits and targets to one more figure for each token, which takes no gradient.
Note = Callable[[Tensor, Tensor], Tensor]


def is_first_choice(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets[:, None])[:, 0] == logits.amax(1)


def aligned_logps(logits: Tensor, targets: Tensor) -> Tensor:
    """WPO's measure: the log of a token's probability over that of a typical one in its place."""
    logps = logits.log_softmax(1)
    return logps.gather(1, targets[:, None])[:, 0] - logps.mul_(2).exp_().sum(1).log()


def chunk_rows(vocabulary: int, on_gpu: bool) -> int:
    return max(CHUNK_LOGITS // vocabulary, _GPU_ROWS if on_gpu else 1)


class ChunkedHead(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config.get_text_config()
        self.project = model.get_output_embeddings()
        self.rows = chunk_rows(config.vocab_size, collectives.device().type == "cuda")
        # What a model does to its logits beyond these, the probe finds.
        factors = [getattr(config, name, None) or 1.0 for name in ("logit_scale", "lm_head_multiplier")]
        self.scale = math.prod(factors) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor, targets: Tensor, note: Note | None = None) -> tuple[Tensor, Tensor]:
        """The targets' log-probabilities, and what `note` makes of each."""
        notes = torch.zeros(len(targets), device=targets.device)
        chunks = zip(hidden.split(self.rows), targets.split(self.rows), notes.split(self.rows), strict=True)
        return torch.cat([self._chunk(*chunk, note) for chunk in chunks]), notes

    def _chunk(self, hidden: Tensor, targets: Tensor, notes: Tensor, note: Note | None) -> Tensor:
        def logits_of(states: Tensor) -> Tensor:
            logits = self._logits(states)
            if note:
                notes.copy_(note(logits.detach(), targets))
            return logits

        def logps_of(states: Tensor) -> Tensor:
            return -cross_entropy(logits_of(states), targets, reduction="none")

        if not torch.is_grad_enabled():
            return _exponentiate(logits_of(hidden), targets)[0]
        if any(parameter.requires_grad for parameter in self.project.parameters()):
            return checkpoint(logps_of, hidden, use_reentrant=False)
        return _FrozenHead.apply(hidden, targets, logits_of)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.project(hidden).float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return logits


def _exponentiate(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, and each row's sum once `logits` has been turned into unnormalised probabilities.

    It works in place, since `cross_entropy` and its backward pass would make three more tensors of this size.
    """
    picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets[:, None])
    total = logits.exp_().sum(1, keepdim=True)
    return (picked - total.log())[:, 0], total


class _FrozenHead(torch.autograd.Function):
    """Pays for the head once. A log-probability depends on one hidden state alone, so its slope can be taken while the
    logits are at hand, and the backward pass only has to scale it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            logits = logits_of(hidden)
        values = logits.detach()
        logps, total = _exponentiate(values, targets)
        # By each logit, a log-probability's slope is one at its target, less that logit's probability.
        values.mul_(-_LIFT / total).scatter_add_(1, targets[:, None], torch.full_like(total, _LIFT))
        ctx.save_for_backward(*torch.autograd.grad(logits, hidden, values))
        return logps

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = ctx.saved_tensors
        return (slope * (upstream[:, None] / _LIFT)).to(slope.dtype), None, None
