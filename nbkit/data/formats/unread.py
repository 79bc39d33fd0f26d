"""Finding text in a row that its example does not hold, so that it is named and does not just vanish."""

import re
from collections.abc import Collection
from typing import Any

from nbkit.data.example import Conversation
from nbkit.data.formats.nested import leaves, parents, unspelled
from nbkit.data.readers.cells import Cells
from nbkit.data.row_log import RowLog

# A single word under such a name is bookkeeping. A sentence is text, whatever its column is called.
_BOOKKEEPING = re.compile(
    r"(^|[._])(u?u?ids?|idx|index|key|hash|sha\d*|url|at|by|date|time|timestamp|version|split|source|origin|dataset"
    r"|status|type|models?(_name)?(_?\w)?|lang(uage)?|from_name|to_name|users|annotator|judge|file_upload)$"
)
# One figure, such as a price or a date, perhaps with its unit or time. Several may be what the prompt asks about.
_NO_TEXT = re.compile(
    r"([^\w\s]|[\d_])*( [%€$£]| \d+:[\d:.+-]+)?|true|false|null|none|nan|n/a|[-+]?[\d.]+e[-+]?\d+", re.IGNORECASE
)


def note_unread(cells: Cells, used: Collection[str], example: Conversation, row_log: RowLog) -> None:
    others = [name for name in cells if name not in used and name not in row_log.unread]
    if not others:
        return
    containers = {name.rpartition(".")[0] for name in cells}
    held = [text for text in leaves(example.parts) if isinstance(text, str)]
    for name in others:
        if any(parent in used for parent in parents(name)):
            continue
        values = leaves(unspelled(cells[name]), list if name in containers else dict | list)  # fields are columns too
        if any(_is_text(name, value) and not _is_copy(value, held) for value in values):
            row_log.unread[name] = example.row


def _is_text(name: str, value: Any) -> bool:
    if not isinstance(value, str) or _NO_TEXT.fullmatch(value.strip()):
        return False
    if re.search(r"(image|img|photo|picture)s?[._]url", name):  # such a link stands for something to be seen
        return True
    return not (len(value) < 200 and value.isascii() and " " not in value.strip() and _BOOKKEEPING.search(name))


def _is_copy(value: str, held: list[str]) -> bool:
    value = value.strip()
    return any(value == text.strip() or (len(value) > 20 and value in text) for text in held)
