"""Draws docs/race.svg from the first table in docs/performance.md: python benchmarks/chart.py."""

import re
from pathlib import Path

from ferrule.utils.files import write_whole

DOCS = Path(__file__).parent.parent / "docs"
FORMATS = ("bf16", "int8 and Q8_0", "int4 and Q4_0")
ENGINES = {"Ferrule": "#1f6feb", "llama.cpp": "#a8b1ba"}
LEFT, COLUMN, LONGEST, TOP, ROW, BAR = 80, 250, 180, 62, 44, 15
RATES = re.compile(r"([\d.]+) / ([\d.]+) = ")  # Only cells of tokens/s give a ratio.


def read_rows(page):
    """Each workload's name, then Ferrule's and the peer's tokens/s in each format."""
    for line in page.partition("\n![")[0].splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        pairs = [RATES.match(cell.replace(",", "")) for cell in cells[1:]]
        if len(pairs) == len(FORMATS) and all(pairs):
            yield cells[0], [tuple(map(float, pair.groups())) for pair in pairs]


def draw(rows):
    width, height = LEFT + COLUMN * len(FORMATS), TOP + ROW * len(rows)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def text(x, y, words, weight="normal"):
        parts.append(f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{words}</text>')

    def bar(x, y, length, colour):
        parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>')

    text(10, 22, "Tokens a second. Each row has its own scale.")
    for index, (engine, colour) in enumerate(ENGINES.items()):
        bar(LEFT + 2 * COLUMN + 90 * index, 10, BAR, colour)
        text(LEFT + 2 * COLUMN + 90 * index + 20, 22, engine)
    for column, name in enumerate(FORMATS):
        text(LEFT + column * COLUMN, TOP - 10, name, "bold")
    for index, (name, pairs) in enumerate(rows):
        y, most = TOP + index * ROW, max(map(max, pairs))
        text(10, y + 20, name, "bold")
        for column, pair in enumerate(pairs):
            for place, (rate, colour) in enumerate(zip(pair, ENGINES.values(), strict=True)):
                x, top = LEFT + column * COLUMN, y + place * (BAR + 2)
                bar(x, top, LONGEST * rate / most, colour)
                text(x + LONGEST * rate / most + 5, top + 12, f"{rate:g}")
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"'
    lines = [f'{head} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"]
    return "\n".join(lines)


def main():
    rows = list(read_rows((DOCS / "performance.md").read_text()))
    write_whole(DOCS / "race.svg", draw(rows).encode())


if __name__ == "__main__":
    main()
