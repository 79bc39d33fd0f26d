"""A source as a stream of examples. Only the first rows, which show the layout, are held at once."""

from collections.abc import Iterator, Mapping
from itertools import chain, groupby, islice
from typing import Any

from nbkit.data import column_names
from nbkit.data.example import Conversation
from nbkit.data.formats.convert import convert
from nbkit.data.formats.layouts import Layout, recognise
from nbkit.data.formats.mapping import checked_mapping, mapping_advice, named_columns
from nbkit.data.readers.cells import BadValue, Cells, column_key
from nbkit.data.readers.rows import Row, name_of, read_rows
from nbkit.data.report import describe_drops
from nbkit.data.row_log import Dropped, RowLog
from nbkit.errors import DataError
from nbkit.methods import Takes

_SAMPLE_ROWS = 100


class ExampleReader:
    """Iterate to read. `layout` and `row_log` then describe the latest pass.

    `takes` is what the method needs; with None, every layout is accepted.
    """

    layout: Layout

    def __init__(
        self,
        source: Any,
        split: str | None,
        columns: Mapping[str, Any] | None,
        max_samples: int | None,
        takes: Takes | None,
    ) -> None:
        if max_samples is not None and (not isinstance(max_samples, int) or max_samples < 1):
            raise DataError(f"`max_samples` should be a whole number above 0, not {max_samples!r}.")
        self.name = name_of(source)
        self.row_log = RowLog()
        self._source, self._split, self._max_samples, self.takes = source, split, max_samples, takes
        self._mapping = checked_mapping(columns)
        self._expected = column_names.KNOWN | set(named_columns(self._mapping))
        self._titles: dict[str, str] = {}
        self._keys: dict[tuple[str, ...], list[str]] = {}

    def __iter__(self) -> Iterator[Conversation]:
        self.row_log = RowLog()
        rows = read_rows(self._source, self._split, self.row_log, self._expected, few=self._max_samples is not None)
        kept = 0
        for row, cells in chain.from_iterable(
            self._with_layout(file) for _, file in groupby(rows, lambda row: row.file)
        ):
            try:
                yield convert(row.number, cells, self.layout, self.takes == "answers", self.row_log)
            except Dropped as reason:
                self.row_log.drop(str(reason), row.number)
                continue
            except BadValue as error:
                raise DataError(f"{row.place}: {error}") from None
            kept += 1
            if kept == self._max_samples:
                return
        if not self._titles:
            sliced = f" in the split {self._split}" if self._split else ""
            raise DataError(f"There are no rows in {self.name}{sliced}. Check that it is the data you meant.")
        if not kept:
            raise DataError(
                f"Every row of {self.name} was dropped: {describe_drops(self.row_log.drops())}. "
                + mapping_advice(self._titles)
            )

    def _with_layout(self, rows: Iterator[Row]) -> Iterator[tuple[Row, Cells]]:
        """One file's rows, with `layout` kept right for each."""
        self._titles, self._keys = {}, {}
        first = list(islice(rows, _SAMPLE_ROWS))
        sample = [self._keyed(row) for row in first]
        self._recognise(sample, first[0].file)
        for row in chain(first, rows):
            known = len(self._titles)
            cells = self._keyed(row)
            if len(self._titles) > known:  # in JSON, a column such as `system` may first appear anywhere
                self._recognise([*sample, cells], row.file)
            yield row, cells

    def _keyed(self, row: Row) -> Cells:
        titles = tuple(row.cells)
        keys = self._keys.get(titles)
        if keys is None:
            keys = [column_key(title) for title in titles]
            for key, title in zip(keys, titles, strict=True):
                self._titles.setdefault(key, title)
                if key in self._expected and keys.count(key) > 1:
                    raise DataError(f"There is more than one column named `{key}` in {row.file}. Rename one.")
            if len(self._keys) < 1000:
                self._keys[titles] = keys
        return dict(zip(keys, row.cells.values(), strict=True))

    def _recognise(self, sample: list[Cells], file: str) -> None:
        self.layout = layout = recognise(self._titles, sample, self._mapping, file)
        if layout.paired or self.takes == "answers" or (layout.shape == "labelled" and self.takes != "pairs"):
            return
        takers = 'method="kto" (or "sft", on the good answers)' if layout.shape == "labelled" else 'method="sft"'
        problem = f"Only one answer a row was found in {file}, which {takers} trains on."
        if self.takes is not None:
            raise DataError(f"{problem} Or does it hold pairs? {mapping_advice(self._titles)}")
        self.row_log.note(problem)
