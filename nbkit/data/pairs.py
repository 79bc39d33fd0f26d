"""`load_pairs`: any preference data as lists of messages."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbkit.data.formats.reader import ExampleReader
from nbkit.data.report import describe_drops
from nbkit.errors import DataError
from nbkit.formatting import counted
from nbkit.system.files import cache_dir

if TYPE_CHECKING:
    import datasets

_IN_MEMORY_BYTES = 128 << 20


class Pairs:
    """`pairs[i]` is {"prompt": messages, "chosen": messages, "rejected": messages}, and `dataset` holds them all.

    `rows` is each pair's row in the source. `dropped` counts the rows left out, by reason, and `dropped_rows` names
    up to 1,000 of each.
    """

    def __init__(self, dataset: "datasets.Dataset", rows: list[int], reader: ExampleReader) -> None:
        self.dataset = dataset
        self.rows = rows
        self.layout = reader.layout.name
        self.warnings = reader.row_log.warnings()
        self._drops = reader.row_log.drops()
        self.dropped = {drop.reason: drop.total for drop in self._drops}
        self.dropped_rows = {drop.reason: drop.rows for drop in self._drops}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self.dataset[position] for position in range(len(self))[index]]
        return self.dataset[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.dataset)

    def __repr__(self) -> str:
        dropped = f"; dropped {describe_drops(self._drops)}" if self._drops else ""
        warnings = "".join(f"\nWarning: {warning}" for warning in self.warnings)
        return f"<{counted(len(self), 'pair')}, {self.layout}{dropped}>{warnings}"


def load_pairs(
    source: Any, split: str | None = None, columns: Mapping[str, Any] | None = None, *, max_samples: int | None = None
) -> Pairs:
    """Load a file, a folder, a Hub id (owner/name or owner/name:config), a Dataset, a DataFrame or a list of dicts.

    `split` may carry a slice, as in "train[:2000]". `columns` says which column is which where the layout is not
    recognised. In unpaired data with labels, each row has one answer, on the side that its label says.
    """
    reader = ExampleReader(source, split, columns, max_samples, "labels")  # which pairs give too
    rows: list[int] = []
    return Pairs(_as_dataset(_batches(reader, rows)), rows, reader)


def _batches(reader: ExampleReader, rows: list[int]) -> Iterator[Any]:
    import pyarrow

    turns = pyarrow.list_(pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string()}))
    schema = pyarrow.schema(dict.fromkeys(("prompt", "chosen", "rejected"), turns))
    examples = iter(reader)
    while batch := list(islice(examples, 500)):
        columns = zip(*(example.columns for example in batch), strict=True)
        rows += [example.row for example in batch]
        yield pyarrow.record_batch([pyarrow.array(column, turns) for column in columns], schema=schema)


def _as_dataset(batches: Iterator[Any]) -> "datasets.Dataset":
    """Small data stays in memory. Large data is mapped from a cached file, named by its content."""
    digest = hashlib.sha256()

    def hashed(batch: Any) -> Any:
        digest.update(batch.serialize())
        return batch

    batches = map(hashed, batches)
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size > _IN_MEMORY_BYTES:
            break
    import datasets  # after the first rows, so that bad input is refused without this wait
    import pyarrow

    if size <= _IN_MEMORY_BYTES:
        # Without a fingerprint, datasets makes one by pickling the table, at several times its size.
        return datasets.Dataset(pyarrow.Table.from_batches(held), fingerprint=digest.hexdigest()[:32])
    try:
        with tempfile.TemporaryDirectory(dir=cache_dir("pairs")) as scratch:
            draft = Path(scratch) / "pairs.arrow"
            with pyarrow.ipc.new_stream(str(draft), held[0].schema) as writer:
                for batch in chain(held, batches):
                    writer.write_batch(batch)
            path = draft.replace(cache_dir("pairs") / f"{digest.hexdigest()[:32]}.arrow")
    except OSError as error:
        raise DataError(f"Cannot cache the pairs ({error}). Free some disk, or point NBKIT_CACHE elsewhere.") from None
    return datasets.Dataset.from_file(str(path))
