"""Finds each peer's fastest setting for each workload, on a model's first layers.

The trials use the real lengths. Their outcome is kept beside the converted files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from importlib import metadata
from typing import Final

from benchmarks.peers.contenders import Contender
from benchmarks.peers.models import Model
from benchmarks.peers.results import processor_name
from benchmarks.peers.workloads import Pass, take_turns

_ROUNDS: Final = 7
_STEPS: Final = 4
_PREFILL_SECONDS: Final = 8
_TIE: Final = 0.97
"""A setting within this share of the best on both workloads of a pass runs both, to save a pass."""


def best_settings(contender: Contender, model: Model, pass_: Pass, threads: int) -> dict[str, str]:
    """Return the name of the fastest setting for each workload of a pass."""
    if len(contender.settings) == 1:
        return dict.fromkeys(pass_.workloads, *contender.settings)
    path = model.for_trials().cache / "trials.json"
    known = json.loads(path.read_bytes()) if path.exists() else {}
    version = metadata.version(contender.package)
    key = f"{contender.name} {version}, {processor_name()}, {threads} threads, {pass_}"
    rates = known.setdefault(key, {})
    if untried := [setting for setting in contender.settings if setting not in rates]:
        rates |= _try(contender, untried, model.for_trials(), pass_, threads)
        print(f"Trial of {contender.name}: {rates}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(known, indent=1))
    return fastest({setting: rates[setting] for setting in contender.settings})


def fastest(rates: dict[str, dict[str, float]]) -> dict[str, str]:
    """Choose a setting for each workload, from each setting's rates."""
    workloads = next(iter(rates.values()))
    best = {work: max(rates, key=lambda setting: rates[setting][work]) for work in workloads}

    def worst_share(setting: str) -> float:
        return min(rates[setting][work] / rates[best[work]][work] for work in workloads)

    all_round = max(rates, key=worst_share)
    return dict.fromkeys(workloads, all_round) if worst_share(all_round) >= _TIE else best


def _try(
    contender: Contender, settings: list[str], model: Model, pass_: Pass, threads: int
) -> dict[str, dict[str, float]]:
    pass_ = dataclasses.replace(pass_, steps=min(pass_.steps, _STEPS))
    with contextlib.ExitStack() as stack:
        engines = {}
        for setting in settings:
            stack.callback((engine := contender.start(model, setting, threads)).close)
            engines[setting] = engine, pass_.workloads
        vocab_size = model.config()["vocab_size"]
        found = take_turns(
            pass_, engines, vocab_size, rounds=_ROUNDS, prefill_seconds=_PREFILL_SECONDS
        )
    # Noise only slows an engine, so the best of many short rounds says more than their median.
    return {
        setting: {work: round(max(rates), 1) for work, rates in own.items()}
        for setting, own in found.items()
    }
