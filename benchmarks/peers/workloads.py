"""What the engines are timed on, and how they take turns."""

from __future__ import annotations

import random
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Final, TypeVar

from benchmarks.peers.process import EngineProcess

_Key = TypeVar("_Key")

MAX_ROUNDS: Final = 9  # The tokens of so many fit in `CACHE_TOKENS`.
UNTIMED_STEPS: Final = 2
"""Before each timed decode. An engine may have run a step ahead, while the others were timed."""
_REST_SECONDS: Final = 0.2  # The last engine's threads spin for a while before they sleep.


@dataclass(frozen=True, slots=True)
class Pass:
    """Prompts that are prefilled and then decoded, which gives one or two workloads their rates."""

    prompt: int
    sequences: int = 1
    steps: int = 0
    """The decode steps that are timed in a round. With none, the prompt is scored instead."""
    prefill: str = ""
    """The name of the prefill's workload. Without one, the prompts are prefilled only once."""
    decode: str = ""

    @property
    def workloads(self) -> list[str]:
        """The names of its workloads."""
        return [name for name in (self.prefill, self.decode) if name]


PASSES: Final = {
    "short": Pass(512, steps=32, prefill="Prefill, 512", decode="Decode after 512"),
    "batch": Pass(64, sequences=16, steps=10, decode="Decode, 16 sequences"),
    "long": Pass(4096, steps=16, prefill="Prefill, 4,096", decode="Decode after 4,096"),
    "scored": Pass(512, prefill="Prompt logprobs, 512"),
}


def describe_method(rounds: int, prefill_seconds: float) -> str:
    """Return how a run measures, in words for its report and the manual."""
    short, batch, long = (PASSES[name] for name in ("short", "batch", "long"))
    return (
        f"Engines of one width take turns for {rounds} rounds, each in its own process, and a rate "
        "is the median. Each peer has its fastest setting for each workload, from a trial on the "
        "model's first layers, and we have our defaults. A round prefills random ids, and times "
        f"{short.steps} decode steps, or {long.steps} after the long prompt. An engine repeats a "
        f"prefill only within {prefill_seconds:g} s in all, and otherwise decodes on. The batch "
        f"starts with {batch.prompt} tokens in each sequence, and {batch.steps} steps of each "
        "round are timed. Load time runs from the import to a first token, with the files in the "
        "page cache. Peak memory is taken after the long prompts, and includes mapped files."
    )


def take_turns(
    pass_: Pass,
    engines: Mapping[_Key, tuple[EngineProcess, Collection[str]]],
    vocab_size: int,
    *,
    rounds: int,
    prefill_seconds: float,
) -> dict[_Key, dict[str, list[float]]]:
    """Time each engine on the workloads beside it, and return each round's tokens per second.

    An engine that would spend more than `prefill_seconds` on prefills does no further one. It
    decodes on from where it stopped.
    """
    rates: dict[_Key, dict[str, list[float]]] = {key: defaultdict(list) for key in engines}
    prefills: dict[_Key, list[float]] = {key: [] for key in engines}
    # In a batch, the first sequence may decode while the others are prefilled.
    length = pass_.prompt + pass_.sequences + rounds * (UNTIMED_STEPS + pass_.steps)
    seeded = random.Random(0)
    for _ in range(rounds):
        ids = range(vocab_size)
        prompts = [seeded.choices(ids, k=pass_.prompt) for _ in range(pass_.sequences)]
        for key, (engine, wanted) in engines.items():
            time.sleep(_REST_SECONDS)
            spent, is_timed = prefills[key], pass_.prefill in wanted
            if not spent or (is_timed and sum(spent) + spent[-1] <= prefill_seconds):
                engine.call("reset", pass_.sequences, length)
                call = ("prefill", prompts) if pass_.steps else ("score", prompts[0])
                spent.append(engine.seconds(*call))
                if is_timed:
                    rates[key][pass_.prefill].append(pass_.prompt / spent[-1])
            if pass_.decode in wanted:
                engine.call("decode", UNTIMED_STEPS)
                seconds = engine.seconds("decode", pass_.steps)
                rates[key][pass_.decode].append(pass_.sequences * pass_.steps / seconds)
    return rates
