"""Runs passes for a group of contenders, each at its best settings, and records their figures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from typing_extensions import Self

from benchmarks.peers.contenders import Contender
from benchmarks.peers.models import Model
from benchmarks.peers.process import EngineProcess
from benchmarks.peers.results import SpeedResults
from benchmarks.peers.workloads import PASSES, Pass, take_turns

_Entry = tuple[Contender, str]
"""A contender and one of its settings."""


class Comparison:
    """Keeps a process for each contender and setting, for as long as the passes need it."""

    def __init__(
        self, model: Model, results: SpeedResults, rounds: int, prefill_seconds: float
    ) -> None:
        self._model, self._results = model, results
        self._rounds, self._prefill_seconds = rounds, prefill_seconds
        self._engines: dict[_Entry, EngineProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for engine in self._engines.values():
            engine.close()

    def run(self, pass_: Pass, settings: Mapping[Contender, Mapping[str, str]]) -> None:
        """Measure one pass. `settings` has each contender's choice for each workload."""
        wanted: dict[_Entry, list[str]] = defaultdict(list)
        for contender, own in settings.items():
            self._results.contenders[contender.name].settings |= own
            for workload, setting in own.items():
                wanted[contender, setting].append(workload)
        for entry in self._engines.keys() - wanted.keys():
            self._engines.pop(entry).close()
        for entry in wanted:
            if entry not in self._engines:
                self._start(*entry)
        self._check_that_all_run_one_model()
        found = take_turns(
            pass_,
            {entry: (self._engines[entry], own) for entry, own in wanted.items()},
            self._model.config()["vocab_size"],
            rounds=self._rounds,
            prefill_seconds=self._prefill_seconds,
        )
        for entry, rates in found.items():
            figures = self._results.contenders[entry[0].name]
            figures.rates |= {work: [round(one, 2) for one in own] for work, own in rates.items()}
            if pass_ == PASSES["long"]:
                peak = round(self._engines[entry].peak_bytes() / 1e6)
                figures.peak_megabytes = min(peak, figures.peak_megabytes or peak)

    def _start(self, contender: Contender, setting: str) -> None:
        engine = contender.start(self._model, setting, self._results.threads)
        self._engines[contender, setting] = engine
        figures = self._results.contenders[contender.name]
        figures.load_seconds.append(round(engine.load_seconds, 1))
        figures.weight_bytes = engine.call("weight_bytes")

    def _check_that_all_run_one_model(self) -> None:
        tokens = {one.name: engine.first_token for (one, _), engine in self._engines.items()}
        if len({*tokens.values()}) > 1 and not (self._model.is_random or self._model.layers):
            raise SystemExit(f"the contenders do not run the same model: they drew {tokens}")


def describe(results: SpeedResults, names: list[str], workload: str) -> str:
    """Return some contenders' rates on a workload, and our ratios, as lines for a terminal."""
    lines = [f"{workload}:"]
    for name in names:
        own = results.contenders[name]
        line = f"  {name:<20}{own.rate(workload):8.1f} {own.rates[workload]}"
        if ratio := results.ratio(name, own.rivals, workload):
            lines.append(f"{line}, {ratio:.2f}x {results.fastest(own.rivals, workload)}")
        else:
            lines.append(f"{line}, {own.settings[workload]}")
    return "\n".join(lines)
