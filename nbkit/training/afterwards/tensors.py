"""Reading a model's weights a tensor at a time, and writing them a small shard at a time."""

import functools
import math
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from nbkit.files import write_json
from nbkit.sizes import MIB
from nbkit.training.pretrained import files_to_read

SHARD_BYTES = 512 * MIB

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype

    def size(self, floats: torch.dtype | None) -> int:
        return math.prod(self.shape) * stored_as(self.dtype, floats).itemsize


def stored_as(dtype: torch.dtype, floats: torch.dtype | None) -> torch.dtype:
    return floats if floats and dtype.is_floating_point else dtype


class Weights:
    """The tensors in a model's or an adapter's folder. `entries` describes them without loading any."""

    def __init__(self, folder: Path) -> None:
        self._unpickled = functools.lru_cache(maxsize=1)(_unpickle)
        self.entries = {name: entry for file in files_to_read(folder) for name, entry in self._describe(file).items()}

    def read(self, name: str) -> torch.Tensor:
        """A copy, from a file opened for this alone: pages of a mapped file count as memory until it is closed."""
        file = self.entries[name].file
        if file.suffix != ".safetensors":
            return self._unpickled(file)[name].clone(memory_format=torch.contiguous_format)
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(name).clone()

    def _describe(self, file: Path) -> dict[str, Entry]:
        if file.suffix != ".safetensors":
            return {name: Entry(file, tuple(t.shape), t.dtype) for name, t in self._unpickled(file).items()}
        entries = {}
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it is not a dict)
                part = tensors.get_slice(name)
                dtype = _FLOATS.get(part.get_dtype()) or tensors.get_tensor(name).dtype
                entries[name] = Entry(file, tuple(part.get_shape()), dtype)
        return entries


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


class ShardWriter:
    """Writes transformers' sharded layout, holding one shard at most."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, torch.Tensor] = {}
        self._written: list[list[str]] = []
        self._total = 0

    def make_room(self, size: int) -> None:
        """Call this before a tensor is read, so that a large one never shares memory with a full shard."""
        if self._held and sum(tensor.nbytes for tensor in self._held.values()) + size > SHARD_BYTES:
            self._flush()

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self._held[name] = tensor
        self._total += tensor.nbytes

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        places: dict[str, str] = {}
        for index, names in enumerate(self._written):
            file = "model.safetensors" if count == 1 else f"model-{index + 1:05}-of-{count:05}.safetensors"
            (self._folder / f"{index}.part").rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            listing = {"metadata": {"total_size": self._total}, "weight_map": places}
            write_json(self._folder / "model.safetensors.index.json", listing)

    def _flush(self) -> None:
        save_file(self._held, self._folder / f"{len(self._written)}.part", metadata={"format": "pt"})
        self._written.append(list(self._held))
        self._held = {}
