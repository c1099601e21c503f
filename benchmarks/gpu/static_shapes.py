"""The example backend `jax` on the GPU: its start-up, its compilations and its speed."""

from __future__ import annotations

import os
import statistics
import time
from pathlib import Path

from benchmarks.gpu import workloads
from benchmarks.gpu.results import Results
from benchmarks.gpu.workloads import Workload
from benchmarks.static_shapes import SEQUENCES, Compilations, serve_mixed
from fd_backends import LLM
from fd_backends.cli.workloads import decode_rate


def figures(work: Workload, scratch: Path, results: Results) -> None:
    """Measure at SmolLM2-135M's shape. It fails if serving needs a new program."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "programs")  # Start cold.
    folder = workloads.write_model(scratch / "model", work.on_cpu, tokenizer=True)
    sequences, start = min(SEQUENCES, work.requests), time.perf_counter()
    compilations = Compilations()
    with LLM(
        folder,
        backend="jax",
        dtype="bfloat16",
        load_format="dummy",
        max_num_seqs=sequences,
        max_num_batched_tokens=min(256, work.prefill),
        num_blocks=1024,
    ) as llm:
        found = {"start_seconds": time.perf_counter() - start, "programs": sum(compilations.take())}
        found["padding"] = serve_mixed(llm, longest=min(200, work.prefill))
        found["decode_batch"] = statistics.median(
            decode_rate(llm, sequences, work.context, work.new_tokens) for _ in range(work.rounds)
        )
    results.add("jax", found)
    if late := sum(compilations.take()):
        raise RuntimeError(f"JAX needed {late} more programs after the warm-up")
