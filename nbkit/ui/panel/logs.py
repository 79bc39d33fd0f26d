"""Following what the ranks print."""

import contextlib
from pathlib import Path

from nbkit.formatting import printable
from nbkit.store.folder import RunFolder

_LONGEST_LINE = 1 << 20  # bytes; output that never ends its line is broken here, so that it cannot pile up


class LogFile:
    """One growing log. With `backlog`, no read takes in more than that many of the newest bytes."""

    def __init__(self, path: Path, backlog: int | None = None) -> None:
        self._path = path
        self._backlog = backlog
        self._offset = 0
        self._unfinished = b""

    def read(self) -> list[str]:
        """The lines completed since the last call."""
        added = b""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            end = file.seek(0, 2)
            start = self._offset if self._backlog is None else max(self._offset, end - self._backlog)
            file.seek(start)
            if start > self._offset:
                self._unfinished = b""
                file.readline()  # the rest of a line whose beginning was skipped
            added = file.read()
            self._offset = file.tell()
        *lines, rest = (self._unfinished + added).split(b"\n")
        self._unfinished = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
        if len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = b""
        return [_as_shown(line) for line in lines]

    @property
    def unfinished(self) -> str:
        """The line still being written, such as a progress bar's latest state."""
        return _as_shown(self._unfinished)


def _as_shown(line: bytes) -> str:
    """What a terminal would end up showing: a progress bar redraws itself after each carriage return."""
    return printable(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))


class RankLogs:
    """Every rank's log, with each line marked by its rank when there are several."""

    def __init__(self, folder: RunFolder, backlog: int | None = None) -> None:
        self._folder = folder
        self._backlog = backlog
        self._files: dict[int, LogFile] = {}
        self._expected = folder.header().get("ranks") or 1

    def read(self) -> list[str]:
        for path in self._folder.logs.glob("rank-*.log"):
            name = path.stem.removeprefix("rank-")
            if name.isdecimal() and int(name) not in self._files:
                self._files[int(name)] = LogFile(path, self._backlog)
        return [self._marked(rank, line) for rank, file in sorted(self._files.items()) for line in file.read()]

    def unfinished(self) -> list[str]:
        return [self._marked(rank, line) for rank, file in sorted(self._files.items()) if (line := file.unfinished)]

    def _marked(self, rank: int, line: str) -> str:
        return f"[rank {rank}] {line}" if self._expected > 1 or max(self._files) > 0 else line
