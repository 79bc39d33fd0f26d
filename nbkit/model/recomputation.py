"""Trading time for memory by recomputing layers' activations in the backward pass."""

from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from nbkit.model.structure import text_decoder


def set_recomputation(model: Any, count: int) -> None:
    """Recompute the first `count` layers. The last ones are the first that the backward pass frees."""
    layers = [module for module in text_decoder(model).modules() if isinstance(module, GradientCheckpointingLayer)]
    if count and not model.is_gradient_checkpointing:
        # transformers 5.23 renamed this.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    for index, layer in enumerate(layers):
        layer.gradient_checkpointing = index < count
