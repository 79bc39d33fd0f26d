"""Host memory and disk. In a container, the limit that counts is the container's, not the machine's."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The files that hold the limit and the use, and the line of memory.stat that counts page cache on the file lists.
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


@dataclass(frozen=True)
class Host:
    """One reading, in bytes. None means that it could not be read."""

    ram_total: int | None
    ram_used: int | None  # without page cache, which the system gives back when it needs the room
    disk_free: int | None
    disk_total: int | None


def read_host(folder: Path) -> Host:
    """The RAM that this process may use, and the disk that `folder` is on, or will be on once it exists."""
    return Host(*_ram(), *_disk(folder))


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ram() -> tuple[int | None, int | None]:
    readings = list(_container_limits())
    try:
        machine = psutil.virtual_memory()
        readings.insert(0, (machine.total, machine.total - machine.available))
    except OSError:
        pass
    return min(readings, key=lambda reading: reading[0]) if readings else (None, None)


def _container_limits() -> Iterator[tuple[int, int | None]]:
    """The limit and use of this process's control group and of each one above it, since any of them can kill it."""
    for line in _read(_MEMBERSHIP).splitlines() or ["0::/"]:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, (limit_file, use_file, cache_lines) = (_CGROUPS / "memory", _V1) if controllers else (_CGROUPS, _V2)
        relative = Path(name.lstrip("/"))
        for group in (root / part for part in (relative, *relative.parents)):
            limit = _read(group / limit_file)
            if limit.isdecimal():  # "max" where there is none
                yield int(limit), _used(group, use_file, cache_lines)


def _used(group: Path, use_file: str, cache_lines: tuple[str, ...]) -> int | None:
    used = _read(group / use_file)
    if not used.isdecimal():
        return None
    stats = (line.partition(" ") for line in _read(group / "memory.stat").splitlines())
    return max(0, int(used) - sum(int(value) for name, _, value in stats if name in cache_lines))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _disk(folder: Path) -> tuple[int | None, int | None]:
    folder = folder.absolute()
    for place in (folder, *folder.parents):
        try:
            usage = shutil.disk_usage(place)
        except FileNotFoundError:
            continue
        except OSError:
            break
        return usage.free, usage.total
    return None, None
