"""Charts with a line for each run. They are images, which a saved notebook keeps even when it is not trusted."""

import base64
import math
from collections.abc import Sequence

from nbkit.ui.draw.charts import axis_label, ticks
from nbkit.ui.draw.markup import block, heading, muted
from nbkit.ui.draw.style import COLOURS, FONT
from nbkit.ui.series import Curves, Point
from nbkit.ui.words import percent

_CHARTS = (
    ("Training loss", "loss"),
    ("Reward margin", "rewards/margins"),
    ("Reward accuracy", "rewards/accuracies"),
    ("Chosen log-probability", "logps/chosen"),
)
_HUES = ("blue", "amber", "teal", "violet", "pink", "olive")
_WIDTH, _HEIGHT = 360, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 340, 8, 128
_LARGEST = 1e30
_POINTS_A_WINDOW = 12  # one line's noise would hide the others, so each is a running mean over a twelfth of its points
_LABEL_GAP = 10

Line = list[tuple[float, float]]


def colour_of(index: int) -> str:
    """Colours repeat in a large sweep, where the number at a line's end still tells the runs apart."""
    return COLOURS[_HUES[index % len(_HUES)]]


def overlays(runs: Sequence[Curves]) -> str:
    drawn = []
    for title, metric in _CHARTS:
        lines = {index: line for index, curves in enumerate(runs) if (line := _smoothed(curves.get(metric, ())))}
        if lines:
            encoded = base64.b64encode(_svg(lines, metric.endswith("accuracies")).encode()).decode()
            smoothed = any(len(line) >= 2 * _POINTS_A_WINDOW for line in lines.values())
            image = f'<img alt="{title} by step" src="data:image/svg+xml;base64,{encoded}">'
            drawn.append(block("chart", heading(title, block("aside", muted("running mean")) * smoothed), image))
    return block("charts", *drawn) if drawn else ""


def _smoothed(points: Sequence[Point]) -> Line:
    finite = [point for point in points if point.finite]
    width = max(len(finite) // _POINTS_A_WINDOW, 1)
    windows = (finite[max(end - width, 0) : end] for end in range(1, len(finite) + 1))
    means = ((some[-1].step, sum(point.mean for point in some) / len(some)) for some in windows)
    return [(step, max(-_LARGEST, min(mean, _LARGEST))) for step, mean in means if not math.isnan(mean)]


def _svg(lines: dict[int, Line], is_share: bool) -> str:
    values = [value for line in lines.values() for _, value in line]
    levels = [0, 0.5, 1] if is_share else ticks(min(values), max(values))
    last = max(4, *(line[-1][0] for line in lines.values()))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    grid = "".join(f"M{_LEFT} {y(level)}H{_RIGHT}" for level in levels)
    show = percent if is_share else axis_label
    labels = [f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{show(level)}</text>' for level in levels]
    labels += [
        f'<text x="{x(step)}" y="{_BOTTOM + 16}">{axis_label(step) if step else "step 0"}</text>'
        for step in ticks(0, last, most=min(6, int(last)))
        if step <= last
    ]
    paths = [
        f'<path d="M{" ".join(f"{x(step)},{y(value)}" for step, value in line)}h0" stroke="{colour_of(index)}"/>'
        for index, line in lines.items()
    ]
    ends = {index: (x(line[-1][0]), y(line[-1][1])) for index, line in lines.items()}
    numbers = [
        f'<text x="{across + 5}" y="{down + 3.5}" fill="{colour_of(index)}">{index + 1}</text>'
        for index, (across, down) in _apart(ends).items()
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="{FONT}" font-size="11">'
        f'<path d="{grid}" stroke="#888" stroke-opacity=".22"/>'
        f'<g fill="#8b8f97" text-anchor="middle">{"".join(labels)}</g>'
        f'<g fill="none" stroke-width="1.6" stroke-linecap="round" stroke-linejoin="round">{"".join(paths)}</g>'
        f'<g font-size="10" font-weight="600">{"".join(numbers)}</g></svg>'
    )


def _apart(ends: dict[int, tuple[float, float]]) -> dict[int, tuple[float, float]]:
    """The lines' ends, moved up or down until their numbers do not cover each other."""
    placed: dict[int, tuple[float, float]] = {}
    offsets = sorted(range(-_HEIGHT, _HEIGHT), key=abs)
    for index, (across, down) in sorted(ends.items(), key=lambda end: end[1][1]):
        near = [other for side, other in placed.values() if abs(side - across) < _LABEL_GAP]
        heights = (down + offset for offset in offsets if _TOP - 3 <= down + offset <= _BOTTOM + 3)
        placed[index] = across, next((y for y in heights if all(abs(y - other) >= _LABEL_GAP for other in near)), down)
    return placed
