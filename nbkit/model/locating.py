"""Finding a model's files, in a folder or on the Hub. The small ones come first, so a run is checked before its weights
are downloaded."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from nbkit.config import Config
from nbkit.errors import ConfigError, RunError
from nbkit.hub import hub_failures
from nbkit.system.files import is_local, is_path, read_json, read_record, write_json
from nbkit.system.secrets import hub_token

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]
_OTHER_FORMATS = ["onnx/*", "original/*", "runs/*", "checkpoint-*", "consolidated*"]
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")  # the first kind that exists is the one used
_SAMPLES, _SAMPLE_BYTES = 256, 4096


@dataclass(frozen=True)
class ModelFiles:
    name: str  # the base model as an adapter's config should name it
    model: Path
    adapter: Path | None = None
    revision: str | None = None  # the Hub commit; None for a local folder
    identity: str | None = None  # a digest of the weights, once they are here

    @property
    def tokenizer(self) -> Path:
        """An adapter's own tokenizer carries the template that it was trained with."""
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").is_file() else self.model

    def save(self, path: Path) -> None:
        write_json(path, {name: value and str(value) for name, value in asdict(self).items()})

    @classmethod
    def load(cls, path: Path) -> "ModelFiles":
        return read_record(path, cls)


def locate(config: Config, earlier: ModelFiles | None = None) -> ModelFiles:
    """The model's config and tokenizer, and the whole adapter. A resumed run keeps the `earlier` Hub revision."""
    name, adapter_name = config.model, config.adapter
    revision = earlier.revision if earlier else None
    model = _folder(name, "`model`", revision if earlier and earlier.name == name else None)
    if is_adapter(model):
        if adapter_name or not config.lora_r:
            raise ConfigError(f"`model` names an adapter ({name}). Give its base as `model`, or merge it first.")
        adapter_name, name = name, read_json(model / "adapter_config.json").get("base_model_name_or_path")
        if not name:
            raise ConfigError(f"{adapter_name} does not name its base. Give the base as `model` and it as `adapter`.")
        model = _folder(name, "the adapter's base model", revision)
    if not (model / "config.json").is_file():
        raise ConfigError(
            f"{name} has no config.json. `model` takes a transformers model; GGUF files cannot be trained."
        )
    adapter = _adapter(adapter_name) if adapter_name else None
    if is_local(name):
        return ModelFiles(str(model), model, adapter)
    return ModelFiles(name, model, adapter, revision=model.name)


def with_weights(files: ModelFiles) -> ModelFiles:
    """Download the weights, unless they are here already."""
    if files.revision:
        _download_weights(files.name, files.revision)
    if not weight_files(files.model):
        raise ConfigError(f"{files.name} has no safetensors or PyTorch weights. Name a model that has.")
    folders = [files.model, files.adapter] if files.adapter else [files.model]
    return ModelFiles(files.name, files.model, files.adapter, files.revision, _identity(folders))


def whole_folder(name: str, role: str) -> Path:
    """The folder of a model or an adapter, with its weights downloaded."""
    folder = _folder(name, role)
    if not is_local(name):
        _download_weights(name, folder.name)
    return folder


def weight_files(folder: Path) -> list[Path]:
    return next((found for pattern in _WEIGHTS if (found := sorted(folder.glob(pattern)))), [])


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()


def _adapter(name: str) -> Path:
    folder = whole_folder(name, "`adapter`")
    if not (folder / "adapter_config.json").is_file() or not weight_files(folder):
        raise ConfigError(f"{name} is not a PEFT adapter. `adapter` takes one, or a run that has saved one.")
    return folder


def _folder(name: str, role: str, revision: str | None = None) -> Path:
    path = Path(name).expanduser().resolve()
    if (path / "run.json").is_file():  # a run folder stands for its result
        return path / "model" if (path / "model").is_dir() else path / "adapter"
    if path.exists():
        return path
    if is_path(name):
        raise RunError(f"There is no folder {path} for {role}. Check the path.")
    return _download(name, SMALL_FILES, revision)


def _download_weights(name: str, revision: str) -> None:
    for pattern in _WEIGHTS:
        if weight_files(_download(name, [pattern], revision)):
            return


def _download(name: str, patterns: list[str], revision: str | None) -> Path:
    with hub_failures(name):
        options: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": _OTHER_FORMATS}
        return Path(huggingface_hub.snapshot_download(name, token=hub_token(), **options))


def _identity(folders: list[Path]) -> str:
    """Samples each weight file instead of reading gigabytes: any training changes nearly every byte."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in (folder / "config.json", folder / "adapter_config.json"):
            digest.update(path.read_bytes() if path.is_file() else b"")
        for path in weight_files(folder):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
