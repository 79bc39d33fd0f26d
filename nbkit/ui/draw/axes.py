"""The frame that every line chart has: its scales, grid and labels."""

import base64
import math
from dataclasses import dataclass

from nbkit.formatting import percent
from nbkit.ui.draw.style import FONT

WIDTH, LEFT, RIGHT, TOP = 360, 44, 340, 8
_DIGIT = 7  # the width of one, in the widest of the fonts
GREY = "#8b8f97"
_LARGEST = 1e30  # a diverged run's values are drawn no further out, where the axis's sums would overflow


@dataclass
class Axes:
    height: int
    last_step: float
    low: float
    high: float
    is_share: bool

    def __post_init__(self) -> None:
        """The axis hugs the values if that leaves enough ticks to read it by."""
        low, high = (max(-_LARGEST, min(end, _LARGEST)) for end in (self.low, self.high))
        levels, margin = ticks(low, high, most=6), (high - low) * 0.08
        inside = [level for level in levels if low - margin <= level <= high + margin]
        hugging = (low - margin, high + margin, inside) if len(inside) > 1 else (levels[0], levels[-1], levels)
        self.low, self.high, self._levels = (0.0, 1.0, [0, 0.5, 1]) if self.is_share else hugging
        self.bottom, self.last_step = self.height - 22, max(self.last_step, 4)
        self._labels = [*map(percent, self._levels)] if self.is_share else _labels(self._levels)
        self._left = max(LEFT, 6 + _DIGIT * max(map(len, self._labels)))

    def x(self, step: float) -> float:
        return round(self._left + (RIGHT - self._left) * step / self.last_step, 1)

    def y(self, value: float) -> float:
        share = (max(self.low, min(value, self.high)) - self.low) / (self.high - self.low)
        return round(self.bottom - (self.bottom - TOP) * share, 1)

    def svg(self, title: str, content: str, as_image: bool) -> str:
        """Notebooks that are not trusted lose inline SVG, but keep images."""
        grid = "".join(f"M{self._left} {self.y(level)}H{RIGHT}" for level in self._levels)
        labels = [
            f'<text x="{self._left - 6}" y="{self.y(at) + 4:.1f}" text-anchor="end">{label}</text>'
            for at, label in zip(self._levels, self._labels, strict=True)
        ]
        labels += [
            f'<text x="{self.x(step)}" y="{self.bottom + 16}">{_plain(step) if step else "step 0"}</text>'
            for step in ticks(0, self.last_step, most=min(6, int(self.last_step)))
            if step <= self.last_step
        ]
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {self.height}" role="img" '
            f'aria-label="{title} by step" font-family="{FONT}" font-size="11">'
            f'<path d="{grid}" stroke="#888" stroke-opacity=".22"/>'
            f'<g fill="{GREY if as_image else "currentColor"}" text-anchor="middle" class="nbk-axis">'
            f"{''.join(labels)}</g>{content}</svg>"
        )
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        return f'<img alt="{title}" src="{source}">' if as_image else svg


def ticks(low: float, high: float, most: int = 4) -> list[float]:
    """Round values, evenly spaced, that reach from `low` or below to `high` or above."""
    if high - low <= max(abs(low), abs(high)) * 1e-4 + 1e-12:
        margin = abs(low) / 10 if abs(low) > 1e-9 else 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    spans = ((math.floor(low / gap), math.ceil(high / gap), gap) for gap in (unit * n for n in (1, 2, 5, 10, 20, 50)))
    first, last, gap = next(span for span in spans if span[1] - span[0] <= most)
    return [index * gap for index in range(first, last + 1)]


def _labels(levels: list[float]) -> list[str]:
    """All in one notation."""
    show = _plain if 1e-3 <= max(map(abs, levels)) < 1e9 else _scientific
    return [show(level).replace("-", "−") for level in levels]


def _scientific(value: float) -> str:
    digits, exponent = f"{value:.5e}".split("e")
    return f"{float(digits):g}e{int(exponent)}" if value else "0"


def _plain(value: float) -> str:
    unit, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e4 else (1, "")
    return f"{value / unit:g}{suffix}"
