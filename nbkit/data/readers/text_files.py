"""Opening a text file, gzipped or not, in whichever encoding it was saved."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from nbkit.data.readers.cells import MAX_ROW_CHARACTERS, TOO_LARGE
from nbkit.data.row_log import RowLog
from nbkit.errors import DataError

_SAMPLE_BYTES = 1 << 14
# The encodings to try, and how much disorder each is forgiven: a few accents are no evidence against Western European.
_ENCODINGS = {
    "utf_8": 2.5, "utf_16": 2.0, "utf_32": 2.0, "utf_16_le": 0.1, "utf_16_be": 0.1, "cp1252": 0.15,
    "cp1250": 0, "cp1251": 0, "cp1253": 0, "cp1255": 0, "cp1256": 0, "cp874": 0, "cp932": 0, "gb18030": 0, "cp949": 0,
    "cp950": 0,
}  # fmt: skip
_MOST_DISORDER = 0.1  # beyond it, the file is damaged UTF-8
_WHOLE = re.compile(rb"(?s)(.{4})*(?<=[\0-/])")  # in all these encodings, a character ends there


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


@contextmanager
def open_text(path: Path, row_log: RowLog) -> Iterator[IO[str]]:
    """Every kind of line ending reads as a line feed."""
    sample = _sample(path)
    encoding = _encoding_of(sample)
    if encoding != "utf_8":
        word = re.search(r"\w{0,12}[^\0-\x7f\ufeff]\w{0,12}", sample.decode(encoding, "ignore"))
        check = f" If {word[0]!r} is not what it says, save it as UTF-8." if word else ""
        row_log.note(f"{path.name} is not UTF-8, and was read as {encoding}.{check}")
    with io.TextIOWrapper(open_bytes(path), "utf_8_sig" if encoding == "utf_8" else encoding) as file:
        try:
            yield file
        except UnicodeDecodeError:
            file.seek(0)
            file.reconfigure(errors="replace")
            number = next(at for at, line in enumerate(bounded_lines(file, path.name), 1) if "\ufffd" in line)
            raise DataError(
                f"Line {number} of {path.name} holds bytes that are not text in the file's encoding. "
                "Repair that line, or save the file as UTF-8."
            ) from None


def _encoding_of(sample: bytes) -> str:
    matches = from_bytes(sample, steps=32, threshold=3, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False)
    disorder = {name: match.chaos - _ENCODINGS[name] for match in matches for name in match.could_be_from_charset}
    disorder.setdefault("utf_8", _MOST_DISORDER)
    return min(disorder, key=disorder.__getitem__)


def bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(f"Line {number} of {name} {TOO_LARGE}")
        yield line.removeprefix("\ufeff")  # joined files keep each one's byte-order mark


def _sample(path: Path) -> bytes:
    """The first block that goes beyond ASCII, and so says something about the encoding."""
    with open_bytes(path) as file:
        head = file.read(_SAMPLE_BYTES)
        blocks = chain([head], iter(lambda: file.read(_SAMPLE_BYTES), b""))
        block = next((block for block in blocks if not block.isascii()), head)
        block += b"" if _WHOLE.match(block) else file.read(1 << 20)  # a long stretch without spaces
        whole = _WHOLE.match(block)
        return whole[0] if whole and file.read(1) else block
