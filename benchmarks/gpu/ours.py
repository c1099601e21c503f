"""The `gpu` backend's figures, and the chip's ceilings."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import torch
import triton.testing

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import LLAMA_8B, QWEN_06B, VARIANTS, report
from fd_backends import LLM, RequestOutput, SamplingParams
from fd_backends.cli.workloads import decode_rate, prefill_rate

ROUNDS: Final = 3
_BLOCKS: Final = 13_000  # Enough for the whole batch, and two engines then fit beside the peer.


def _best_seconds(run: Callable[[], object]) -> float:
    return float(triton.testing.do_bench(run, warmup=10, rep=30, return_mode="min")) / 1000


def ceilings() -> None:
    """Bandwidth is the better of a sum and a copy, which counts its reads and its writes."""
    source, target = (torch.randn(1 << 30, device="cuda") for _ in range(2))
    seconds = min(_best_seconds(source.sum), _best_seconds(lambda: target.copy_(source)) / 2)
    report("bytes_per_second", source.nbytes / seconds)
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    report("flops_per_second", 2 * 8192**3 / _best_seconds(lambda: a @ b.T))


def _median(measure: Callable[[], float]) -> float:
    return statistics.median([measure() for _ in range(6)][1:])


def large_model(folder: Path) -> None:
    with LLM(workloads.write_model(folder, LLAMA_8B), backend="gpu", load_format="dummy") as llm:
        context, new_tokens = workloads.CONTEXT, workloads.NEW_TOKENS
        report("decode", _median(lambda: decode_rate(llm, 1, context, new_tokens)))
        report("prefill", _median(lambda: prefill_rate(llm, workloads.PREFILL)))


def run_batch(
    llm: LLM, requests: list[tuple[list[int], int]], **sampling: Any
) -> tuple[float, list[RequestOutput]]:
    """Output tokens per second, from the call to its return."""
    params = [
        SamplingParams(
            max_tokens=length, temperature=workloads.TEMPERATURE, ignore_eos=True, **sampling
        )
        for _, length in requests
    ]
    start = time.perf_counter()
    results = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    outputs = [result.outputs[0] for result in results]
    if ended := [output for output in outputs if output.finish_reason != "length"]:
        raise RuntimeError(f"a request ended early: {ended[0].finish_reason}, {ended[0].error}")
    if llm.engine.stats().num_preemptions:
        raise RuntimeError("the cache is too small for the batch")
    return sum(len(output.token_ids) for output in outputs) / seconds, results


def _is_batch_invariant(llm: LLM) -> bool:
    """Whether long replies, decoded in a crowd, have the logprobs of scoring each text alone."""
    for result in run_batch(llm, workloads.batch_requests(-99)[:48], logprobs=0)[1][:8]:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        [scored] = llm.generate([prompt + output.token_ids], params, use_tqdm=False)
        if (scored.prompt_logprobs or [])[len(prompt) :] != output.logprobs:
            return False
    return True


def small_model(folder: Path, rounds: int = ROUNDS) -> None:
    workloads.write_model(folder, QWEN_06B, tokenizer=True)
    usual: dict[str, Any] = {"backend": "gpu", "load_format": "dummy", "num_blocks": _BLOCKS}
    with LLM(folder, **usual) as llm, LLM(folder, deterministic=True, **usual) as exact:
        contenders = {name: (llm, asked) for name, asked in VARIANTS.items()}
        contenders["deterministic"] = exact, {}
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for number, name in enumerate([*contenders] * (rounds + 1)):
            requests = workloads.batch_requests(number)
            if number < len(contenders):  # To warm up.
                requests = [(prompt, 16) for prompt, _ in requests]
            engine, asked = contenders[name]
            rates[name].append(run_batch(engine, requests, **asked)[0])
            if measured := rates[name][1:]:
                report(f"batch_{name}", statistics.median(measured))
        report("batch_rounds", {name: [*map(round, all_[1:])] for name, all_ in rates.items()})
        report("batch_invariant", _is_batch_invariant(exact))


if __name__ == "__main__":
    ceilings()
    large_model(Path(sys.argv[1]) / "large")
    small_model(Path(sys.argv[1]) / "small")
