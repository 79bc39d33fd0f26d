"""LoRA layers that add the adapter's product straight into the base layer's output.

PEFT writes the product out, scales it and adds it, which is three passes over a tensor as large as the layer's output.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

_KINDS = ("Linear", "Linear4bit", "Linear8bitLt")  # by name, since the last two exist only beside bitsandbytes


@contextmanager
def fused_lora_in(model: torch.nn.Module) -> Iterator[None]:
    """With recomputation, the backward pass belongs inside the block too. Saving does not: the names differ in it."""
    layers = {name: module for name, module in model.named_modules() if _is_plain_lora(module)}
    for name, layer in layers.items():
        model.set_submodule(name, _Fused(layer))
    try:
        yield
    finally:
        for name, layer in layers.items():
            model.set_submodule(name, layer)


def _is_plain_lora(module: Any) -> bool:
    """An earlier adapter may be DoRA, or have a bias. Those are left to PEFT."""
    if not isinstance(module, LoraLayer) or type(module).__name__ not in _KINDS or module.lora_variant:
        return False
    return [up.bias for up in module.lora_B.values()] == [None]


class _Fused(torch.nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        (self.adapter,) = layer.lora_B

    def __getattr__(self, name: str) -> Any:
        """Some models read a projection's `weight` or size as they run."""
        layer = super().__getattr__("layer")
        return layer if name == "layer" else getattr(layer, name)

    def forward(self, inputs: Tensor) -> Tensor:
        layer, adapter = self.layer, self.adapter
        rows = inputs.reshape(-1, inputs.shape[-1])  # so that the output is no view, which is slow to change in place
        output: Tensor = layer.base_layer(rows)
        if not layer.disable_adapters:
            wide = rows.dtype == output.dtype == torch.float32  # autocast would narrow what may not fit fp16
            with torch.autocast(rows.device.type, enabled=False) if wide else nullcontext():
                narrow = layer.lora_A[adapter](layer.lora_dropout[adapter](rows)).to(output.dtype)
                up = layer.lora_B[adapter].weight.to(output.dtype)
                # bitsandbytes can return a view that autograd forbids changing.
                add = output.addmm_ if type(layer.base_layer) is torch.nn.Linear else output.addmm
                output = add(narrow, up.T, alpha=layer.scaling[adapter])
        return output.view(*inputs.shape[:-1], output.shape[-1])
