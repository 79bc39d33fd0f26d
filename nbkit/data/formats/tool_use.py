"""Tool definitions and calls, from OpenAI's and ShareGPT's spellings to the one that chat templates read."""

from collections.abc import Iterable
from typing import Any

from nbkit.data.example import Tool
from nbkit.data.formats.nested import unspelled
from nbkit.data.readers.cells import BadValue, is_blank, parse_cell, with_numbers
from nbkit.data.row_log import Dropped

_ARGUMENTS = ("arguments", "parameters", "args", "input")


def as_tools(value: Any) -> tuple[Tool, ...]:
    return tuple({"type": "function", "function": _without_nulls(function)} for _, function in _functions(value))


def as_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for call, function in _functions(value):
        given = next((function[key] for key in _ARGUMENTS if not is_blank(function.get(key))), "null")
        arguments = {} if given in ("null", "[]") else with_numbers(unspelled(given))
        if not isinstance(arguments, dict):  # models do write such calls, and no template can
            raise Dropped("call with unreadable arguments")
        named = {"id": str(call["id"])} if call.get("id") else {}
        calls.append({**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def drop_null_arguments(calls: Iterable[dict[str, Any]], tools: Iterable[Tool]) -> bool:
    """Arrow pads each call with the arguments of all others, as nulls. Returns whether there were any."""
    defined = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    changed = False
    for function in (call["function"] for call in calls):
        schema, given = defined.get(function["name"]), function["arguments"]
        required = schema.get("required", ()) if isinstance(schema, dict) else ()
        function["arguments"] = {
            name: _without_nulls(value) for name, value in given.items() if value is not None or name in required
        }
        changed |= function["arguments"] != given
    return changed


def _functions(value: Any) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each entry, and the function that it either is or wraps."""
    listed = _parsed(value) or []
    found = []
    for entry in map(_parsed, listed if isinstance(listed, list) else [listed]):
        function = _parsed(entry.get("function") or entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadValue(f'holds {entry!r:.60}, which names no function. Write {{"name": ...}}, with its arguments.')
        found.append((entry, function))
    return found


def _parsed(value: Any) -> Any:
    if is_blank(value):
        return None
    is_spelled = isinstance(value, str) and (value.lstrip().startswith(("[", "{")) or value == "null")
    return with_numbers(parse_cell(value) if is_spelled else value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
