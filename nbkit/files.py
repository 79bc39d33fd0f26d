"""Finding files, and writing them so that a process killed halfway leaves the old content or the new."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once the block has ended without an error."""
    draft, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("draft", "old"))
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def cache_dir(name: str) -> Path:
    """A folder for results that can be computed again. It is outside the working folder, which is small on Kaggle."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nbkit"
    folder = Path(os.environ.get("NBKIT_CACHE") or default) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_local(name: str) -> bool:
    # Unlike Path's methods, these do not raise on text that cannot be a path.
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def is_path(name: str) -> bool:
    """Whether `name` is written as a path, and so cannot be a Hub id."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1
