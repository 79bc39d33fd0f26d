"""A cell as a list of {role, content}, from any of the ways that people write conversations."""

import re
from typing import Any

from nbkit.data.readers.cells import BadValue, is_blank
from nbkit.data.row_log import Dropped

Message = dict[str, str]
Turns = list[Message]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_UNREAD_FIELDS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_SPELLED_MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{\s*["'](role|from|messages)["']\s*:"""
    r"""|\s*(\[\s*)?\{\s*["']\w+["']\s*:(?=.*["'](role|from)["']\s*:\s*["']"""
    rf"""({"|".join(_ROLES)})["'])""",
    re.DOTALL | re.IGNORECASE,
)


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def spells_messages(value: Any) -> bool:
    """Whether this is text that starts like messages in JSON or Python."""
    return isinstance(value, str) and _SPELLED_MESSAGES.match(value) is not None


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    if value is None:
        raise Dropped("null")
    if isinstance(value, list) and all(isinstance(block, dict) for block in value):
        return "".join(map(_block_text, value))
    raise BadValue(f"holds {value!r:.60}, where text is needed. Correct it, or map other columns with `columns=`.")


def _block_text(block: dict[str, Any]) -> str:
    kind = block.get("type", "text")
    if kind not in ("text", "input_text", "output_text") or not block.keys() & {"text", "value"}:
        raise BadValue(f"holds content of type {kind!r:.40}, but nbkit trains on text only. Remove such rows.")
    return as_text(block.get("value") if block.get("text") is None else block["text"])


def as_messages(value: Any, role: str) -> list[Message]:
    """`role` is who speaks, if the cell is bare text."""
    if isinstance(value, dict) and "messages" in value:
        if not is_blank(value.get("tools")):
            raise BadValue("defines tools, which nbkit does not pass to the template. Write them into the messages.")
        value = value["messages"]
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        return [message(role, as_text(value))]
    if len(value) == 1 and not isinstance(value[0], dict | list):
        return [message(role, as_text(value[0]))]
    if value and all(
        isinstance(item, dict) and "type" in item and not {"role", "from"} & item.keys() for item in value
    ):
        return [message(role, as_text(value))]
    return [_as_message(item) for item in value]


def _as_message(item: Any) -> Message:
    if item is None:
        raise Dropped("null")
    if isinstance(item, dict) and not ("role" in item and "content" in item):
        item = {key.strip().lower(): value for key, value in item.items()}
    if not isinstance(item, dict) or not item.keys() & {"role", "from"}:
        raise BadValue(f'holds {item!r:.60}, which is not a message. Write {{"role": ..., "content": ...}}.')
    speaker = item.get("role") or item.get("from")
    role = _ROLES.get(str(speaker).strip().lower())
    if speaker is None:
        raise Dropped("null")
    if role is None:
        raise BadValue(f"has the unknown role {speaker!r:.40}. Use system, user or assistant.")
    for name in _UNREAD_FIELDS if len(item) > 2 else ():
        if not is_blank(item.get(name)):
            raise BadValue(f"has a message with `{name}`, which nbkit would lose. Write it into the message's content.")
    if not item.keys() & {"content", "value", "text"}:
        raise BadValue(f"has a message without `content`: {item!r:.60}. Add it.")
    return message(
        role, as_text(next((item[k] for k in ("content", "value", "text") if item.get(k) is not None), None))
    )


def as_history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's [question, answer] lists."""
    if isinstance(value, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in value):
        return [message(role, as_text(text)) for turn in value for role, text in zip(("user", "assistant"), turn)]  # noqa: B905
    if not isinstance(value, list):
        raise BadValue('is not a list of turns. Map it as "prompt" in `columns=`, or leave it out with "ignore".')
    return as_messages(value, "user")


def written_out(turns: Turns) -> str:
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
