"""SHA-256 of whole files. A large file is read once: its digest is remembered for as long as its stamp is the same."""

import contextlib
import hashlib
import json
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nbkit.formatting import MIB
from nbkit.system.files import cache_dir, read_json, write_json

_WORTH_REMEMBERING = MIB
_CLOCK_TICK = 2.0  # seconds; a file that was written so recently may change again without its times showing it
_READERS = 4


def stamp(path: Path) -> list[int]:
    """Any write changes this. The modification time can be set back, but the status time cannot."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digests(files: Mapping[str, Path]) -> dict[str, str]:
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(files, pool.map(file_digest, files.values()), strict=True))


def file_digest(path: Path) -> str:
    before, started = stamp(path), time.time()
    if before[0] < _WORTH_REMEMBERING:
        return _read(path)
    real, known = path.resolve(), None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        known = read_json(_record(real))
        if known["stamp"] == before:
            return str(known["digest"])
    from_hub = None if known else _hub_digest(path)  # one that has changed since we saw it is no longer the Hub's
    digest = from_hub or _read(path)
    if from_hub or (stamp(path) == before and started - before[2] / 1e9 > _CLOCK_TICK):
        with contextlib.suppress(OSError):
            write_json(_record(real), {"stamp": before, "digest": digest})
    return digest


def _record(path: Path) -> Path:
    return cache_dir("digests") / f"{value_digest(str(path))}.json"


def _hub_digest(path: Path) -> str | None:
    """The Hub's cache names a large file by its SHA-256."""
    if not path.is_symlink() or not re.fullmatch("[0-9a-f]{64}", name := path.readlink().name):
        return None
    from huggingface_hub import constants

    return name if path.resolve().is_relative_to(Path(constants.HF_HUB_CACHE).resolve()) else None


def _read(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(4 * MIB):
            digest.update(block)
    return digest.hexdigest()
