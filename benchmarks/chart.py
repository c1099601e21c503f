"""Publishes the saved results of the CPU benchmarks: `python -m benchmarks.chart`.

It draws the README's chart, and rewrites the marked figures in the README and in
docs/performance.md. It measures nothing.
"""

from __future__ import annotations

import textwrap
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Final

from benchmarks.peer_results import PEERS, Figures, PeerResults, WidthResults, WorkResult
from benchmarks.quantized import WORKLOADS

ROOT: Final = Path(__file__).parent.parent
RESULTS: Final = ROOT / "reports" / "speed" / "cpu.json"
WIDTH_RESULTS: Final = RESULTS.with_stem("cpu-quantized")
CHART: Final = ROOT / "docs" / "images" / "cpu-speed.svg"

_ENGINES: Final = ("16-bit", "F16", "wint8", "w8a8", "Q8_0", "wint4", "w4a8", "Q4_0")

# The chart's geometry, in pixels. Each workload has a panel with a scale of its own.
_MARGIN, _NAMES_WIDTH, _PANEL_WIDTH, _LONGEST_BAR = 16, 136, 224, 160
_FIRST_ROW, _ROW_HEIGHT, _BAR_HEIGHT = 70, 24, 18
_INK, _FAINT_INK, _OUR_COLOUR, _PEER_COLOUR = "#1f2328", "#59636e", "#0969da", "#9aa4af"


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{1 if tokens_per_second < 100 else 0}f}"


def _model_name(results: PeerResults | WidthResults) -> str:
    return results.model.rpartition("/")[2]


def _text(x: float, y: float, content: str, *, bold: bool = False, ink: str = _INK) -> str:
    weight = ' font-weight="600"' if bold else ""
    return f'<text x="{x:g}" y="{y:g}" fill="{ink}"{weight}>{escape(content)}</text>'


def _engines(results: WidthResults) -> dict[str, Figures]:
    """Each engine's figures under its full name, in the order in which they are shown."""
    own = ((name, results.engines[name]) for name in _ENGINES)
    return {f"{'fd-backends' if one.rival else 'llama.cpp'} {name}": one for name, one in own}


def _row_label(x: float, row: int, content: str, figures: Figures) -> str:
    y = _FIRST_ROW + row * _ROW_HEIGHT + _BAR_HEIGHT - 4
    return _text(x, y, content, bold=bool(figures.rival))


def _panel(work: str, engines: list[Figures], left: int) -> list[str]:
    best = max(engine.rates[work] for engine in engines)
    parts = [_text(left, _FIRST_ROW - 10, work, bold=True)]
    for row, engine in enumerate(engines):
        length = round(_LONGEST_BAR * engine.rates[work] / best, 1)
        colour = _OUR_COLOUR if engine.rival else _PEER_COLOUR
        parts += [
            f'<rect x="{left}" y="{_FIRST_ROW + row * _ROW_HEIGHT}" width="{length:g}" '
            f'height="{_BAR_HEIGHT}" rx="2" fill="{colour}"/>',
            _row_label(left + length + 6, row, _rate(engine.rates[work]), engine),
        ]
    return parts


def draw_chart(results: WidthResults) -> str:
    """The headline rates as an SVG bar chart. Its own background suits light and dark pages."""
    names, panels = _engines(results), [work.name for work in WORKLOADS]
    width = _MARGIN + _NAMES_WIDTH + len(panels) * _PANEL_WIDTH
    bottom = _FIRST_ROW + len(names) * _ROW_HEIGHT
    height = bottom + 30
    title = f"Tokens per second on a CPU, {_model_name(results)} (more is better)"
    note = f"{results.processor}, {results.threads} threads. Each panel has its own scale."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="Helvetica, Arial, sans-serif" '
        'font-size="13">',
        f"<title>{escape(title)}</title>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6" fill="#ffffff" '
        'stroke="#d1d9e0"/>',
        _text(_MARGIN, 28, title, bold=True),
        *(_row_label(_MARGIN, row, *named) for row, named in enumerate(names.items())),
    ]
    for number, work in enumerate(panels):
        parts += _panel(work, [*names.values()], _MARGIN + _NAMES_WIDTH + number * _PANEL_WIDTH)
    parts += [_text(_MARGIN, bottom + 15, note, ink=_FAINT_INK), "</svg>"]
    return "\n".join(parts) + "\n"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False) + "\n"


def _table(heads: list[str], rows: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |\n" for cells in (heads, *rows))
    return "".join([first, "|---" * len(heads) + "|\n", *others])


def _ratios(results: WidthResults, mode: str) -> list[float]:
    ours = results.engines[mode]
    return [ours.rates[w.name] / results.engines[ours.rival].rates[w.name] for w in WORKLOADS]


def readme_figures(results: WidthResults) -> str:
    """The README's table of the headline ratios, with load time and peak memory."""
    rows = []
    for mode in ("16-bit", "w8a8", "w4a8"):
        ours = results.engines[mode]
        peer = results.engines[ours.rival]
        rows.append(
            [
                f"{mode} against {ours.rival}",
                *(f"{ratio:.1f}x" for ratio in _ratios(results, mode)),
                f"{ours.load_seconds / peer.load_seconds:.1f}x",
                f"{ours.peak_megabytes / peer.peak_megabytes:.1f}x",
            ]
        )
    intro = (
        f"Each figure is the `cpu` backend's divided by llama.cpp's, on {_model_name(results)} "
        f"with {results.threads} threads ([method and all figures](docs/performance.md)). We "
        "generate faster, and load more slowly."
    )
    heads = ["Weights", *(w.name for w in WORKLOADS), "Time to load", "Peak memory"]
    return "\n".join([_paragraph(intro), _table(heads, rows)])


def _width_rates(results: WidthResults, name: str) -> list[str]:
    """Each workload's rate and, for our engines, its ratio to llama.cpp at the same width."""
    engine = results.engines[name]
    ratios = [f"{r:.2f}x" for r in _ratios(results, name)] if engine.rival else []
    rates = [_rate(engine.rates[work.name]) for work in WORKLOADS]
    return [cell for pair in zip_longest(rates, ratios, fillvalue="-") for cell in pair]


def _share_of_bandwidth(results: WidthResults, engine: Figures) -> str:
    """How much of the measured bandwidth one of our engines uses while it decodes one sequence."""
    if not engine.rival:
        return "-"
    work = WORKLOADS[0]
    cache_bytes = results.cache_bytes_per_token * (work.prompt + work.new_tokens / 2)
    read_per_second = (engine.weight_bytes + cache_bytes) * engine.rates[work.name]
    return f"{read_per_second / engine.bytes_per_second:.0%}"


def width_figures(results: WidthResults) -> str:
    """The tables of quantized weights in docs/performance.md."""
    setting = (
        f"The model is {_model_name(results)}, with {results.threads} threads on this processor: "
        f"{results.processor}. llama.cpp is that of llama-cpp-python "
        f"{results.versions['llama-cpp-python']}. Rates are tokens per second, and each ratio "
        "is to llama.cpp at the same width."
    )
    engines = _engines(results)
    rates = [[full, *_width_rates(results, n)] for full, n in zip(engines, _ENGINES, strict=True)]
    cost_heads = ["Engine", "Weights", "KL divergence", "Load time", "Peak memory", "Bandwidth"]
    costs = [
        [
            name,
            f"{one.weight_bytes / 1e6:,.0f} MB",
            f"{one.divergence:.5f}",
            f"{one.load_seconds:.1f} s",
            f"{one.peak_megabytes:,} MB",
            _share_of_bandwidth(results, one),
        ]
        for name, one in engines.items()
    ]
    return "\n".join(
        [
            _paragraph(setting),
            _table(["Engine", *(head for w in WORKLOADS for head in (w.name, "Ratio"))], rates),
            _table(cost_heads, costs),
        ]
    )


def _table_row(work: WorkResult) -> str:
    cells = [work.name, _rate(work.tokens_per_second)]
    for name in PEERS:
        if peer := work.peers.get(name):
            cells += [_rate(peer.tokens_per_second), f"{peer.ratio:.2f}x"]
        else:
            cells += ["-", "-"]
    cells += [f"{work.share_of_bandwidth:.0%}", f"{work.share_of_flops:.0%}"]
    return f"| {' | '.join(cells)} |\n"


def _megabytes(least: int, most: int) -> str:
    return f"{least:,} MB" if least == most else f"{least:,} to {most:,} MB"


def performance_figures(results: PeerResults) -> str:
    """The small model's table in docs/performance.md, with its machine, ceilings and memory."""
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    setting = (
        f"The rates are tokens per second for {_model_name(results)}, with {results.threads} "
        f"threads on this processor: {results.processor}. The versions were {versions}."
    )
    peer_columns = "".join(f" {peer} | Ratio |" for peer in PEERS)
    table = (
        f"| Workload | Ours |{peer_columns} Bandwidth | FLOP/s |\n"
        f"{'|---' * (4 + 2 * len(PEERS))}|\n{''.join(map(_table_row, results.workloads))}"
    )
    peaks = {name: _megabytes(*peak) for name, peak in results.peak_megabytes.items()}
    notes = (
        f"The last two columns show how much we use of {results.bytes_per_second / 1e9:.1f} GB/s "
        f"and {results.flops_per_second / 1e9:.0f} GFLOP/s, the best rates that NumPy and torch "
        f"reached in the same run. Peak memory was {peaks['ours']} for us, "
        f"{' and '.join(f'{peaks[peer]} for {peer}' for peer in PEERS)}. Ours includes importing "
        "torch, and a float32 KV cache."
    )
    return "\n".join([_paragraph(setting), table, _paragraph(notes)])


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
    small, widths = PeerResults.read(RESULTS), WidthResults.read(WIDTH_RESULTS)
    return {
        CHART: draw_chart(widths),
        readme: _with_figures(readme, speed=readme_figures(widths)),
        performance: _with_figures(
            performance, speed=performance_figures(small), widths=width_figures(widths)
        ),
    }


def main() -> None:
    """Bring the chart and the pages up to date with the saved results."""
    for path, content in published_files().items():
        path.write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
