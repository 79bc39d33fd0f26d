"""Rows from a Hub data set, through `datasets`."""

import re
from collections.abc import Iterator
from typing import Any

from nbkit.data.splits import choose_split
from nbkit.errors import DataError

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")


def read_hub(source: str, split: str | None, stream: bool) -> Iterator[Any]:
    """`source` is owner/name or owner/name:config. With `stream`, only the rows that are read are downloaded."""
    import datasets

    repository, _, config = source.partition(":")
    try:
        # Opening a stream downloads nothing, so a wrong split is refused before a download starts.
        streams = datasets.load_dataset(repository, config or None, streaming=True)
    except Exception as error:
        if stream:
            raise _explained(error, source) from error
        streams = None  # offline, where an earlier download may still serve
    try:
        name = None if streams is None else choose_split(split, list(streams), source)
        splits = streams if stream else datasets.load_dataset(repository, config or None)
        yield from splits[name or choose_split(split, list(splits), source)]
    except DataError:
        raise
    except Exception as error:  # the network, the Hub and each file format raise their own kinds
        raise _explained(error, source) from error


def _explained(error: Exception, source: str) -> DataError:
    said = str(error).strip().split("\nExample of usage")[0][:500]
    if "config" in said.lower() and isinstance(error, ValueError):
        advice = f"Name a config like this: {source.partition(':')[0]}:CONFIG."
    elif isinstance(error, FileNotFoundError):
        advice = "No file or folder has that name either. Check it; for a private or gated set, set HF_TOKEN."
    else:
        advice = "Check the id and the connection (on Kaggle, turn Internet on), or download the files and name them."
    return DataError(f"Cannot load {source} from the Hub: {said.rstrip('.')}. {advice}")
