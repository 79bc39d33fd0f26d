"""Writing a run's whole model, a tensor at a time. Memory follows the largest tensor and one shard, not the model."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from nbkit import models
from nbkit.errors import ConfigError, RunError
from nbkit.files import read_json
from nbkit.models import ModelFiles
from nbkit.runs.drafts import check_disk
from nbkit.runs.folder import RunFolder
from nbkit.training.afterwards.sides import say, starting_files
from nbkit.training.afterwards.tensors import ShardWriter, Weights, stored_as
from nbkit.training.afterwards.updates import Update, plan_updates
from nbkit.training.loading import model_class, stored_quantization
from nbkit.training.precision import DTYPES

_SAMPLE = 2**16  # values of each tensor on which rounding is measured


def merge(folder: RunFolder, draft: Path, base: str | None, precision: str) -> dict[str, Any]:
    """Write the weights into `draft`, and say where the config is and what rounding did."""
    config = folder.config()
    say("reading the base")
    if config.lora_r:
        source = _unquantised_base(folder, base)
        weights = Weights(source)
        updates = plan_updates(folder.adapter, _skeleton(source, config.trust_remote_code), weights)
    else:
        source, updates = folder.model, {}
        weights = Weights(source)
    floats = DTYPES.get(precision)
    return {"source": source, "dtype": floats and _name(floats), "rounding": write(weights, updates, draft, floats)}


def write(weights: Weights, updates: dict[str, list[Update]], draft: Path, floats: torch.dtype | None) -> float:
    """Returns the error that rounding added, as a share of the adapter's whole change."""
    total = sum(entry.size(floats) for entry in weights.entries.values())
    check_disk(draft, total)
    writer, done, squares = ShardWriter(draft), 0, torch.zeros(2, dtype=torch.float64)
    for name, entry in weights.entries.items():
        say(f"writing the weights, {done / total:.0%}")
        writer.make_room(entry.size(floats))
        writer.add(name, _final(weights, name, updates.get(name, []), stored_as(entry.dtype, floats), squares))
        done += entry.size(floats)
    writer.finish()
    error, change = squares.tolist()
    return (error / change) ** 0.5 if change else 0.0


def _final(weights: Weights, name: str, steps: list[Update], dtype: torch.dtype, squares: torch.Tensor) -> torch.Tensor:
    """Adds the squared rounding error and the squared change to `squares`."""
    tensor = weights.read(name)
    if not steps and tensor.dtype == dtype:
        return tensor
    if steps:
        tensor = tensor.float()
        picked = slice(None, None, tensor.numel() // _SAMPLE | 1)
        before = tensor.flatten()[picked].clone()
        for step in steps:
            tensor = step.apply(tensor)
        exact = tensor.flatten()[picked]
        squares += tensor.numel() * torch.stack([exact.to(dtype).float() - exact, exact - before]).square().mean(dim=1)
    tensor = tensor.to(dtype)
    if tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        raise RunError(
            f'{name} is not finite in {_name(dtype)}. Export with precision="fp32", or check the run\'s loss.'
        )
    return tensor


def _unquantised_base(folder: RunFolder, base: str | None) -> Path:
    trained_on = ModelFiles.load(folder.base_file).name
    if base is None:
        try:
            files = starting_files(folder, with_adapter=False)
        except RunError as error:
            raise RunError(f"{error} If the base is somewhere else now, name it with `base=`.") from None
    else:
        files = models.locate(folder.config().replace(model=base, adapter=None))
        if files.adapter:
            raise ConfigError(f"`base` names an adapter ({base}). Give a whole model.")
    if stored_quantization(read_json(files.model / "config.json")):
        raise ConfigError(
            f"{base or trained_on} is stored quantised, and merging into it would round the adapter away. Name the "
            'unquantised model that it was made from: `base="owner/name"`.'
        )
    return (files if base is None else models.with_weights(files)).model


def _skeleton(source: Path, trust_remote_code: bool) -> Any:
    model_config = AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        return model_class(model_config).from_config(model_config, trust_remote_code=trust_remote_code)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
