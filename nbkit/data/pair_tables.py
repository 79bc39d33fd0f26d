"""Pairs as a `datasets.Dataset`, and back. Arrow needs one type for a column, so tools and arguments are JSON text."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbkit.data.formats.messages import REASONING, Message
from nbkit.errors import DataError
from nbkit.system.files import cache_dir

if TYPE_CHECKING:
    import datasets

_IN_MEMORY_BYTES = 128 << 20
_SIDES = ("prompt", "chosen", "rejected")

Row = dict[str, Any]


class _NotPlain(Exception):
    """A row has more than roles and contents."""


def as_dataset(read: Callable[[], Iterator[Row]]) -> "datasets.Dataset":
    """Plain data gets no columns for reasoning, tools and images. Reading starts again at a row with any."""
    try:
        return _stored(_batches(read(), plain=True))
    except _NotPlain:
        return _stored(_batches(read(), plain=False))


def as_row(stored: Row) -> Row:
    if "tools" not in stored:
        return stored
    row = {side: [_with_arguments(_filled(turn), json.loads) for turn in stored[side]] for side in _SIDES}
    return row | _filled({"tools": stored["tools"] and json.loads(stored["tools"]), "images": stored["images"]})


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _with_arguments(turn: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        {**_filled(call), "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", ())
    ]
    return {**turn, "tool_calls": calls} if calls else turn


def _batches(rows: Iterator[Row], plain: bool) -> Iterator[Any]:
    import pyarrow

    def dumped(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    text = pyarrow.string()
    call = pyarrow.struct({"id": text, "type": text, "function": pyarrow.struct({"name": text, "arguments": text})})
    fields, more = {"role": text, "content": text}, {}
    if not plain:
        fields |= dict.fromkeys((REASONING, "name", "tool_call_id"), text)
        fields |= {"tool_calls": pyarrow.list_(call), "weight": pyarrow.int8()}
        more = {"tools": text, "images": pyarrow.list_(text)}
    schema = pyarrow.schema(dict.fromkeys(_SIDES, pyarrow.list_(pyarrow.struct(fields))) | more)
    while batch := list(islice(rows, 500)):
        for row in batch:
            if not plain:
                row |= {side: [_with_arguments(turn, dumped) for turn in row[side]] for side in _SIDES}
                row["tools"] = dumped(row["tools"]) if row.get("tools") else None
            elif row.get("tools") or row.get("images") or any(len(turn) > 2 for side in _SIDES for turn in row[side]):
                raise _NotPlain
        yield pyarrow.RecordBatch.from_pylist(batch, schema)


def _stored(batches: Iterator[Any]) -> "datasets.Dataset":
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
