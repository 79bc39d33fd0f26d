"""Loading the two sides of a run, the model that it started from and the one that it made, in the same way."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
import transformers

from nbkit.config import Config
from nbkit.errors import RunError
from nbkit.model import adapters, locating
from nbkit.model.loading import context_length, load_model, read_model_config
from nbkit.model.locating import ModelFiles
from nbkit.model.precision import DTYPES, autocast
from nbkit.settings import Settings
from nbkit.store.folder import RunFolder
from nbkit.store.inputs import as_started
from nbkit.training import collectives
from nbkit.training.reporter import Reporter

T = TypeVar("T")


def say(phase: str) -> None:
    """What the kernel shows while it waits."""
    if Reporter.current:
        Reporter.current.phase(phase)


def tokenizer_config(config: Config, **fields: Any) -> Config:
    """For reading a result's tokenizer, which has the run's overrides in it already."""
    return Config(**{"model": config.model, "data": "none", "trust_remote_code": config.trust_remote_code} | fields)


def starting_files(folder: RunFolder, with_adapter: bool = True) -> ModelFiles:
    """The weights that the run started from, downloaded again at the same revision if this is another machine."""
    config, earlier = as_started(folder), ModelFiles.load(folder.base_file)
    if earlier.adapter and not with_adapter:  # the adapter that it continued need not be there any more
        base = locating.local_folders(config.replace(adapter=None)).get("model", earlier.name)
        config = config.replace(model=base, adapter=None, revision=None)
    files = locating.with_weights(locating.locate(config, earlier))
    if earlier.changes(files.folders):
        raise RunError(
            f"The weights of {config.model}{f' or {config.adapter}' if config.adapter else ''} have changed since the "
            f"run in {folder.path} was trained on them. Put the earlier ones back."
        )
    return files


def on_both(folder: RunFolder, work: Callable[[Any, str], T]) -> tuple[T, T]:
    """`work(model, "base")` and `work(model, "tuned")`, with one model in memory at a time.

    The base side includes an adapter that the run continued, as DPO's reference does.
    """
    transformers.logging.disable_progress_bar()
    config, settings = folder.config(), Settings.load(folder.settings_file)
    say("loading the model")
    files = starting_files(folder)
    model = _load(files, config, settings)
    if files.adapter:
        model = adapters.with_adapter(model, files.adapter, torch_device="cpu")
    # A widened model has fp32 activations beside its fp16 weights.
    narrowed = autocast(collectives.device(), "fp16" if settings.wide and model.dtype == torch.float16 else "fp32")
    with torch.no_grad(), narrowed:
        before = work(model.eval(), "base")
    if not config.lora_r:
        del model
        gc.collect()
        say("loading the tuned model")
        model = _load(replace(files, model=folder.model), config, settings)
    elif files.adapter:  # the same layers, so the tuned weights take the place of the starting ones
        model.load_adapter(folder.adapter, "default", torch_device="cpu")
    else:
        model = adapters.with_adapter(model, folder.adapter, torch_device="cpu")
    with torch.no_grad(), narrowed:
        return before, work(model.eval(), "tuned")


def _load(files: ModelFiles, config: Config, settings: Settings) -> Any:
    device = collectives.device()
    dtype = DTYPES["fp32" if device.type == "cpu" and config.precision == "auto" else settings.precision]
    # A lone rank is given several cards when the model was too large for one.
    spread = device.type == "cuda" and collectives.world_size() == 1 and torch.cuda.device_count() > 1
    return load_model(config, settings, files, dtype, "auto" if spread else {"": device})


def context_of(folder: RunFolder) -> int | None:
    config = as_started(folder)
    return context_length(read_model_config(config, locating.locate(config, ModelFiles.load(folder.base_file))))
