"""The host's work in a decode step of 256 sequences: `python -m benchmarks.host`.

The runner does nothing, so a device is kept busy by any step that takes longer than this.
"""

from __future__ import annotations

import contextlib
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import xgrammar

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import VARIANTS
from fd_backends import LLM, SamplingParams
from fd_backends.contract import (
    Backend,
    Capabilities,
    Feature,
    Floats,
    FreeMemory,
    Ints,
    LogitEdits,
    ModelInfo,
    ModelRunner,
    ModelSpec,
    Probe,
    RunnerOptions,
    SamplingPlan,
    Scores,
    StepBatch,
    StepResult,
)
from fd_backends.plugins import Plugins
from fd_backends.support.host import collect_garbage_rarely

SEQUENCES, STEPS = 256, 400


class IdleRunner(ModelRunner[list[StepResult]]):
    """A runner that computes nothing, so that only the host's work is timed.

    It draws a word that a JSON string may hold, or the first token of a narrow mask.
    """

    @property
    def architectures(self) -> Collection[str]:
        return ["Qwen3ForCausalLM"]

    def load_model(self, spec: ModelSpec) -> ModelInfo:
        return ModelInfo(vocab_size=spec.config["vocab_size"], max_model_len=4096, block_bytes=1)

    def free_memory(self) -> FreeMemory:
        return FreeMemory(num_bytes=40_000, shared_with_host=False)

    def allocate_cache(self, num_blocks: int) -> None:
        pass

    def forward(self, batch: StepBatch) -> list[StepResult]:
        return [StepResult(token_ids=np.empty(0, np.int32))]

    def read_logits(self, step: list[StepResult], edits: LogitEdits, rows: Ints) -> Floats:
        raise NotImplementedError("no request here has a hook")

    def sample(self, step: list[StepResult], plan: SamplingPlan) -> None:
        rows, scores = len(plan.draw.uniforms), None
        tokens = np.full(rows, ord("a") - ord("!"), np.int32)
        if plan.edits and (masks := plan.edits.masks):
            allowed = np.unpackbits(masks.words[:, :3].view(np.uint8), axis=1, bitorder="little")
            first = allowed.argmax(1)
            tokens[masks.rows] = np.where(allowed[:, tokens[0]], tokens[0], first)
        if plan.raw_query:
            top = np.arange(300, 300 + 5 * rows, dtype=np.int32).reshape(rows, 5)
            values = plan.draw.uniforms
            scores = Scores[Any](values, tokens, top, top.astype(np.float32), values)
        step[0] = StepResult(token_ids=tokens, raw_scores=scores)

    def collect(self, step: list[StepResult]) -> StepResult:
        return step[0]


class IdleBackend(Backend):
    """The backend whose runner is `IdleRunner`."""

    name = "idle"
    capabilities = Capabilities(
        interface_version=1, dtypes=("float32",), features=frozenset({Feature.OVERLAP})
    )
    max_num_seqs, max_num_batched_tokens = SEQUENCES, 1 << 18

    def probe(self) -> Probe:
        return Probe(devices=("none",))

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        return IdleRunner()


def step_seconds(
    llm: LLM, *, stream: bool, pause: float = 0, **sampling: Any
) -> list[tuple[float, float]]:
    """Time decode steps, each as a whole and without the part spent in the grammar engine.

    With `pause`, so many seconds pass between steps, which are not counted.
    """
    engine = llm.engine
    params = SamplingParams(max_tokens=2 * STEPS, temperature=0.6, ignore_eos=True, **sampling)
    requests = [
        engine.prepare(
            random.choices(range(10_000), k=random.randint(100, 1024)), params, stream=stream
        )
        for _ in range(SEQUENCES)
    ]
    for request in requests:
        request.wait()
        engine.add(request)
    times = []
    gc.collect()  # Or a step would pay for what imports and earlier runs have left.
    with timing_xgrammar() as inside:
        for _ in range(STEPS):
            if pause:
                time.sleep(pause)
            inside.clear()
            start = time.perf_counter()
            engine.step()
            whole = time.perf_counter() - start
            times.append((whole, whole - sum(inside)))
    if (running := engine.stats().num_running) != SEQUENCES:
        raise RuntimeError(f"only {running} sequences were decoding")
    for request in requests:
        engine.abort(request.request_id)
    engine.step()
    return times[20:]


def idle_llm(folder: Path) -> LLM:
    """Start an `LLM` with Qwen3-0.6B's vocabulary on the idle backend."""
    workloads.write_model(folder, workloads.QWEN_06B, tokenizer=True)
    plugins = Plugins(
        backends={"idle": IdleBackend()}, sampling_hooks={}, failures=(), entry_points={}
    )
    return LLM(folder, plugins=plugins, load_format="dummy")


@contextlib.contextmanager
def timing_xgrammar() -> Iterator[list[float]]:
    """Collects the seconds of each of xgrammar's batch calls, for which a step waits."""
    seconds: list[float] = []
    batcher = xgrammar.BatchGrammarMatcher

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start, result = time.perf_counter(), call(*arguments)
            seconds.append(time.perf_counter() - start)
            return result

        return run

    with mock.patch.multiple(
        batcher,
        batch_accept_token=staticmethod(timed(batcher.batch_accept_token)),
        batch_fill_next_token_bitmask=timed(batcher.batch_fill_next_token_bitmask),
    ):
        yield seconds


def _report(llm: LLM) -> None:
    for name, sampling in VARIANTS.items():
        for stream in (False, True):
            steps = step_seconds(llm, stream=stream, **sampling)
            whole, outside = (1000 * statistics.mean(part) for part in zip(*steps, strict=True))
            print(
                f"A step of {SEQUENCES}, {name}{', streamed' * stream}: {whole:.2f} ms"
                + f", of which {outside:.2f} outside the grammar engine" * (outside < whole)
            )


def main() -> None:
    """Print the host's time for a step with each feature, streamed and not."""
    with tempfile.TemporaryDirectory() as folder, idle_llm(Path(folder)) as llm:
        print("With Python's default garbage collection, as in a user's program:")
        _report(llm)
        collect_garbage_rarely()
        print("With that of our commands, such as `serve`:")
        _report(llm)
        # A guided step waits about that long for its masks, while the processor's caches go cold.
        paused = statistics.mean(step for step, _ in step_seconds(llm, stream=False, pause=0.005))
        print(f"A step of {SEQUENCES}, plain, after a pause of 5 ms: {1000 * paused:.2f} ms")


if __name__ == "__main__":
    main()
