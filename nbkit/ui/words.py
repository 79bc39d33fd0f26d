"""Numbers as people read them, and other people's text made safe to show."""

import math
import re

from nbkit.hardware.secrets import redact

MISSING = "–"
METHOD_NAMES = {"orpo": "ORPO", "dpo": "DPO", "simpo": "SimPO", "kto": "KTO", "sft": "SFT"}

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?|[@-_])")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SURROGATES = re.compile("[\ud800-\udfff]")  # what undecodable file names hold; they cannot be sent or printed


def printable(text: str) -> str:
    """`text` without the codes that would steer a terminal or reorder a line."""
    return _SURROGATES.sub("\ufffd", _CONTROLS.sub("", _ESCAPES.sub("", text)))


def plain(text: str) -> str:
    """`text` as it may be shown: printable, and without secrets."""
    return redact(printable(text))


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    if count >= 1000 * 2**20:
        return f"{count / 2**30:,.{1 if count < 100 * 2**30 else 0}f} GiB"
    return f"{count / 2**20:.{1 if 0 < count < 10 * 2**20 else 0}f} MiB"


def share(used: float | None, total: float | None) -> str:
    """Such as "9.1 of 15.0 GiB"."""
    first, second = size(used), size(total)
    return f"{first[:-4] if first[-4:] == second[-4:] and used is not None else first} of {second}"


def number(value: float | None) -> str:
    """About four significant digits."""
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value and not 1e-3 <= abs(value) < 1e6:
        return f"{value:.1e}"
    return f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 100 else 2 if abs(value) >= 10 else 3}f}"


def percent(fraction: float | None) -> str:
    return f"{fraction:.0%}" if fraction is not None and math.isfinite(fraction) else number(fraction)
