"""Draws latency against throughput as an SVG, with a point for each run of a sweep."""

import math
from collections.abc import Iterator
from typing import Any

PANELS = {
    "e2e_latency": "End-to-end latency",
    "ttft": "Time to first token",
    "tpot": "Time per output token",
}
COLOURS = {"median": "#1f6fb2", "p99": "#c8551b"}
WIDTH, HEIGHT, MARGIN = 280, 240, 60  # of one panel's axes, and around them


def plot(results: list[dict[str, Any]]) -> str:
    pitch, height = WIDTH + 2 * MARGIN, HEIGHT + 2 * MARGIN
    box = f"0 0 {pitch * len(PANELS)} {height}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" style="font: 11px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, key in enumerate(PANELS):
        shift = f"translate({index * pitch + MARGIN} {MARGIN})"
        parts += [f'<g transform="{shift}">', *_panel(results, key), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(results: list[dict[str, Any]], key: str) -> Iterator[str]:
    x_ticks = _ticks(max(result["output_throughput"] for result in results))
    y_ticks = _ticks(max(result[f"p99_{key}_ms"] for result in results))
    yield _text(0, -30, f"{PANELS[key]} (ms)", "start")
    yield _text(WIDTH / 2, HEIGHT + 38, "Output tokens a second")
    for tick in x_ticks:
        x = WIDTH * tick / x_ticks[-1]
        yield f'<path d="M{x:.1f} 0V{HEIGHT}" stroke="#ddd"/>' + _text(x, HEIGHT + 16, f"{tick:,g}")
    for tick in y_ticks:
        y = HEIGHT * (1 - tick / y_ticks[-1])
        yield f'<path d="M0 {y:.1f}H{WIDTH}" stroke="#ddd"/>' + _text(-6, y, f"{tick:,g}", "end")
    for index, (figure, colour) in enumerate(COLOURS.items()):
        yield _text(WIDTH - 50 + 50 * index, -30, figure, "end", colour)
        points = []
        for result in results:
            x = WIDTH * result["output_throughput"] / x_ticks[-1]
            y = HEIGHT * (1 - result[f"{figure}_{key}_ms"] / y_ticks[-1])
            points.append(f"{x:.1f},{y:.1f}")
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>'
            if figure == "p99":
                yield _text(x, y - 7, _load(result))
        yield f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}"/>'


def _load(result: dict[str, Any]) -> str:
    rate, cap = result["request_rate"], result["max_concurrency"]
    return ", ".join(filter(None, [rate and f"{rate:g}/s", cap and f"{cap} at once"])) or "no limit"


def _ticks(highest: float) -> list[float]:
    """Round values from zero to `highest` or just past it."""
    highest = highest or 1
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * 5 >= highest)
    return [step * i for i in range(math.ceil(highest / step) + 1)]


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
