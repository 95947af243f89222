"""docs/race.svg shows the rates in docs/performance.md, and nothing else."""

from benchmarks import chart


def test_only_rates_are_read_and_thousands_are_whole():
    page = """
| prefill | 1,204.5 / 1,046 = 1.2× | 4 / 2 = 2.0× | 9 / 3 = 3.0× |
| start, seconds | 1.8 / 1.2 | 2.4 / 1.3 | 2.5 / 1.2 |
| idle memory, MB | 622 / 1,046 | 471 / 722 | 321 / 740 |
"""
    assert list(chart.read_rows(page)) == [("prefill", [(1204.5, 1046), (4, 2), (9, 3)])]


def test_the_chart_is_current():
    rows = list(chart.read_rows((chart.DOCS / "performance.md").read_text()))

    assert [name for name, _ in rows] == ["decode", "long", "prefill", "batch"]
    assert (chart.DOCS / "race.svg").read_text() == chart.draw(rows)
