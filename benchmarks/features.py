"""What each feature costs, against the same work without it: `python -m benchmarks.features`."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.memory import MODEL
from fd_backends import LLM, GuidedDecodingParams, SamplingParams
from fd_backends.cli.workloads import decode_rate, random_prompts

ROUNDS = 7
# Long enough that no reply ends while it is measured.
SCHEMA = {
    "type": "array",
    "minItems": 30,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "age": {"type": "integer"},
            "ok": {"type": "boolean"},
        },
        "required": ["name", "age", "ok"],
    },
}


def _ratio(first: Callable[[], float], second: Callable[[], float]) -> float:
    """The median over pairs, in alternating order, after one pair to warm up."""
    ratios = []
    for round_ in range(ROUNDS + 1):
        if round_ % 2:
            ratios.append(first() / second())
        else:
            ratios.append(1 / (second() / first()))
    return statistics.median(ratios[1:])


def _decode_share(llm: LLM, **sampling: Any) -> float:
    # The prompts stay in the prefix cache, which saves the untimed prefill of each round.
    rate = partial(decode_rate, llm, 16, 128, 64, prompts=random_prompts(llm, 16, 128))
    return _ratio(partial(rate, **sampling), rate)


def _continuation_seconds(llm: LLM) -> float:
    [context] = random_prompts(llm, 1, 400)
    prompts = [context + tail for tail in random_prompts(llm, 4, 20)]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    return time.perf_counter() - start


def _python_share(llm: LLM) -> float:
    """The share of a decode step that the stepping thread spends outside the kernels' `wait`."""
    from fd_backends_cpu.ops import CpuOps

    download, waited = CpuOps.download, 0.0

    def timed_download(ops: CpuOps, tensors: Any) -> Any:
        wait = download(ops, tensors)

        def timed_wait() -> Any:
            nonlocal waited
            start = time.perf_counter()
            arrays = wait()
            waited += time.perf_counter() - start
            return arrays

        return timed_wait

    CpuOps.download = timed_download  # type: ignore[assignment, method-assign]
    stream = llm.stream(
        random_prompts(llm, 1, 128), SamplingParams(max_tokens=257, temperature=0, ignore_eos=True)
    )
    next(stream)
    start, waited = time.perf_counter(), 0.0
    list(stream)
    CpuOps.download = download  # type: ignore[method-assign]
    return 1 - waited / (time.perf_counter() - start)


def _step_seconds(llm: LLM, waiting: int) -> float:
    engine, params = llm.engine, SamplingParams(max_tokens=1000, temperature=0, ignore_eos=True)
    requests = [engine.prepare(prompt, params) for prompt in random_prompts(llm, 8 + waiting, 4)]
    for request in requests:
        engine.add(request)
    start = time.perf_counter()
    for _ in range(500):
        engine.step()
    seconds = time.perf_counter() - start
    for request in requests:
        engine.abort(request.request_id)
    engine.step()
    return seconds


def _start_seconds(*command: str) -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(ROUNDS))


def main() -> None:
    """Measure what each feature costs, and print one line for each."""
    llm, uncached = (
        LLM(MODEL, backend="cpu"),
        LLM(MODEL, backend="cpu", enable_prefix_caching=False),
    )
    sampled = _decode_share(
        llm,
        temperature=1,
        top_p=0.9,
        repetition_penalty=1.1,
        presence_penalty=0.2,
        frequency_penalty=0.2,
        logprobs=5,
        entropy=True,
    )
    print(f"16 sequences with top-p, penalties, 5 logprobs and entropy: {sampled:.0%} of greedy")
    for engine in ("xgrammar", "guidance"):
        with LLM(MODEL, backend="cpu", guided_decoding_backend=engine) as guided:
            share = _decode_share(guided, guided_decoding=GuidedDecodingParams(json=SCHEMA))
        print(f"16 sequences under a JSON schema, with {engine}: {share:.0%} of plain")
    gain = _ratio(lambda: _continuation_seconds(uncached), lambda: _continuation_seconds(llm))
    print(f"Scoring 4 continuations of one context: {gain:.2f}x as fast with the prefix cache")
    print(f"Python's share of a 1-sequence decode step: {_python_share(llm):.1%}")

    tiny = {"num_hidden_layers": 1, "vocab_size": 64, "hidden_size": 72, "intermediate_size": 8}
    light = LLM(MODEL, backend="cpu", load_format="dummy", hf_overrides=tiny, max_num_seqs=8)
    growth = _ratio(lambda: _step_seconds(light, 20_000), lambda: _step_seconds(light, 10))
    print(f"A step of a tiny model with 20,000 requests waiting: {growth:.2f}x one with 10")
    help_ = _start_seconds(str(Path(sys.executable).with_name("fd-backends")), "--help")
    print(
        f"fd-backends --help: {help_:.2f} s; import fd_backends: "
        f"{_start_seconds(sys.executable, '-c', 'import fd_backends'):.2f} s"
    )


if __name__ == "__main__":
    main()
