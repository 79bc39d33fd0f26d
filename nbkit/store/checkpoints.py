"""Which checkpoints count. One does once it has a manifest, which is written after every rank's files."""

import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbkit.errors import RunError
from nbkit.formatting import format_size
from nbkit.store.folder import RunFolder
from nbkit.system.files import read_json, remove_folder, write_json

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_KEEP = 2


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    elapsed: float  # seconds of training so far
    num_tokens: float


def saved(folder: RunFolder) -> list[Path]:
    """The checkpoints' folders, oldest first, unverified."""
    return sorted(folder.checkpoints.glob("step-*"))


def make_room(folder: RunFolder, size: int) -> None:
    """Check that `size` bytes can be written, giving up all but the last checkpoint if that is what it takes."""
    if shutil.disk_usage(folder.path).free < size:
        for path in saved(folder)[:-1]:
            _remove(path)
    if (free := shutil.disk_usage(folder.path).free) < size:
        raise RunError(
            f"The disk is too full: saving takes {format_size(size)} and {format_size(free)} is free in {folder.path}. "
            "Free some space and resume, or resume with `output_dir` on a larger disk."
        )


def commit(folder: RunFolder, draft: Path, step: int, elapsed: float, num_tokens: float) -> None:
    """Turn `draft`, which every rank has finished writing, into the newest checkpoint."""
    files = {str(path.relative_to(draft)): _checksum(path) for path in sorted(draft.rglob("*")) if path.is_file()}
    manifest = {"version": FORMAT_VERSION, "step": step, "elapsed": elapsed, "num_tokens": num_tokens, "files": files}
    write_json(draft / _MANIFEST, manifest)
    draft.rename(folder.checkpoints / f"step-{step:08}")
    for path in saved(folder)[:-_KEEP]:
        _remove(path)


def latest(folder: RunFolder, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest intact checkpoint. A damaged one is moved aside, so that it is not counted among those kept."""
    for path in reversed(saved(folder)):
        try:
            manifest = _verified_manifest(path)
        except (OSError, ValueError, KeyError) as error:
            warn(f"Checkpoint {path.name} is damaged ({error}), so the run goes back to before it.")
            remove_folder(folder.checkpoints / "damaged")
            path.rename(folder.checkpoints / "damaged")
        else:
            return Checkpoint(path, manifest["step"], manifest["elapsed"], manifest["num_tokens"])
    return None


def _verified_manifest(path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = read_json(path / _MANIFEST)
    if manifest["version"] != FORMAT_VERSION:
        raise RunError(f"{path} was written by a newer nbkit (format {manifest['version']}). Upgrade nbkit.")
    for name, checksum in manifest["files"].items():
        if _checksum(path / name) != checksum:
            raise ValueError(f"{name} is not as it was written")
    return manifest


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _remove(path: Path) -> None:
    """Rename first, so that a kill in the middle leaves nothing that looks like a checkpoint."""
    doomed = path.with_name(".removed")
    remove_folder(doomed)
    remove_folder(path.rename(doomed))
