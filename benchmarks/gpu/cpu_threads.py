"""How the `cpu` backend scales with its threads. A GPU's host has more cores than most machines."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Final

from benchmarks.gpu import workloads
from benchmarks.gpu.results import Results
from benchmarks.gpu.workloads import Workload
from fd_backends import LLM
from fd_backends.cli.workloads import decode_rate, prefill_rate
from fd_backends.ops import usable_cpus

_THREADS: Final = (1, 2, 4, 8, 16)
# The batch and the prefill are as large as in `benchmarks.peers`.
_SEQUENCES, _NEW_TOKENS, _PREFILL = 16, 64, 512


def _measures(work: Workload, llm: LLM) -> dict[str, Callable[[], float]]:
    new_tokens = min(_NEW_TOKENS, work.new_tokens)
    return {
        "decode": partial(decode_rate, llm, 1, work.context, new_tokens),
        "decode_batch": partial(decode_rate, llm, _SEQUENCES, work.context, new_tokens),
        "prefill": partial(prefill_rate, llm, min(_PREFILL, work.prefill)),
    }


def scaling(work: Workload, scratch: Path, results: Results) -> None:
    """Measure tokens per second at SmolLM2-135M's shape, for each thread count that fits."""
    folder, rates = workloads.write_model(scratch, work.on_cpu), {}
    results.add("cpu_cores", cores := usable_cpus())
    for threads in (count for count in _THREADS if count <= cores):
        with LLM(folder, backend="cpu", load_format="dummy", num_threads=threads) as llm:
            decode_rate(llm, 1, work.context, 2)  # To warm up.
            rates[str(threads)] = {
                name: statistics.median(measure() for _ in range(work.rounds))
                for name, measure in _measures(work, llm).items()
            }
        results.add("cpu", rates)
