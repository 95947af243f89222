"""Draws latency against throughput as an SVG, with a point for each run of a sweep."""

from typing import Any

import leather

PANELS = {
    "e2e_latency": "End-to-end latency",
    "ttft": "Time to first token",
    "tpot": "Time per output token",
}
COLOURS = {"median": "#1f6fb2", "p99": "#c8551b"}


def plot(results: list[dict[str, Any]]) -> str:
    return grid_svg([_panel(results, key) for key in PANELS], 1200, 840)


def grid_svg(charts: list[leather.Chart], width: int, height: int) -> str:
    """One SVG document of all the charts."""
    # leather's own font is only on macOS. Its layout assumes one of fixed width.
    for part in ("title", "legend", "axis_title", "tick"):
        setattr(leather.theme, f"{part}_font_family", "monospace")
    leather.theme.label_color = "#555"
    grid = leather.Grid()
    grid.add_many(charts)
    return f"{grid.to_svg(width=width, height=height)}\n"


def _panel(results: list[dict[str, Any]], key: str) -> leather.Chart:
    chart = leather.Chart(f"{PANELS[key]} (ms)")
    lines = {
        figure: [(result["output_throughput"], result[f"{figure}_{key}_ms"]) for result in results]
        for figure in COLOURS
    }
    for figure, points in lines.items():
        chart.add_line(points, name=figure, stroke_color=COLOURS[figure])
    for index, (result, *points) in enumerate(zip(results, *lines.values(), strict=True)):
        colour = f"hsl({(90 + 360 * index // len(results)) % 360}, 70%, 35%)"  # one for each run
        chart.add_dots(points, name=_load(result), fill_color=colour, radius=4)
    # The axes start at zero, and have a length even if all values are zero.
    chart.add_x_scale(0, 1.05 * max(x for x, _ in lines["p99"]) or 1)
    chart.add_y_scale(0, 1.05 * max(y for _, y in lines["p99"]) or 1)
    chart.add_x_axis(name="Output tokens a second", tick_formatter=_tick)
    chart.add_y_axis(tick_formatter=_tick)
    return chart


def _tick(value: float, index: int, count: int) -> str:
    return f"{float(value):,g}"


def _load(result: dict[str, Any]) -> str:
    rate, cap = result["request_rate"], result["max_concurrency"]
    return ", ".join(filter(None, [rate and f"{rate:g}/s", cap and f"{cap} at once"])) or "no limit"
