"""Which model a folder holds: the files that decide it, and their digests."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from nbkit.system.digests import file_digests

WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")  # the first kind that exists is the one used
_CONFIGS = ("config.json", "adapter_config.json", "*.index.json")
_TOKENIZER = (
    "tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "added_tokens.json",
    "special_tokens_map.json", "chat_template.*", "generation_config.json",
)  # fmt: skip
_SAMPLES, _SAMPLE_BYTES = 256, 4096

Folders = Mapping[str, Path]  # by their role, "model" or "adapter"


def weight_files(folder: Path) -> list[Path]:
    return next((found for pattern in WEIGHTS if (found := sorted(folder.glob(pattern)))), [])


def weight_digests(folders: Folders) -> dict[str, str]:
    """Of all that decides what the model computes, by names such as "model/config.json"."""
    files: dict[str, Path] = {}
    for role, folder in folders.items():
        brings_code = (config := folder / "config.json").is_file() and b'"auto_map"' in config.read_bytes()
        found = [*weight_files(folder), *_matching(folder, [*_CONFIGS, *["*.py"] * brings_code])]
        files |= {f"{role}/{path.name}": path for path in found}
    return file_digests(files)


def tokenizer_files(folders: Folders) -> dict[str, Path]:
    return {f"{role}/{path.name}": path for role, folder in folders.items() for path in _matching(folder, _TOKENIZER)}


def changed_files(earlier: Mapping[str, str], now: Mapping[str, str], roles: Iterable[str]) -> list[str]:
    """Those that were edited, added or removed, in the given roles."""
    names = sorted(name for role in roles for name in {*earlier, *now} if name.partition("/")[0] == role)
    return [name for name in names if earlier.get(name) != now.get(name)]


def sampled_digest(folders: Iterable[Path]) -> str:
    """What release 0.1 stored. It can miss a change, so it only recognises the weights of such a run."""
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


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
