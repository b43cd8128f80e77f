"""The README's chart, as SVG that reads on a light or a dark page."""

import math
from collections.abc import Mapping, Sequence
from html import escape

LEFT, RIGHT, TOP, BOTTOM = 64, 500, 44, 290
COLOURS = ["#1a9850", "#3d8bd9", "#e08214", "#b865c9", "#d6604d"]
GREY = "#808890"


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = GREY) -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def render(title: str, rates: Sequence[float], seconds: Mapping[str, Sequence[float]]) -> str:
    """One line for each server. The rates are evenly spaced, and time is logarithmic."""
    low = math.floor(math.log10(min(map(min, seconds.values()))))
    high = math.floor(math.log10(max(map(max, seconds.values())))) + 1
    xs = [LEFT + (RIGHT - LEFT) * index / (len(rates) - 1) for index in range(len(rates))]

    def y(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(value) - low) / (high - low)

    parts = [
        _text(LEFT, 20, title, "start"),
        _text((LEFT + RIGHT) / 2, BOTTOM + 42, "Requests a second"),
        *(_text(x, BOTTOM + 20, f"{rate:g}") for x, rate in zip(xs, rates, strict=True)),
    ]
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{LEFT} {y(tick):.0f}H{RIGHT}" stroke="{GREY}" opacity=".35"/>')
        parts.append(_text(LEFT - 10, y(tick) + 4, f"{tick:g} s", "end"))
    label_y = -math.inf
    for label, values in sorted(seconds.items(), key=lambda item: -item[1][-1]):
        colour = COLOURS[list(seconds).index(label) % len(COLOURS)]
        points = " ".join(f"{x:.0f},{y(value):.0f}" for x, value in zip(xs, values, strict=True))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="3"/>'
        )
        label_y = max(label_y + 16, y(values[-1]) + 4)
        parts.append(_text(RIGHT + 10, label_y, label, "start", colour))
    size = 'width="680" height="344" font-family="sans-serif" font-size="14"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
