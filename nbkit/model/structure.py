"""Finding a model's parts by how they are built, since every family names them differently."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from nbkit.errors import ConfigError


def text_decoder(model: Any) -> nn.Module:
    """The stack of layers without the head. In a vision-language model, that of the text."""
    return model.get_decoder()


def decoder_layers(model: Any) -> nn.ModuleList:
    lists = [module for module in text_decoder(model).modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise ConfigError(f"A {model.config.model_type} model has no stack of decoder layers. Choose another model.")
    return max(lists, key=lambda layers: sum(1 for _ in layers.parameters()))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def mixers(model: Any) -> list[nn.Module]:
    """What mixes positions in a hybrid, beside attention. Recurrent layers, too, begin with a convolution."""
    modules = text_decoder(model).modules()
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


@contextmanager
def forward_through(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, calls of this one module go to `wrapper`, with its own `forward` as the first argument."""
    earlier = vars(module).get("forward")
    module.forward = functools.partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


def name_of(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)
