"""Limits on how far a packed file may unpack. Text packs to about a fifth, and the most repetitive to a fiftieth."""

import gzip
import io
import zipfile
from pathlib import Path

from nbkit.data.readers.text_files import open_bytes
from nbkit.errors import DataError

_MAX_RATIO = 200
_ANY_RATIO_BELOW = 32_000_000
_MAX_WORKBOOK = 1_000_000_000  # its texts are held in memory
_CHECKED_BYTES = 2_000_000_000  # a file that is sound so far is large, and streamed


def check_gzip(path: Path) -> None:
    """Before any row is parsed, which is a hundred times slower than unpacking it."""
    with path.open("rb") as packed:
        if packed.read(2) != b"\x1f\x8b":
            return
        packed.seek(0)
        with gzip.open(packed) as file:
            while file.tell() < _CHECKED_BYTES and file.read(1 << 22):
                _check_ratio(file.tell(), packed.tell(), path)


def workbook_bytes(path: Path) -> io.BytesIO:
    with open_bytes(path) as file:
        content = io.BytesIO(file.read(_MAX_WORKBOOK))
    with zipfile.ZipFile(content) as archive:
        size = sum(member.file_size for member in archive.infolist())  # reading stops at the size that is declared
    if size > _MAX_WORKBOOK:
        raise DataError(f"{path.name} unpacks to over {_MAX_WORKBOOK:,} bytes, which is the limit. Save it as CSV.")
    _check_ratio(size, path.stat().st_size, path)
    return content


def _check_ratio(unpacked: int, packed: int, path: Path) -> None:
    if unpacked > max(_ANY_RATIO_BELOW, _MAX_RATIO * packed):
        raise DataError(
            f"{path.name} unpacks to over {_MAX_RATIO} times its size, which is the limit. If it really is your data, "
            "save it unpacked, as JSONL or CSV."
        )
