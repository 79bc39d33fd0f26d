"""Line charts as SVG. They carry their own colours, so that they also work as images in a saved notebook."""

import base64
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from nbkit.runs.progress import Row
from nbkit.ui.draw.markup import block, heading, legend
from nbkit.ui.draw.style import COLOURS, FONT
from nbkit.ui.series import Curves, Point
from nbkit.ui.snapshot import Snapshot
from nbkit.ui.words import number, percent

_WIDTH, _HEIGHT = 360, 128
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 346, 8, 106
_LARGEST = 1e30  # a diverged run's values are drawn no further out, where the axis's sums would overflow


@dataclass(frozen=True)
class Chart:
    title: str
    lines: tuple[tuple[str, str, str], ...]  # metric, label and colour
    is_share: bool = False


_CHARTS = (
    Chart("Loss", (("loss", "train", "blue"),)),
    Chart("Reward margin", (("rewards/margins", "train", "blue"),)),
    Chart("Accuracy", (("rewards/accuracies", "train", "blue"),), is_share=True),
    Chart("Log-probability", (("logps/chosen", "chosen", "teal"), ("logps/rejected", "rejected", "violet"))),
)


def charts(run: Snapshot, curves: Curves, as_images: bool = False) -> str:
    """A chart for each metric that the method reports."""
    drawn = []
    for chart in _CHARTS:
        if any(name in curves for name, _, _ in chart.lines):
            svg = _svg(chart, run, curves, "#8b8f97" if as_images else "currentColor")
            if as_images:  # notebooks that are not trusted lose inline SVG, but keep images
                encoded = base64.b64encode(svg.encode()).decode()
                svg = f'<img alt="{chart.title}" src="data:image/svg+xml;base64,{encoded}">'
            drawn.append(block("chart", heading(chart.title, _key(chart, run)), svg))
    return block("charts", *drawn) if drawn else ""


def _key(chart: Chart, run: Snapshot) -> str:
    show = percent if chart.is_share else number
    entries = [(colour, label, show(run.latest.get(name))) for name, label, colour in chart.lines]
    if held_out := _held_out(chart, run.evaluations):
        entries.append(("amber nbk-round", "held out", show(held_out[-1][1])))
    return legend(entries)


def _held_out(chart: Chart, evaluations: Sequence[Row]) -> list[tuple[float, float]]:
    name = f"eval_{chart.lines[0][0]}"
    return [(row["step"], row[name]) for row in evaluations if name in row] if len(chart.lines) == 1 else []


def ticks(low: float, high: float, most: int = 4) -> list[float]:
    """Round values, evenly spaced, that reach from `low` or below to `high` or above."""
    if high - low <= max(abs(low), abs(high)) * 1e-4 + 1e-12:
        margin = abs(low) / 10 if abs(low) > 1e-9 else 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    spans = ((math.floor(low / gap), math.ceil(high / gap), gap) for gap in (unit * n for n in (1, 2, 5, 10, 20, 50)))
    first, last, gap = next(span for span in spans if span[1] - span[0] <= most)
    return [index * gap for index in range(first, last + 1)]


def axis_label(value: float) -> str:
    if abs(value) >= 1e9 or 0 < abs(value) < 1e-3:
        return f"{value:.1e}".replace(".0e", "e")
    unit, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e4 else (1, "")
    return f"{value / unit:g}{suffix}".replace("-", "−")


def _axis(low: float, high: float) -> tuple[float, float, list[float]]:
    """An axis's ends and ticks. It hugs the values if that leaves enough ticks to read it by."""
    levels, margin = ticks(low, high, most=6), (high - low) * 0.08
    inside = [level for level in levels if low - margin <= level <= high + margin]
    return (low - margin, high + margin, inside) if len(inside) > 1 else (levels[0], levels[-1], levels)


def _svg(chart: Chart, run: Snapshot, curves: Curves, ink: str) -> str:
    lines = [(curves.get(name, ()), COLOURS[colour]) for name, _, colour in chart.lines]
    held_out = [(step, value) for step, value in _held_out(chart, run.evaluations) if math.isfinite(value)]
    values = [value for points, _ in lines for point in points if point.finite for value in (point.low, point.high)]
    values += [value for _, value in held_out]
    low, high = (max(-_LARGEST, min(end, _LARGEST)) for end in (min(values, default=0), max(values, default=1)))
    bottom, top, levels = (0.0, 1.0, [0, 0.5, 1]) if chart.is_share else _axis(low, high)
    last_step = max(run.step, *(step for step, _ in held_out), 4)

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / last_step

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (max(bottom, min(value, top)) - bottom) / (top - bottom)

    grid = "".join(f"M{_LEFT} {y(level):.1f}H{_RIGHT}" for level in levels)
    labels = [
        f'<text x="{_LEFT - 6}" y="{y(level) + 4:.1f}" text-anchor="end">'
        f"{percent(level) if chart.is_share else axis_label(level)}</text>"
        for level in levels
    ]
    labels += [
        f'<text x="{x(step):.1f}" y="{_BOTTOM + 16}">{axis_label(step) if step else "step 0"}</text>'
        for step in ticks(0, last_step, most=min(6, int(last_step)))
        if step <= last_step
    ]
    dots = (f'<circle cx="{x(step):.1f}" cy="{y(value):.1f}" r="3.2"/>' for step, value in held_out[-200:])
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{chart.title} by step" font-family="{FONT}" font-size="11">'
        f'<path d="{grid}" stroke="#888" stroke-opacity=".22"/>'
        f'<g fill="{ink}" text-anchor="middle" class="nbk-axis">{"".join(labels)}</g>'
        f"{''.join(_line(points, colour, x, y) for points, colour in lines)}"
        f'<g fill="{COLOURS["amber"]}">{"".join(dots)}</g></svg>'
    )


def _line(points: Sequence[Point], colour: str, x: Callable[[float], float], y: Callable[[float], float]) -> str:
    """The mean, a band over the range of thinned steps, and a red mark wherever a value was not finite."""
    means, bands = [], []
    for finite, group in groupby(points, key=lambda point: point.finite > 0):
        if not finite:
            continue
        stretch = [(f"{x(point.step):.1f}", point) for point in group]
        means.append("M" + " ".join(f"{across},{y(point.mean):.1f}" for across, point in stretch) + "h0")
        if any(point.finite > 1 for _, point in stretch):
            edges = [f"{across},{y(point.high):.0f}" for across, point in stretch]
            edges += [f"{across},{y(point.low):.0f}" for across, point in reversed(stretch)]
            bands.append("M" + " ".join(edges) + "z")
    broken = "".join(f"M{x(point.step):.1f} {_TOP}v8" for point in points if point.broken)
    return (
        f'<path d="{"".join(bands)}" fill="{colour}" fill-opacity=".16"/>'
        f'<path d="{"".join(means)}" fill="none" stroke="{colour}" stroke-width="{4 if len(points) == 1 else 1.6}" '
        'stroke-linecap="round" stroke-linejoin="round"/>'
        + (
            f'<path d="{broken}" stroke="{COLOURS["red"]}" stroke-width="2"><title>not finite</title></path>'
            * bool(broken)
        )
    )
