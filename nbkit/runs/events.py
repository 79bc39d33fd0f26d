"""Events: lines of JSON that each process appends to a file of its own, and that anyone can follow."""

import json
import os
import time
from pathlib import Path
from typing import Any

from nbkit.hardware.secrets import redact
from nbkit.runs.folder import RunFolder

Event = dict[str, Any]


class EventWriter:
    """Appends to `events/<name>.jsonl`. One file a process, because Drive and NFS do not append atomically."""

    def __init__(self, folder: RunFolder, name: str, attempt: int, rank: int | None = None) -> None:
        self.attempt = attempt
        self.rank = rank
        self._path = folder.events / f"{name}.jsonl"
        self._append("\n")  # ends any line that a killed process left half written

    def write(self, kind: str, **fields: Any) -> None:
        event = {"kind": kind, "time": time.time(), "attempt": self.attempt, "rank": self.rank, **fields}
        self._append(redact(json.dumps(event)) + "\n")

    def note(self, text: str, level: str = "info") -> None:
        """Tell the user something; `level` is "info" or "warning"."""
        self.write("note", level=level, text=text)

    def _append(self, text: str) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(text.encode())


class Tail:
    """Reads the complete lines added to a file since the last call."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset

    def lines(self) -> list[bytes]:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                added = file.read()
        except FileNotFoundError:
            return []
        end = added.rfind(b"\n") + 1
        self.offset += end
        return added[:end].split(b"\n")[:-1]

    def records(self) -> list[Any]:
        """The added lines as JSON, without those that a kill or a full disk cut short."""
        records = []
        for line in self.lines():
            try:
                records.append(json.loads(line))
            except ValueError:
                continue
        return records


class EventReader:
    """Follows every process's events."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.events
        self._tails: dict[str, Tail] = {}

    def read(self) -> list[Event]:
        """The events written since the last call, oldest first."""
        # The supervisor's file is read first: once it says that a run has ended, the others are complete.
        paths = sorted(self._folder.glob("*.jsonl"), key=lambda path: path.stem != "supervisor")
        events = [event for path in paths for event in self._tails.setdefault(os.fspath(path), Tail(path)).records()]
        return sorted(events, key=lambda event: (event["attempt"], event["time"]))
