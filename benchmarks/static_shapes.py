"""Start-up, compilations, padding and speed of the example backend `jax`.

Run `python -m benchmarks.static_shapes`, after `pip install examples/jax_backend`.
"""

from __future__ import annotations

import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any, Final

import typer

from benchmarks.features import SCHEMA
from benchmarks.memory import MODEL
from fd_backends import LLM, EngineError, GuidedDecodingParams, SamplingParams
from fd_backends.cli.workloads import decode_rate, prefill_rate, random_prompts

SEQUENCES: Final = 16
_KINDS: Final[tuple[dict[str, Any], ...]] = (
    {"temperature": 0},
    {"guided_decoding": GuidedDecodingParams(json=SCHEMA), "prompt_logprobs": 1},
    {"top_p": 0.9, "top_k": 40, "logprobs": 5, "entropy": True},
    {"repetition_penalty": 1.1, "logit_bias": {7: 2.0}},
)
_WORK: Final[dict[str, Callable[[LLM], float]]] = {
    f"decode, {SEQUENCES} sequences": lambda llm: decode_rate(llm, SEQUENCES, 64, 16),
    "prefill, 512 tokens": lambda llm: prefill_rate(llm, 512),
}


class Compilations:
    """Counts JAX's programs from now on, by its own events."""

    def __init__(self) -> None:
        import jax.monitoring

        self._events = events = Counter[str]()
        jax.monitoring.register_event_listener(lambda name, **_: events.update([name]))
        jax.monitoring.register_event_duration_secs_listener(
            lambda name, duration_secs, **_: events.update([name])
        )

    def take(self) -> tuple[int, int]:
        """Return how many were compiled since the last call, and how many came from the cache."""
        cached = self._events["/jax/compilation_cache/cache_hits"]
        needed = self._events["/jax/core/compile/backend_compile_duration"]
        self._events.clear()
        return needed - cached, cached


def serve_mixed(llm: LLM, count: int = 24, longest: int = 200) -> float:
    """Serve requests of many lengths and kinds. Return the share of rows that were padding."""
    lengths, before = random.Random(0), llm.engine.stats()
    prompts = [random_prompts(llm, 1, lengths.randint(2, longest))[0] for _ in range(count)]
    params = [
        SamplingParams(max_tokens=lengths.randint(2, longest // 4), seed=n, **_KINDS[n % 4])
        for n in range(count)
    ]
    for result in llm.generate(prompts, params, use_tqdm=False):
        if error := result.outputs[0].error:
            raise EngineError(error)
    after = llm.engine.stats()
    padding = after.num_padding_rows - before.num_padding_rows
    return padding / (after.num_step_rows - before.num_step_rows)


def _start(title: str, model: str, dtype: str) -> tuple[LLM, Compilations]:
    start, compilations = time.perf_counter(), Compilations()
    llm = LLM(model, backend="jax", dtype=dtype)
    seconds, (compiled, cached) = time.perf_counter() - start, compilations.take()
    print(f"{title}: {seconds:.1f} s, {compiled} compiled, {cached} from the cache", flush=True)
    return llm, compilations


def _start_cold(model: str, dtype: str) -> None:
    _start("first start", model, dtype)[0].close()


def main(
    model: Annotated[str, typer.Option(help="A folder or a hub name.")] = MODEL,
    dtype: str = "float32",
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Start in two processes that share a new compilation cache, and measure in the second."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_start_cold, model, dtype).result()
        ours, compilations = _start("second start", model, dtype)
        with ours, LLM(model, backend="torch-cpu", dtype=dtype) as theirs:
            print(f"padding rows in 24 mixed requests: {serve_mixed(ours):.1%}", flush=True)
            for work, measure in _WORK.items():
                pairs = [(measure(ours), measure(theirs)) for _ in range(rounds)]
                own, other = map(statistics.median, zip(*pairs, strict=True))
                ratio = statistics.median(a / b for a, b in pairs)
                print(f"{work}: {own:.0f} tokens/s, torch-cpu {other:.0f}, {ratio:.2f}x")
        print(f"programs compiled or loaded while serving: {sum(compilations.take())}")


if __name__ == "__main__":
    typer.run(main)
