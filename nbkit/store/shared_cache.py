"""Results that can be computed again, in a folder that several processes add to at once."""

import contextlib
import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbkit.store.event_log import Tail


class SharedCache:
    """The first value under a key stays."""

    def __init__(self, folder: Path) -> None:
        self.known: dict[str, Any] = {}
        self._folder = folder
        self._own = folder / f"{uuid.uuid4().hex}.jsonl"  # a file for each writer, so that none needs a lock
        self._tails: dict[Path, Tail] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what other processes have added."""
        for path in sorted(self._folder.glob("*.jsonl")):
            for found in self._tails.setdefault(path, Tail(path)).records():
                self._merge(found)

    def put(self, values: Mapping[str, Any]) -> None:
        if added := self._merge(values):
            with contextlib.suppress(OSError), self._own.open("a") as file:
                file.write(json.dumps(added) + "\n")

    def _merge(self, values: Mapping[str, Any]) -> dict[str, Any]:
        added = {key: value for key, value in values.items() if key not in self.known}
        self.known |= added
        return added
