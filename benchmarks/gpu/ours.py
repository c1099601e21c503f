"""The `gpu` backend's figures, and the chip's ceilings."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import torch

from benchmarks.gpu import workloads
from benchmarks.gpu.results import Results
from benchmarks.gpu.timing import best_seconds
from benchmarks.gpu.workloads import VARIANTS, Workload
from fd_backends import LLM, RequestOutput, SamplingParams
from fd_backends.cli.workloads import decode_rate, prefill_rate

_BLOCKS_PER_REQUEST: Final = 51  # Enough for the whole batch, and two engines then fit in 80 GB.
_WARM_UP_TOKENS: Final = 16


def ceilings(work: Workload, scratch: Path, results: Results) -> None:
    """Measure the GPU's bandwidth and FLOP/s.

    Bandwidth is the better of a sum and a copy, which counts its reads and its writes.
    """
    side = work.prefill
    source, target = (torch.randn(16 * side**2, device=work.device) for _ in range(2))
    summing, copying = (
        best_seconds(work, run) for run in (source.sum, lambda: target.copy_(source))
    )
    results.add("bytes_per_second", source.nbytes / min(summing, copying / 2))
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=work.device)
    results.add("flops_per_second", 2 * side**3 / best_seconds(work, lambda: a @ b.T))


def _engine(work: Workload, folder: Path, **options: Any) -> LLM:
    if work.emulated:  # Each larger batch would be one more graph for the interpreter to run.
        options["max_num_seqs"] = work.requests
    usual: dict[str, Any] = {"backend": "gpu", "dtype": work.dtype, "load_format": "dummy"}
    return LLM(folder, emulate=work.emulated, **usual, **options)


def _batch_engine(work: Workload, folder: Path, **options: Any) -> LLM:
    return _engine(work, folder, num_blocks=_BLOCKS_PER_REQUEST * work.requests, **options)


def _median(work: Workload, measure: Callable[[], float]) -> float:
    return statistics.median([measure() for _ in range(2 * work.rounds)][1:])


def run_batch(
    llm: LLM, requests: list[tuple[list[int], int]], **sampling: Any
) -> tuple[float, list[RequestOutput]]:
    """Generate for a batch, and return its output tokens per second and its results.

    The time runs from the call to its return.
    """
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


def _measure_batches(
    work: Workload, contenders: dict[str, tuple[LLM, dict[str, Any]]], results: Results
) -> None:
    """The contenders take turns. Each warms up only just before it is first measured."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for number, name in enumerate([*contenders] * work.rounds):
        engine, asked = contenders[name]
        if not rates[name]:
            requests = work.batch_requests(1000 + number)
            run_batch(engine, [(ids, min(n, _WARM_UP_TOKENS)) for ids, n in requests], **asked)
        rates[name].append(run_batch(engine, work.batch_requests(number), **asked)[0])
        results.add(f"batch_{name}", statistics.median(rates[name]))
        results.add(f"batch_{name}_rounds", [*map(round, rates[name])])


def _one_sequence(
    work: Workload, folder: Path, results: Results, prefix: str = "", **options: Any
) -> None:
    with _engine(work, folder, **options) as llm:
        decode = _median(work, lambda: decode_rate(llm, 1, work.context, work.new_tokens))
        results.add(f"{prefix}decode", decode)
        results.add(f"{prefix}prefill", _median(work, lambda: prefill_rate(llm, work.prefill)))


def experts(work: Workload, scratch: Path, results: Results) -> None:
    """Measure one sequence of the model with experts, whose weights take 61 GB."""
    _one_sequence(work, workloads.write_model(scratch, work.sparse), results, "moe_")


def recurrent(work: Workload, scratch: Path, results: Results) -> None:
    """Measure one sequence of the model with gated delta nets, whose weights take 69 GB."""
    folder = workloads.write_model(scratch, work.recurrent)
    room = {"max_num_seqs": 8, "max_model_len": 2 * work.prefill}  # Little of 80 GB is left.
    _one_sequence(work, folder, results, "recurrent_", **room)


def quantized(work: Workload, scratch: Path, results: Results) -> None:
    """Measure one sequence of the large model in 16, 8 and 4 bits.

    This stage may run on another day than `plain`, so it measures its own baseline.
    """
    folder = workloads.write_model(scratch, work.large)
    for mode in (None, "wint8", "wint4"):
        with _engine(work, folder, quantization=mode) as llm:
            measure = functools.partial(decode_rate, llm, 1, work.context, work.new_tokens)
            results.add(f"decode_{mode or 'baseline'}", _median(work, measure))


def plain(work: Workload, scratch: Path, results: Results) -> None:
    """Measure one sequence of the large model, and then a batch of the small one."""
    _one_sequence(work, workloads.write_model(scratch / "large", work.large), results)
    small = workloads.write_model(scratch / "small", work.small, tokenizer=True)
    with _batch_engine(work, small) as llm:
        _measure_batches(work, {"plain": (llm, VARIANTS["plain"])}, results)


def _is_batch_invariant(work: Workload, llm: LLM) -> bool:
    """Whether long replies, decoded in a crowd, have the logprobs of scoring each text alone."""
    for result in run_batch(llm, work.batch_requests(-99)[:48], logprobs=0)[1][:8]:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        [scored] = llm.generate([prompt + output.token_ids], params, use_tqdm=False)
        if (scored.prompt_logprobs or [])[len(prompt) :] != output.logprobs:
            return False
    return True


def variants(work: Workload, scratch: Path, results: Results) -> None:
    """Measure what each feature costs in the batch.

    This stage may run on another day than `plain`, so it measures its own baseline in its turns.
    """
    folder = workloads.write_model(scratch, work.small, tokenizer=True)
    with (
        _batch_engine(work, folder) as llm,
        _batch_engine(work, folder, deterministic=True) as exact,
    ):
        contenders = {
            "baseline" if name == "plain" else name: (llm, asked)
            for name, asked in VARIANTS.items()
        }
        _measure_batches(work, contenders | {"deterministic": (exact, {})}, results)
        results.add("batch_invariant", invariant := _is_batch_invariant(work, exact))
    if not invariant:
        raise RuntimeError("with deterministic=True, scoring a reply changed its logprobs")
