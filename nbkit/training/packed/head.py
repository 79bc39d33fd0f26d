"""Log-probabilities of target tokens, a chunk at a time. The logits of a whole micro-batch never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**24  # 64 MiB in fp32
_LIFT = 1024.0  # keeps small probabilities above fp16's floor while the head's slope is worked out


class ChunkedHead(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config.get_text_config()
        self.project = model.get_output_embeddings()
        self.rows = max(CHUNK_LOGITS // config.vocab_size, 1)
        # What a model does to its logits beyond these, the probe finds.
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        chunks = zip(hidden.split(self.rows), targets.split(self.rows), strict=True)
        if not torch.is_grad_enabled():
            return torch.cat([_exponentiate(self._logits(some), wanted)[0] for some, wanted in chunks])
        if any(parameter.requires_grad for parameter in self.project.parameters()):
            return torch.cat([checkpoint(self._logps, *chunk, use_reentrant=False) for chunk in chunks])
        return torch.cat([_FrozenHead.apply(*chunk, self._logits) for chunk in chunks])

    def _logps(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return -cross_entropy(self._logits(hidden), targets, reduction="none")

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
        # Hooks that offload saved tensors would otherwise send these short-lived ones to the host and back.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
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
