"""Starting Python so that a `random.py` or `datasets.py` of the user's is not taken for the library."""

import contextlib
import os
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]  # where this nbkit was found


def module_command(module: str, *arguments: str) -> list[str]:
    """Python 3.10 has no -P. There, `nbkit/__init__.py` takes the working folder off the path."""
    return [sys.executable, *["-P"] * (sys.version_info >= (3, 11)), "-m", module, *arguments]


def whole_path() -> list[str]:
    return [os.fspath(entry) or "." for entry in sys.path]


def library_path() -> list[str]:
    """This process's import path, without the working folder or the script's."""
    entries, unwanted = whole_path(), {Path()}
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and entries and Path(entries[0]) == Path(os.path.realpath(script)).parent:
        del entries[0]
    with contextlib.suppress(OSError):  # it may have been deleted
        unwanted.add(Path.cwd())
    kept = [entry for entry in entries if not {Path(entry), Path(os.path.realpath(entry))} & unwanted]
    if _ROOT in map(Path, kept):
        return kept
    # A checkout may be the working folder. It then goes behind the libraries, but before any other nbkit.
    others = [entry for entry in kept if Path(entry, "nbkit").is_dir()]
    return [*(entry for entry in kept if entry not in others), str(_ROOT), *others]
