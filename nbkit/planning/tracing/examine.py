"""A model built on the meta device, with its adapter, and measured."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import LlamaConfig
from transformers.pytorch_utils import Conv1D

from nbkit.config import Config
from nbkit.errors import ConfigError, NotPackable
from nbkit.model.adapters import lora_config, make_trainable
from nbkit.model.loading import stored_quantization, text_decoder, unloaded_model
from nbkit.planning.anatomy import Anatomy, Trace, Weights
from nbkit.planning.tracing.tracer import Tracer
from nbkit.training.packed.head import ChunkedHead

_MOST_TRACED = 8  # layers


def examine(config: Config, model_config: Any, adapter: Path | None = None) -> Anatomy:
    stored = _stored_quantization(config, model_config)
    model = unloaded_model(model_config, config.trust_remote_code)
    base = list(model.parameters())
    quantised = _quantisable(model, stored.get("llm_int8_skip_modules") or ())
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    model = _with_adapter(model, config, adapter)
    layers = _layers(model)
    original = {id(parameter) for parameter in base}

    def weigh(module: torch.nn.Module) -> Weights:
        sizes = {id(parameter): parameter.numel() for parameter in module.parameters()}
        linear = sum(size for key, size in sizes.items() if key in quantised)
        added = sum(size for key, size in sizes.items() if key not in original)
        return Weights(sum(sizes.values()) - linear - added, linear, added)

    whole, kind = weigh(model), "4bit" if stored.get("load_in_4bit") else "8bit" if stored else None
    value_bytes = getattr(getattr(model_config, "dtype", None), "itemsize", 2)
    sizes: dict[str, Any] = {
        "whole": whole,
        "layer": max(map(weigh, layers), key=lambda weights: weights.plain + weights.linear),
        "head": max(head.numel(), embedding.numel()),
        "tied": head is embedding,
        "largest_linear": max(quantised.values(), default=0),
        "trainable": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        "vocabulary": head.shape[0],
        "width": head.shape[1],
        "head_rows": ChunkedHead(model).rows,
        "stored": kind,
        "double_quantised": bool(stored.get("bnb_4bit_use_double_quant")) or not stored,
        "file_bytes": int(
            whole.plain * value_bytes + whole.linear * {"4bit": 0.52, "8bit": 1, None: value_bytes}[kind]
        ),
    }
    traces = _Traces(config, model, layers)  # this cuts the model down, so it comes last
    return Anatomy(
        **sizes,
        stand_ins=traces.stand_ins,
        trace=functools.cache(traces.trace),
        warnings=traces.warnings,
    )


class _Traces:
    """Traces of the model, or of a Llama of its size if it cannot run without its weights or its own kernels."""

    def __init__(self, config: Config, model: Any, layers: torch.nn.ModuleList) -> None:
        self._config, self._text = config, model.config.get_text_config()
        self._width = model.get_output_embeddings().weight.shape[1]
        self._layer_values = max(sum(parameter.numel() for parameter in layer.parameters()) for layer in layers)
        self._convolves = any(isinstance(module, torch.nn.Conv1d) for module in layers.modules())
        self.warnings: list[str] = []
        self.stand_ins = _stand_ins(layers)
        self._traced = max(self.stand_ins) + 1
        del layers[self._traced :]
        self._tracer = Tracer(model, layers, bool(config.lora_r))

    def trace(self, engine: str, precision: str, recompute: bool, on_gpu: bool) -> Trace:
        if engine == "packed" and self._convolves:
            raise NotPackable("it has layers besides attention that carry the chosen answer over into the rejected one")
        try:
            return self._tracer.trace(engine, precision, recompute, on_gpu)
        except Exception as error:  # a model's own code can raise anything
            if self.warnings or isinstance(error, NotPackable):
                raise
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.120}"
            self.warnings.append(
                f"This model cannot be run without its weights ({cause}), so its activations are estimated from a "
                "Llama of the same size, and may be well off."
            )
        llama = _with_adapter(unloaded_model(self._llama(), False), self._config.replace(target_modules="all-linear"))
        self._tracer = Tracer(llama, _layers(llama), bool(self._config.lora_r))
        return self._tracer.trace(engine, precision, recompute, on_gpu)

    def _llama(self) -> Any:
        inner = min(max(self._layer_values // (3 * self._width) - self._width, self._width), 8 * self._width)
        return LlamaConfig(
            vocab_size=self._text.vocab_size, hidden_size=self._width, intermediate_size=inner // 8 * 8,
            num_hidden_layers=self._traced, num_attention_heads=1, head_dim=self._width // 2 * 2,
        )  # fmt: skip


def _with_adapter(model: Any, config: Config, adapter: Path | None = None) -> Any:
    if not config.lora_r:
        return make_trainable(model, config, None)
    earlier = PeftConfig.from_pretrained(str(adapter)) if adapter else None
    with torch.device("meta"):
        if earlier is None or earlier.is_prompt_learning:  # which a rank refuses, with the reason
            return _with_lora(model, lora_config(model, config))
        earlier.inference_mode, earlier.base_model_name_or_path = False, None
        earlier.init_lora_weights = True  # the other ways need the weights' values
        return get_peft_model(model, earlier)


def _with_lora(model: Any, lora: LoraConfig) -> Any:
    """PEFT's own layers, put in by hand: `get_peft_model` imports bitsandbytes, which takes seconds."""
    model.requires_grad_(False)
    lora.init_lora_weights = False
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear | Conv1D) and check_target_module_exists(lora, name):
            model.set_submodule(name, LoraLinear(module, "default", config=lora, r=lora.r))
    return model


def _layers(model: Any) -> torch.nn.ModuleList:
    lists = [module for module in text_decoder(model).modules() if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        raise ConfigError(f"A {model.config.model_type} model has no stack of decoder layers. Choose another model.")
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


def _stand_ins(layers: torch.nn.ModuleList) -> list[int]:
    """The first layer stands only for itself, since no gradient may flow out of it."""
    builds = [[(name, p.shape) for name, p in layer.named_parameters()] for layer in layers]
    traceable = builds[1:_MOST_TRACED]
    return [0] + [1 + traceable.index(build) if build in traceable else 1 for build in builds[1:]]


def _quantisable(model: Any, skipped: Iterable[str]) -> dict[int, int]:
    """The size of each weight that bitsandbytes takes, by its id. Fused experts are not linear layers, and stay."""
    patterns = [re.compile(rf"(^|\.){re.escape(name)}(\.|$)") for name in skipped]
    return {
        id(module.weight): module.weight.numel()
        for name, module in model.named_modules()
        if (type(module) is torch.nn.Linear or isinstance(module, Conv1D))
        and module is not model.get_output_embeddings()
        and not any(pattern.search(name) for pattern in patterns)
    }


def _stored_quantization(config: Config, model_config: Any) -> dict[str, Any]:
    stored = stored_quantization(model_config.to_dict())
    if stored and not (stored.get("load_in_4bit") or stored.get("load_in_8bit")):
        problem = (
            f"is stored in {stored.get('quant_method', 'an unknown')} quantisation, which nbkit cannot train. Name the "
            'unquantised model, with `quantization="4bit"` if it needs it, or a bitsandbytes checkpoint of it.'
        )
        raise ConfigError(f"`model` ({config.model}) {problem}", {"model": problem})
    return stored
