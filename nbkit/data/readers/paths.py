"""Telling a path from a Hub id, and a mistyped path from both."""

import difflib
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nbkit.data.readers.hub_sets import HUB_ID
from nbkit.data.readers.local_files import SUFFIXES, suffix_of
from nbkit.errors import DataError
from nbkit.system.files import is_local


def check_source(source: str) -> None:
    """Refuse at once what is plainly a missing path. Whether a Hub id exists is found out when it is read."""
    if is_local(source):
        return
    if source.startswith(("http://", "https://")):
        raise DataError(f"{source:.200} is a link. Give a Hub data set as owner/name, or download the file first.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    near = _near(path)
    if HUB_ID.fullmatch(source) and suffix_of(path) not in (*SUFFIXES, ".txt", ".xls") and not near:
        return
    advice = f"Did you mean {' or '.join(near)}?" if near else "Check the path; a Hub id is written owner/name."
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    raise DataError(f"There is no file or folder {source:.200}{where}. {advice}")


def _near(path: Path) -> list[str]:
    """Existing paths that differ from this one in its first missing part."""
    with suppress(OSError, ValueError, StopIteration):
        missing = next(part for part in (*reversed(path.parents), path) if not part.exists())
        entries = {entry.name.lower(): entry for entry in islice(missing.parent.iterdir(), 5000)}
        close = difflib.get_close_matches(missing.name.lower(), entries, cutoff=0.7)
        close += [name for name in entries if name.split(".")[0] == missing.name.lower() and name not in close][:3]
        repaired = [entries[name] / path.relative_to(missing) for name in close]
        return [str(candidate) for candidate in repaired if candidate.exists()]
    return []
