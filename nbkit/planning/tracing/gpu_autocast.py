"""Making the CPU's autocast widen what a GPU's does, so that a pass here makes the tensors of a pass there."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# From the fp32 lists in torch's autocast_mode.h: those that a language model may call, and that a CPU leaves alone.
_WIDENED = (
    "cumprod", "cumsum", "exp", "expm1", "group_norm", "layer_norm", "linalg_vector_norm", "log", "log1p",
    "log_softmax.int", "logsumexp", "pow.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal", "rms_norm",
    "rsqrt", "softmax.int", "softplus", "sum", "sum.dim_IntList",
)  # fmt: skip


@contextmanager
def gpu_autocast() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    for name in _WIDENED:
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, functools.partial(_in_fp32, operation), "AutocastCPU")
    try:
        yield
    finally:
        del library  # which takes its kernels out again


def _in_fp32(operation: Any, *args: Any, **options: Any) -> Any:
    if not any(isinstance(value, torch.dtype) for value in (*args, *options.values())):  # the caller's choice stands
        args = tuple(value.float() if _is_half(value) else value for value in args)
    with torch.autocast("cpu", enabled=False):
        return operation(*args, **options)


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
