"""Which files `from_pretrained` would read and what it would call their tensors, for reading those one at a time."""

from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from nbkit.errors import RunError
from nbkit.files import read_json

_NAMES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


def files_to_read(folder: Path) -> list[Path]:
    """A folder may hold the same weights in other layouts too."""
    for name in _NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            files = [folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]
            if missing := [file.name for file in files if not file.is_file()]:
                raise RunError(f"{folder} lacks {missing[0]}, which its index lists. Download the model again.")
            return files
    raise RunError(f"{folder} has neither model.safetensors nor pytorch_model.bin. Name a transformers model.")


class Names:
    """transformers renames, fuses and splits many checkpoints' tensors as it loads them."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self.expected = model.state_dict()
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._prefix = model.base_model_prefix

    def of(self, key: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor, and the pattern of the converter that it passes through, if any."""
        name, pattern = rename_source_key(key, self._renamings, self.converters, self._prefix, self.expected)
        if name not in self.expected and key in self.expected:  # a rule has matched a name that is new already
            return key, None
        return name, pattern
