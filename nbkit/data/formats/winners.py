"""Which of two answers is the better, by each convention. A judge says whether the first is, or drops the row."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from nbkit.data.readers.cells import BadValue, Cells, column_key, is_blank
from nbkit.data.row_log import Dropped

Judge = Callable[[Cells], bool]

_TIES = re.compile(r"tie.*|draw|equal|same|both.*|neither")
_MISSING = ("nan", "na", "n/a", "#n/a", "null", "none")
_TRUE = ("true", "yes", "y", "good", "desirable", 1)
_FALSE = ("false", "no", "n", "bad", "undesirable", 0, -1)


def comparable(value: Any) -> Any:
    """A label in the form in which 1, "1.0" and "1,0" are equal, as are True and " TRUE"."""
    text = str(value).strip().replace("\u2212", "-")
    try:
        number = float(text if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) else text.replace(",", "."))
    except ValueError:
        return column_key(text)
    return number if math.isfinite(number) else text.lower()


def _label(cells: Cells, column: str) -> Any:
    label = comparable(cells.get(column))
    if is_blank(cells.get(column)) or label in _MISSING:
        raise Dropped("null label")
    return label


def _number(cells: Cells, column: str) -> float:
    number = _label(cells, column)
    if not isinstance(number, float):
        raise BadValue(f"`{column}` is {cells[column]!r:.40}, where a number such as 7.5 is needed. Correct it.")
    return number


def is_true(cells: Cells, column: str) -> bool:
    label = _label(cells, column)
    if label not in _TRUE + _FALSE:
        raise BadValue(f"`{column}` is {cells[column]!r:.40}. Write true or false, or 1 or 0.")
    return label in _TRUE


def _first_is_higher(first: float, second: float) -> bool:
    if first == second:
        raise Dropped("tie")
    return first > second


def by_scores(first: str, second: str) -> Judge:
    return lambda cells: _first_is_higher(_number(cells, first), _number(cells, second))


def by_sign(column: str) -> Judge:
    """Negative means the first."""
    return lambda cells: _first_is_higher(0, _number(cells, column))


def by_flags(*columns: str) -> Judge:
    """A column each for the first, the second and a tie."""

    def judge(cells: Cells) -> bool:
        flags = [is_true(cells, column) for column in columns]
        if sum(flags) != 1:
            raise BadValue(f"exactly one of {', '.join(columns)} should be 1. Correct the row.")
        return _first_is_higher(flags[0], flags[1])

    return judge


def by_winner(mapping: Mapping[str, Any]) -> Judge:
    """Labels that name an answer need no explaining. Numbers do: 1 can be the first or the second."""
    column = mapping["winner"]
    meanings: dict[Any, str] = {}
    if not mapping.keys() & {"a_wins", "b_wins"}:
        for side, other in ("ab", "ba"):
            meanings[mapping[f"answer_{side}"]] = f"{side}_wins"
            # With answer_a mapped to response_b, a bare "a" could mean either.
            if not re.search(f"(^|_){other}$", mapping[f"answer_{side}"]):
                meanings |= {f"{noun}{side}": f"{side}_wins" for noun in ("", "model_", "answer_", "response_")}
    for key in ("a_wins", "b_wins", "tie"):
        meanings |= {comparable(value): key for value in mapping.get(key, [])}

    def judge(cells: Cells) -> bool:
        label = comparable(cells.get(column))
        meaning = meanings.get(label) or ("tie" if _TIES.fullmatch(str(_label(cells, column))) else None)
        if meaning is None:
            raise BadValue(
                f"`{column}` is {cells[column]!r:.40}, and conventions differ on what that means. Say which value is "
                'which in `columns`, for example "a_wins": 1, "b_wins": 2, "tie": 0. Each may be a list.'
            )
        return _first_is_higher(meaning == "a_wins", meaning == "b_wins")

    return judge
