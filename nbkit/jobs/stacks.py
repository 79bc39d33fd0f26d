"""Where a stalled rank waits. Ranks dump their stacks on SIGUSR1, which works even inside native code."""

import contextlib
import linecache
import re
import signal
import sysconfig
import time
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from nbkit.store.folder import RunFolder
from nbkit.store.progress import Rank

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_LIBRARIES = (sysconfig.get_path("stdlib"), "/site-packages/", "/dist-packages/", "<frozen ")
_PATIENCE = 10.0


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}' + f"\n    {self.source}".rstrip()


class Stack(NamedTuple):
    """Of the main thread, outermost frame first."""

    frames: list[Frame]

    @property
    def in_collective(self) -> bool:
        return bool(self.frames) and "/torch/distributed/" in self.frames[-1].file

    @property
    def place(self) -> Frame | None:
        """The innermost line that is not a library's."""
        own = [frame for frame in self.frames if not any(part in frame.file for part in _LIBRARIES)]
        return (own or self.frames)[-1] if self.frames else None

    def __str__(self) -> str:
        return "\n".join(f"  {frame}" for frame in self.frames)


def read_stacks(folder: RunFolder, ranks: Mapping[int, Rank]) -> dict[int, Stack]:
    asked = []
    for number, rank in ranks.items():
        with contextlib.suppress(psutil.Error):
            if process := rank.process.find():
                process.send_signal(signal.SIGUSR1)
                process.resume()  # a suspended process takes no signals
                asked.append(number)
    deadline = time.monotonic() + _PATIENCE
    while not all(_read(folder, number).frames for number in asked) and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(0.2)  # the main thread comes last
    return {number: _read(folder, number) for number in ranks}


def _read(folder: RunFolder, rank: int) -> Stack:
    text = ""
    with contextlib.suppress(OSError):
        text = folder.stack_file(rank).read_text(errors="replace").rpartition("(most recent call first)")[2]
    frames = [Frame(file, int(line), function) for file, line, function in reversed(_FRAME.findall(text))]
    entered = [at for at, frame in enumerate(frames) if frame.file.endswith("/nbkit/jobs/rank.py")]
    return Stack(frames[entered[-1] if entered else 0 :])  # what lies above only started the rank
