"""Noticing that a disk is full, and keeping enough of it to say so."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path

ADVICE = "The disk is full. Free some space, or put `output_dir` and the model cache (HF_HOME) on a larger one."
SIGNS = "No space left on device|Disk quota exceeded|File too large|PytorchStreamWriter failed|unexpected pos"
_ROOM = 2**17


def means_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Reserve:
    """Some room in `folder`, held by a file with no name, which the system frees however this process ends."""

    def __init__(self, folder: Path) -> None:
        self.refused = False  # because the disk is full
        self._files = contextlib.ExitStack()
        try:
            file = self._files.enter_context(tempfile.TemporaryFile(dir=folder, prefix=".nbkit-"))  # noqa: SIM115
            file.write(os.urandom(_ROOM))  # zeros would take no room on a disk that compresses
            file.flush()
            os.fsync(file.fileno())
        except OSError as error:
            self.refused = means_full(error)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._files.close()


def is_full(folder: Path) -> bool:
    """By trying, since a quota does not show in the free space."""
    (trial := Reserve(folder)).release()
    return trial.refused
