"""Publishes the saved results of the CPU benchmarks: `python -m benchmarks.chart`.

It draws the README's chart, and rewrites the marked figures in the README and in
docs/performance.md. It measures nothing.
"""

from __future__ import annotations

import json
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, Final

from benchmarks.peers.results import AccuracyResults, Figures, SpeedResults
from benchmarks.peers.suites import HEADLINE, SUITES

ROOT: Final = Path(__file__).parent.parent
REPORTS: Final = ROOT / "reports" / "speed"
CHART: Final = ROOT / "docs" / "images" / "cpu-speed.svg"

# The chart's geometry, in pixels. Each workload has a panel with a scale of its own.
_MARGIN, _NAMES_WIDTH, _PANEL_WIDTH, _LONGEST_BAR = 16, 164, 178, 128
_FIRST_ROW, _BAR_HEIGHT, _PAIR_HEIGHT = 70, 18, 66
_INK, _FAINT_INK, _OUR_COLOUR, _PEER_COLOUR = "#1f2328", "#59636e", "#0969da", "#9aa4af"


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{1 if tokens_per_second < 100 else 0}f}"


def _text(x: float, y: float, content: str, *, bold: bool = False, ink: str = _INK) -> str:
    weight = ' font-weight="600"' if bold else ""
    return f'<text x="{x:g}" y="{y:g}" fill="{ink}"{weight}>{escape(content)}</text>'


def _bar(left: int, top: int, share: float, rate: float, *, is_ours: bool) -> list[str]:
    length, colour = round(_LONGEST_BAR * share, 1), _OUR_COLOUR if is_ours else _PEER_COLOUR
    return [
        f'<rect x="{left}" y="{top}" width="{length:g}" height="{_BAR_HEIGHT}" rx="2" '
        f'fill="{colour}"/>',
        _text(left + length + 5, top + 14, _rate(rate), bold=is_ours),
    ]


def _panel(results: SpeedResults, work: str, left: int) -> list[str]:
    """For each of ours, its bar, and below it the bar and the name of its fastest rival."""
    everyone = results.contenders
    best = max(one.rate(work) for one in everyone.values() if work in one.rates)
    parts = [_text(left, _FIRST_ROW - 10, work, bold=True)]
    for row, own in enumerate(_ours(results).values()):
        top = _FIRST_ROW + row * _PAIR_HEIGHT
        if work in own.rates and (rival := results.fastest(own.rivals, work)):
            ours, theirs = own.rate(work), everyone[rival].rate(work)
            parts += _bar(left, top, ours / best, ours, is_ours=True)
            parts += _bar(left, top + _BAR_HEIGHT + 2, theirs / best, theirs, is_ours=False)
            parts.append(_text(left, top + 2 * _BAR_HEIGHT + 16, rival, ink=_FAINT_INK))
    return parts


def _ours(results: SpeedResults) -> dict[str, Figures]:
    return {name: one for name, one in results.contenders.items() if one.rivals}


def draw_chart(results: SpeedResults) -> str:
    """The headline rates as an SVG bar chart. Its own background suits light and dark pages."""
    ours, panels = _ours(results), results.workloads()
    width = _MARGIN + _NAMES_WIDTH + len(panels) * _PANEL_WIDTH
    bottom = _FIRST_ROW + len(ours) * _PAIR_HEIGHT
    height = bottom + 26
    title = f"Tokens per second on a CPU, {results.model} (more is better)"
    note = f"{results.processor}, {results.threads} threads. Each panel has its own scale."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="Helvetica, Arial, sans-serif" '
        'font-size="13">',
        f"<title>{escape(title)}</title>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6" fill="#ffffff" '
        'stroke="#d1d9e0"/>',
        _text(_MARGIN, 28, title, bold=True),
    ]
    for row, (name, own) in enumerate(ours.items()):
        top = _FIRST_ROW + row * _PAIR_HEIGHT + 14
        rivals = "The fastest peer" if own.rivals[1:] else own.rivals[0]
        parts += [
            _text(_MARGIN, top, name, bold=True),
            _text(_MARGIN, top + _BAR_HEIGHT + 2, rivals),
        ]
    for number, work in enumerate(panels):
        parts += _panel(results, work, _MARGIN + _NAMES_WIDTH + number * _PANEL_WIDTH)
    parts += [_text(_MARGIN, bottom + 11, note, ink=_FAINT_INK), "</svg>"]
    return "\n".join(parts) + "\n"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False) + "\n"


def _table(heads: list[str], rows: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |\n" for cells in (heads, *rows))
    return "".join([first, "|---" * len(heads) + "|\n", *others])


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _rates(figures: Figures, workloads: list[str]) -> list[str]:
    return [_rate(figures.rate(work)) if work in figures.rates else "-" for work in workloads]


def _pairings(results: SpeedResults) -> Iterator[tuple[str, str, list[str]]]:
    """Each of ours with each peer engine: our name, the peer's, and the peer's contenders."""
    for name, own in _ours(results).items():
        by_engine = defaultdict(list)
        for rival in own.rivals:
            by_engine[rival.split()[0]].append(rival)
        for engine, rivals in by_engine.items():
            yield name, engine if rivals[1:] else rivals[0], rivals


def _ratios(results: SpeedResults, name: str, rivals: list[str], works: list[str]) -> list[str]:
    return [_cell(results.ratio(name, rivals, work), "{:.2f}x") for work in works]


def _over_lowest(own: float | None, theirs: list[float | None]) -> str:
    lowest = min(filter(None, theirs), default=None)
    return f"{own / lowest:.1f}x" if own and lowest else "-"


def _load_seconds(figures: Figures) -> float | None:
    return statistics.median(figures.load_seconds) if figures.load_seconds else None


def readme_figures(results: SpeedResults) -> str:
    """The README's table of the headline ratios, with load time and peak memory."""
    works, rows = results.workloads(), []
    for name, peer, rivals in _pairings(results):
        own, theirs = results.contenders[name], [results.contenders[rival] for rival in rivals]
        rows.append(
            [
                f"`{name.split()[-1]}` against {peer}",
                *_ratios(results, name, rivals, works),
                _over_lowest(_load_seconds(own), [*map(_load_seconds, theirs)]),
                _over_lowest(own.peak_megabytes, [one.peak_megabytes for one in theirs]),
            ]
        )
    intro = (
        "Each figure is the `cpu` backend's divided by the peer's at its best setting, on "
        f"{results.model} with {results.threads} threads ([method and all "
        "figures](docs/performance.md)). In the last two columns, less is better."
    )
    heads = ["Weights", *works, "Time to load", "Peak memory"]
    return "\n".join([_paragraph(intro), _table(heads, rows)])


def headline_figures(results: SpeedResults, accuracy: AccuracyResults) -> str:
    """The rates and the costs of every contender, for docs/performance.md."""
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    setting = (
        f"Rates are tokens per second for {results.model}, with {results.threads} threads on "
        f"{results.processor}. The versions are {versions}."
    )
    works = results.workloads()
    rates = [[name, *_rates(one, works)] for name, one in results.contenders.items()]
    costs = [
        [
            name,
            _cell(one.weight_bytes and one.weight_bytes / 1e6, "{:,.0f} MB"),
            _cell(accuracy.divergences.get(name), "{:#.3g}"),
            _cell(_load_seconds(one), "{:.1f} s"),
            _cell(one.peak_megabytes, "{:,} MB"),
        ]
        for name, one in results.contenders.items()
    ]
    return "\n".join(
        [
            _paragraph(setting),
            _table(["Engine", *works], rates),
            _table(["Engine", "Weights", "KL divergence", "Load time", "Peak memory"], costs),
            _paragraph(f"**Method.** {results.method}"),
        ]
    )


def other_figures(reports: list[SpeedResults]) -> str:
    """Our rates on the other models, and their ratios to each peer's."""
    works, rows = [*{work: None for results in reports for work in results.workloads()}], []
    for results in reports:
        for name, own in _ours(results).items():
            rows.append([f"**{results.model}**, `{name.split()[-1]}`", *_rates(own, works)])
            rows += (
                [f"against {peer}", *_ratios(results, name, rivals, works)]
                for whose, peer, rivals in _pairings(results)
                if whose == name
            )
    return _table(["Tokens per second", *works], rows)


def speculation_figures(report: dict[str, Any]) -> str:
    """The speed with each kind of draft, as a multiple of the speed without."""
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for row in report["rows"]:
        ratios[row["work"]][row["method"]] = row["ratio"]
    rows = [
        [work, *(_cell(own.get(method), "{:.2f}x") for method in ("draft_model", "ngram"))]
        for work, own in ratios.items()
    ]
    rounds = f"the median of {report['rounds']} rounds" if report["rounds"] > 1 else "one round's"
    table = _table(["Work", "With the draft model", "With `ngram`"], rows)
    return "\n".join([table, _paragraph(f"Each ratio is {rounds}, on {report['processor']}.")])


def _with_figures(page: Path, **figures: str) -> str:
    """A page's text, with new content for each of its parts that is marked with these names."""
    text = page.read_text(encoding="utf-8")
    for name, content in figures.items():
        start = f"<!-- {name}: `make chart` writes it -->"
        before, found, rest = text.partition(start)
        _, end, after = rest.partition("<!-- end -->")
        if not (found and end):
            raise SystemExit(f"{page} has no part that begins with {start}")
        text = f"{before}{start}\n\n{content}\n{end}{after}"
    return text


def published_files() -> dict[Path, str]:
    """Each file that shows the saved results, and the content that it should have."""
    readme, performance = ROOT / "README.md", ROOT / "docs" / "performance.md"
    reports = {name: SpeedResults.read(REPORTS / f"{name}.json") for name in SUITES}
    headline = reports.pop(HEADLINE)
    return {
        CHART: draw_chart(headline),
        readme: _with_figures(readme, speed=readme_figures(headline)),
        performance: _with_figures(
            performance,
            headline=headline_figures(headline, AccuracyResults.read(REPORTS / "accuracy.json")),
            models=other_figures([*reports.values()]),
            speculation=speculation_figures(
                json.loads((REPORTS / "speculation.json").read_bytes())
            ),
        ),
    }


def main() -> None:
    """Bring the chart and the pages up to date with the saved results."""
    for path, content in published_files().items():
        path.write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
