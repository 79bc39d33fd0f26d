"""Where Kaggle puts what is attached to a notebook. It has two layouts, and a notebook cannot choose between them."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from nbkit.errors import ConfigError
from nbkit.system.files import cache_dir, staged

INPUTS = "/kaggle/input"
ARCHIVE = "inputs"  # the stem of the zip in a bundle's dataset, and so the folder that Kaggle unpacks it into

# The long layout is KIND/OWNER/SLUG/..., and the short one SLUG/...
_KINDS = ("datasets", "models", "notebooks")


def locate(path: str, inputs: str | os.PathLike[str] = INPUTS) -> str:
    """`path`, written for either layout, as it is in this session. What is not under `inputs` is left as it is."""
    if not Path(path).is_relative_to(inputs):
        return path
    parts = Path(path).relative_to(inputs).parts
    if len(parts) > 2 and parts[0] in _KINDS:
        places, rest = [Path(inputs, *parts[:3]), Path(inputs, parts[2])], parts[3:]
    else:
        places, rest = [place for place in attached(inputs) if (place.name,) == parts[:1]], parts[1:]
    for place in places:
        for candidate in _inside(place, rest):
            if candidate.exists():
                return str(candidate)
    present = ", ".join(place.name for place in attached(inputs)) or "nothing"
    raise ConfigError(
        f"{path} is not among this notebook's inputs (attached: {present}). Attach it with Add Input. If it was "
        "uploaded a moment ago, wait until Kaggle has processed it and run the notebook again."
    )


def attached(inputs: str | os.PathLike[str] = INPUTS) -> list[Path]:
    """The top folder of each dataset, model and notebook output."""
    short = [place for place in Path(inputs).glob("*") if place.name not in _KINDS]
    return sorted(short + [place for kind in _KINDS for place in Path(inputs, kind).glob("*/*")])


def _inside(place: Path, rest: tuple[str, ...]) -> Iterator[Path]:
    yield place.joinpath(*rest)
    if rest[:1] != (ARCHIVE,):
        return
    yield place.joinpath(*rest[1:])  # unpacked without a folder of its own
    if (archive := place / f"{ARCHIVE}.zip").is_file():
        yield _unpacked(archive).joinpath(*rest[1:])


def _unpacked(archive: Path) -> Path:
    with zipfile.ZipFile(archive) as opened:
        checksum = sum(member.CRC for member in opened.infolist())
        folder = cache_dir("kaggle") / f"{archive.parent.name}-{checksum:x}"
        if not folder.exists():
            with staged(folder) as draft:
                opened.extractall(draft)
    return folder
