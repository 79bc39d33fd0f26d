"""Opening a text file, gzipped or not, in whichever encoding it was saved."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nbkit.data.ledger import Ledger
from nbkit.data.values import MAX_ROW_CHARACTERS, TOO_LARGE
from nbkit.errors import DataError

_CHUNK = 1 << 20
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
# Bytes that cp1252 lacks, and its signs such as ³ and ¿ inside a word, where cp1250 has letters.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[a-z][\xb3\xb9\xbe\xbf][a-z]")
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "cp950"]


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def open_text(path: Path, ledger: Ledger) -> IO[str]:
    """Every kind of line ending reads as a line feed."""
    encoding = _encoding(path, ledger)
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(f"Line {number} of {name} {TOO_LARGE}")
        yield line.removeprefix("\ufeff")  # joined files keep each one's byte-order mark


def _encoding(path: Path, ledger: Ledger) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in head[:2]:
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    fault = _first_fault(path, encoding)
    if fault is None:
        return encoding
    line, nearby, seen_accents = fault
    # One stray byte in a UTF-8 file is damage. Reading it all as something else would garble the rest.
    if encoding == "utf-8-sig" and not seen_accents and not _is_mostly_utf8(nearby):
        guess = _code_page(nearby)
        if guess and _first_fault(path, guess) is None:
            word = re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", nearby.decode(guess, "ignore"))
            ledger.note(
                f"{path.name} is not UTF-8, and was read as {guess}. "
                f"If {word[0] if word else ''!r} is not what it says, save it as UTF-8."
            )
            return guess
    raise DataError(
        f"Line {line} of {path.name} holds bytes that are not text in the file's encoding. "
        "Repair that line, or save the file as UTF-8."
    )


def _first_fault(path: Path, encoding: str) -> tuple[int, bytes, bool] | None:
    """The line that does not decode, the bytes around it, and whether earlier chunks went beyond ASCII."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, run, seen_accents = 1, 0, False
    with open_bytes(path) as file:
        while True:
            chunk = file.read(_CHUNK)
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                return line + error.object[: error.start].count(b"\n"), chunk, seen_accents
            run = 0 if "\n" in text or "\r" in text or "}" in text else run + len(text)
            if run > MAX_ROW_CHARACTERS:  # now, and not after unpacking gigabytes
                raise DataError(f"Line {line} of {path.name} {TOO_LARGE}")
            if not chunk:
                return None
            line += text.count("\n")
            seen_accents = seen_accents or not chunk.isascii()


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", "replace")
    faults = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - faults >= faults


def _code_page(data: bytes) -> str | None:
    """Western European unless the text shows otherwise: on a few accents, a detector does worse than that rule."""
    runs = re.findall(rb"[\x80-\xff]+", data)
    is_latin = sum(len(run) for run in runs if len(run) > 3) * 4 <= sum(map(len, runs))
    if is_latin and not _NOT_WESTERN.search(data):
        return "cp1252"
    from charset_normalizer import from_bytes

    pages = ["cp1250", *_OTHER_SCRIPTS] if is_latin else _OTHER_SCRIPTS
    best = from_bytes(data[: data.rfind(b"\n") + 1] or data, cp_isolation=pages).best()
    return best.encoding if best else None
