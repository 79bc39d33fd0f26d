"""Nested fields as columns, named by paths such as `data.answer1`.

A path through a list gives a list: `completions.score` has an item for each completion. A number picks one.
Label Studio's results are named by their question, as in `annotations.result.overall.selected`.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from nbkit.data.readers.cells import BadValue, Cells, column_key, parse_cell

_INDEX = re.compile(r"\.(-?\d+)(?=[.\[]|$)|\[(-?\d+)\]")
_MOST_FIELDS = 200  # of a list's items; more are data, such as a word count, and not columns
_WHOLE = ("tools", "functions")
_WITHDRAWN = ("discarded", "draft")


def with_paths(cells: Cells, opened: Collection[str], wanted: Collection[str]) -> Cells:
    """Adds what is nested in `cells`, and the `wanted` paths that have numbers in them.

    Messages, and JSON that is written as text, are looked into only in the columns that are `opened`.
    """
    by_question = not any(".value" in path for path in wanted)  # or they are wanted as the file has them
    waiting = [(key, unspelled(value) if key in opened else value) for key, value in cells.items()]
    for path, value in waiting:  # which grows
        if isinstance(value, dict | list) and path.rpartition(".")[2] not in _WHOLE:
            for name, item in _fields(value, path in opened, by_question).items():
                cells.setdefault(f"{path}.{name}", item)
                waiting.append((f"{path}.{name}", item))
    for path in [path.removesuffix(".status") for path in cells if path.endswith(".status")]:
        _blank_withdrawn(cells, path)
    for path in wanted:
        if path not in cells and without_indexes(path) in cells:
            value = unspelled(cells[without_indexes(path)])
            for index in (int("".join(found)) for found in _INDEX.findall(path)):
                value = value[index] if isinstance(value, list) and -len(value) <= index < len(value) else None
            cells[path] = value
    return cells


def without_indexes(path: str) -> str:
    return _INDEX.sub("", path)


def unspelled(value: Any) -> Any:
    """The list or object that a sheet's cell spells, or else the cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadValue):
            return parse_cell(value)
    return value


def leaves(value: Any, within: Any = dict | list) -> Iterator[Any]:
    if isinstance(value, within):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, within)
    else:
        yield value


def short_names(paths: Collection[str], sample: Sequence[Cells]) -> dict[str, str]:
    """Names for the fields of objects as if they were the row's own: `prompt` for `data.prompt`."""
    objects = {path for cells in sample for path, value in cells.items() if isinstance(unspelled(value), dict)}
    names = {}
    for path in paths:
        root = max((parent for parent in parents(path) if parent in objects), key=len, default=None)
        if root and path[len(root) + 1 :] not in paths:
            names[path] = path[len(root) + 1 :]
    uses = Counter(names.values())
    return {name: path for path, name in names.items() if uses[name] == 1}


def parents(path: str) -> list[str]:
    return [path[: dot.start()] for dot in re.finditer(r"\.", path)]


def _fields(value: Any, of_messages: bool, by_question: bool) -> Cells:
    if isinstance(value, dict):
        if by_question and value.get("from_name") and "value" in value:
            return {column_key(value["from_name"]): value["value"]}
        is_message = not value.keys().isdisjoint(("role", "from"))
        return {} if is_message and not of_messages else {column_key(name): item for name, item in value.items()}
    if not isinstance(value, list) or not isinstance(next(filter(None, value), None), dict | list):
        return {}
    items = [_fields(item, of_messages, by_question) for item in value if not _is_withdrawn(item)]
    names = dict.fromkeys(name for item in items for name in item)
    return {name: [item.get(name) for item in items] for name in islice(names, _MOST_FIELDS)}


def _is_withdrawn(item: Any) -> bool:
    """Label Studio and Argilla export the verdicts that annotators took back, too."""
    return isinstance(item, dict) and (item.get("was_cancelled") is True or item.get("status") in _WITHDRAWN)


def _blank_withdrawn(cells: Cells, question: str) -> None:
    """For Argilla's forms that list the statuses beside the responses."""
    states = unspelled(cells[f"{question}.status"])
    if isinstance(states, list) and any(state in _WITHDRAWN for state in states):
        for path in [path for path in cells if f"{path}.".startswith(f"{question}.")]:
            if isinstance(given := unspelled(cells[path]), list) and len(given) == len(states):
                cells[path] = [None if state in _WITHDRAWN else item for item, state in zip(given, states, strict=True)]
