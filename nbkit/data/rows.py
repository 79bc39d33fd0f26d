"""Any source as one stream of numbered rows."""

import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nbkit.data import memory, names
from nbkit.data.hub import read_hub
from nbkit.data.ledger import Ledger
from nbkit.data.local import files_of, read_file
from nbkit.data.paths import check_source
from nbkit.data.splits import choose_split, parse_split
from nbkit.data.values import BadValue, Cells, check_limits
from nbkit.errors import DataError
from nbkit.files import is_local


class Row(NamedTuple):
    number: int  # runs on through the files of a folder
    cells: Cells
    file: str
    number_in_file: int

    @property
    def place(self) -> str:
        return f"Row {self.number_in_file} of {self.file}"


def name_of(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return memory.NAME
    text = os.fspath(source)
    return Path(text).expanduser().absolute().name if is_local(text) else text


def read_rows(
    source: Any, split: str | None, ledger: Ledger, expected: Collection[str] = names.KNOWN, few: bool = False
) -> Iterator[Row]:
    """`expected` are the column names that mark a sheet's header. `few` says that only the first rows will be read."""
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    if isinstance(source, str):
        check_source(source)
    last = 0
    offsets: dict[str | None, int] = {}
    for part in parse_split(split):
        offset = offsets.setdefault(part.name, last)
        total = 0
        if part.needs_total:
            source = list(source) if isinstance(source, Iterator) else source
            total = sum(1 for _ in _split_rows(source, part.name, Ledger(), expected, False, 0))
        stream = (few or part.stop is not None) and not part.needs_total
        for row in islice(_split_rows(source, part.name, ledger, expected, stream, offset), *part.bounds(total)):
            last = max(last, row.number)
            yield row


def _split_rows(
    source: Any, split: str | None, ledger: Ledger, expected: Collection[str], stream: bool, offset: int
) -> Iterator[Row]:
    for name, read in _tables(source, split, ledger, expected, stream):
        number = 0
        for number, cells in read(ledger.after(offset)):
            row = Row(offset + number, cells, name, number)
            if cells is None:
                ledger.drop("null row", row.number)
                continue
            try:
                if not isinstance(cells, dict):
                    raise BadValue(f"is {cells!r:.60}, but a row must be an object with named columns.")
                check_limits(cells)
            except BadValue as error:
                raise DataError(f"{row.place} {error}") from None
            yield row
        offset += number


def _tables(
    source: Any, split: str | None, ledger: Ledger, expected: Collection[str], stream: bool
) -> list[tuple[str, Callable[[Ledger], Iterator[tuple[int, Any]]]]]:
    """The name and the reader of each table in the split."""
    if not isinstance(source, str):
        splits = memory.splits_in(source) or {"train": source}
        table = splits[choose_split(split, list(splits), memory.NAME)]
        return [(memory.NAME, lambda _: memory.read_memory(table))]
    if not is_local(source):
        return [(source, lambda _: memory.numbered(read_hub(source, split, stream), source))]
    path = Path(source).expanduser()
    sheet = None if path.is_dir() else split
    files = files_of(path, split, ledger)
    return [(file.name, partial(read_file, file, expected=expected, sheet=sheet)) for file in files]
