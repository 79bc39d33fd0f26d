"""A number as its Excel format shows it. Babel writes the digits, whose pattern is the same in both."""

import decimal
import re

# Quoted or escaped text, a currency in brackets, padding or a colour, the digits, and any other character
_PIECE = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^-\]]*)[^\]]*\]|[_*].|\[[A-Za-z]+ ?\d*\]'
    r"|(?P<digits>General|@|[#0?,]*\.?[#0?]+(?:[Ee][-+]0+)?,*)|(?P<plain>.)"
)


def formatted(value: float, excel_format: str) -> str | None:
    """None for a format with conditions or several groups of digits."""
    if excel_format == "General":
        return f"{value:.15g}"
    from babel.numbers import format_decimal

    sections: list[list[re.Match[str]]] = [[]]
    for piece in _PIECE.finditer(excel_format):
        if piece["plain"] == ";":
            sections.append([])
        else:
            sections[-1].append(piece)
    # The sections are for positive numbers, negative ones and zero.
    place = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    pieces, number = sections[place], decimal.Decimal(f"{abs(value):.15g}")
    if sum(bool(piece["digits"]) for piece in pieces) > 1 or re.search(r"\[[<>=]", excel_format):
        return None
    number *= 100 ** sum(piece["plain"] == "%" for piece in pieces)

    def digits(pattern: str) -> str:
        if pattern in ("General", "@"):
            return f"{number:f}"
        scaled = number / 1000 ** (len(pattern) - len(pattern.rstrip(",")))
        if not scaled and "0" not in pattern:
            return ""
        with decimal.localcontext(decimal.Context(prec=400, rounding=decimal.ROUND_HALF_UP)):
            return format_decimal(scaled, pattern.rstrip(",").replace("?", "#").upper(), locale="en_US")

    shown = "".join(
        digits(piece[0]) if piece["digits"] else piece[piece.lastgroup] if piece.lastgroup else "" for piece in pieces
    )
    return "-" * (value < 0 and not place) + shown.strip()
