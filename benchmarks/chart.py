"""Publishes the saved results of `benchmarks.peers`: `python -m benchmarks.chart`.

It draws the README's chart, and rewrites the marked figures in the README and in
docs/performance.md. It measures nothing.
"""

from __future__ import annotations

import re
import textwrap
from html import escape
from pathlib import Path
from typing import Final

from benchmarks.peer_results import PEERS, PeerResults, WorkResult

ROOT: Final = Path(__file__).parent.parent
RESULTS: Final = ROOT / "reports" / "speed" / "cpu.json"
CHART: Final = ROOT / "docs" / "images" / "cpu-speed.svg"

_TARGETS: Final[dict[str, dict[str, float]]] = {
    "Decode, 1 sequence": {"llama.cpp": 1.2, "transformers": 5},
    "Decode, 16 sequences": {"llama.cpp": 1.7, "transformers": 5},
    "Prefill, 512 tokens": {"llama.cpp": 1.5, "transformers": 1.1},
    "Prompt logprobs, 512 tokens": {"transformers": 1.25},
    "Decode at 4,096 tokens": {"llama.cpp": 1},
}
"""How many times as fast as each peer the `cpu` backend aims to be."""
_HEADLINES: Final = ("Decode, 1 sequence", "Decode, 16 sequences", "Prefill, 512 tokens")
_OURS: Final = "fd-backends"
_MARKED: Final = re.compile(r"(<!-- speed: `make chart` writes it -->).*?(<!-- end -->)", re.S)

# The chart's geometry, in pixels. Each headline workload has a panel with a scale of its own.
_MARGIN, _NAMES_WIDTH, _PANEL_WIDTH, _LONGEST_BAR = 16, 96, 224, 160
_FIRST_ROW, _ROW_HEIGHT, _BAR_HEIGHT = 70, 26, 18
_INK, _FAINT_INK, _OUR_COLOUR, _PEER_COLOUR = "#1f2328", "#59636e", "#0969da", "#9aa4af"


def _rate(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{1 if tokens_per_second < 100 else 0}f}"


def _headlines(results: PeerResults) -> list[WorkResult]:
    by_name = {work.name: work for work in results.workloads}
    return [by_name[name] for name in _HEADLINES]


def _model_name(results: PeerResults) -> str:
    return results.model.rpartition("/")[2]


def _text(x: float, y: float, content: str, *, bold: bool = False, ink: str = _INK) -> str:
    weight = ' font-weight="600"' if bold else ""
    return f'<text x="{x:g}" y="{y:g}" fill="{ink}"{weight}>{escape(content)}</text>'


def _row_label(x: float, row: int, content: str) -> str:
    return _text(x, _FIRST_ROW + row * _ROW_HEIGHT + _BAR_HEIGHT - 4, content, bold=row == 0)


def _panel(work: WorkResult, left: int) -> list[str]:
    rates = [work.tokens_per_second, *(work.peers[peer].tokens_per_second for peer in PEERS)]
    parts = [_text(left, _FIRST_ROW - 10, work.name, bold=True)]
    for row, rate in enumerate(rates):
        length = round(_LONGEST_BAR * rate / max(rates), 1)
        parts += [
            f'<rect x="{left}" y="{_FIRST_ROW + row * _ROW_HEIGHT}" width="{length:g}" '
            f'height="{_BAR_HEIGHT}" rx="2" fill="{_PEER_COLOUR if row else _OUR_COLOUR}"/>',
            _row_label(left + length + 6, row, _rate(rate)),
        ]
    return parts


def draw_chart(results: PeerResults) -> str:
    """The headline rates as an SVG bar chart. Its own background suits light and dark pages."""
    names, panels = (_OURS, *PEERS), _headlines(results)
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
        *(_row_label(_MARGIN, row, name) for row, name in enumerate(names)),
    ]
    for number, work in enumerate(panels):
        parts += _panel(work, _MARGIN + _NAMES_WIDTH + number * _PANEL_WIDTH)
    parts += [_text(_MARGIN, bottom + 15, note, ink=_FAINT_INK), "</svg>"]
    return "\n".join(parts) + "\n"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False) + "\n"


def readme_figures(results: PeerResults) -> str:
    """The README's sentence with the headline ratios."""
    one, many, prefill = (work.peers["llama.cpp"].ratio for work in _headlines(results))
    return _paragraph(
        f"With {results.threads} threads, the `cpu` backend decodes {one:.1f}x as fast as "
        f"llama.cpp for one sequence and {many:.1f}x for 16, and prefills {prefill:.1f}x as fast "
        "([method and all figures](docs/performance.md))."
    )


def _table_row(work: WorkResult) -> str:
    cells = [work.name, _rate(work.tokens_per_second)]
    for name in PEERS:
        if peer := work.peers.get(name):
            target = _TARGETS[work.name][name]
            cells += [_rate(peer.tokens_per_second), f"{peer.ratio:.2f}x ({target}x)"]
        else:
            cells += ["-", "-"]
    cells += [f"{work.share_of_bandwidth:.0%}", f"{work.share_of_flops:.0%}"]
    return f"| {' | '.join(cells)} |\n"


def _megabytes(least: int, most: int) -> str:
    return f"{least:,} MB" if least == most else f"{least:,} to {most:,} MB"


def performance_figures(results: PeerResults) -> str:
    """The first table of docs/performance.md, with its machine, ceilings and peak memory."""
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    setting = (
        f"The rates are tokens per second for {_model_name(results)}, with {results.threads} "
        f"threads on this processor: {results.processor}. The versions were {versions}."
    )
    peer_columns = "".join(f" {peer} | Ratio (target) |" for peer in PEERS)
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


def _with_figures(page: Path, figures: str) -> str:
    text, count = _MARKED.subn(
        lambda found: f"{found[1]}\n\n{figures}\n{found[2]}", page.read_text(encoding="utf-8")
    )
    if count != 1:
        raise SystemExit(f"{page} must have one part that is marked for `make chart`, not {count}")
    return text


def published_files(results: PeerResults) -> dict[Path, str]:
    """Each file that shows the results, and the content that it should have."""
    readme, performance = ROOT / "README.md", ROOT / "docs" / "performance.md"
    return {
        CHART: draw_chart(results),
        readme: _with_figures(readme, readme_figures(results)),
        performance: _with_figures(performance, performance_figures(results)),
    }


def main() -> None:
    """Bring the chart and the pages up to date with the saved results."""
    for path, content in published_files(PeerResults.read(RESULTS)).items():
        path.write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
