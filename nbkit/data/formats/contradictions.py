"""Finding rows that prefer opposite answers to one prompt, as an export with a row for each annotator has them."""

from array import array
from typing import Any

from nbkit.data.example import Conversation
from nbkit.data.row_log import RowLog

_REMARK = (
    "another row has the same prompt and answers with the opposite verdict. All are kept, and pull against each "
    "other. If they are annotators' votes, keep one row with the majority's verdict."
)


class Contradictions:
    """Keeps two numbers a row, and none of the text."""

    def __init__(self) -> None:
        self._rows, self._verdicts = array("q"), array("q")

    def add(self, example: Conversation) -> None:
        prompt, *answers = map(_hashes, example.columns)
        # Of one text, since the differences between hashes of tuples repeat from prompt to prompt.
        # Quartered, so that a difference and its negative fit in 64 bits.
        chosen, rejected = (hash(f"{prompt}{example.tools}{answer}") // 4 for answer in answers)
        self._rows.append(example.row)
        self._verdicts.append(chosen - rejected)  # so the opposite verdict is its negative

    def flag(self, row_log: RowLog) -> None:
        import numpy as np

        verdicts = np.array(self._verdicts)
        for row in np.sort(np.array(self._rows)[np.isin(verdicts, -verdicts)]):
            row_log.flag(_REMARK, int(row))


def _hashes(turns: list[dict[str, Any]]) -> list[int]:
    """Texts are hashed as they are, since taking their `repr` first makes the check three times as slow."""
    return [hash(value if isinstance(value, str) else repr(value)) for turn in turns for value in turn.values()]
