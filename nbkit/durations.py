"""Lengths of time as people write and read them."""

import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)\s*"


def parse_duration(value: float | str) -> float:
    """Seconds, from a number or from text such as "11h" or "1h 30m"."""
    try:
        seconds = float(value)
    except ValueError:
        text = str(value).strip().lower()
        parts = re.findall(_PART + r"(?![a-z])", text) if re.fullmatch(f"(?:{_PART})+", text) else []
        seconds = sum(float(number) * _SECONDS[unit[0]] for number, unit in parts)
    if not 0 < seconds < float("inf"):
        raise ValueError('should be a positive number of seconds, or text such as "11h" or "1h 30m"')
    return seconds


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    if hour:
        return f"{hour}h {minute:02}m"
    return f"{minute}m {second:02}s" if minute else f"{second}s"
