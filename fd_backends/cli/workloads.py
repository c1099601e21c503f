"""The measured workloads, through the public API. Prompts are random, so none is cached."""

from __future__ import annotations

import contextlib
import random
import time
from typing import Any

from fd_backends.cli.scores import SCORE_ONLY
from fd_backends.contract import EngineError, InvalidRequestError
from fd_backends.engine import LLM, RequestOutput
from fd_backends.sampling import SamplingParams


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """Make prompts of random token ids, which the prefix cache is unlikely to hold."""
    return [random.choices(range(llm.engine.vocab_size), k=length) for _ in range(count)]


def _check(result: RequestOutput) -> None:
    if error := result.outputs[0].error:
        raise EngineError(error)


def decode_rate(
    llm: LLM,
    sequences: int,
    context: int,
    new_tokens: int,
    *,
    prompts: list[list[int]] | None = None,
    **sampling: Any,
) -> float:
    """Measure tokens per second over `new_tokens` steps in which every sequence decodes.

    `prompts` takes the place of random ones.
    """
    options = llm.engine.options
    assert options.max_num_seqs and options.max_num_batched_tokens
    # The first sequence decodes while the others are prefilled, and must still outlast the clock.
    lead = sequences * context // max(1, options.max_num_batched_tokens - sequences) + 2
    if sequences > min(
        options.max_num_seqs, options.max_num_batched_tokens
    ) or context + lead + new_tokens > (options.max_model_len or 0):
        raise InvalidRequestError(
            "bench",
            f"{sequences} sequences of {context + lead + new_tokens} tokens exceed the engine's "
            "limits",
        )
    params = SamplingParams(
        **{"temperature": 0, "ignore_eos": True, **sampling}, max_tokens=lead + new_tokens
    )
    started: set[str] = set()
    start, remaining = 0.0, sequences * new_tokens
    prompts = prompts or random_prompts(llm, sequences, context)
    with contextlib.closing(llm.stream(prompts, params)) as stream:
        for delta in stream:
            _check(delta)
            if len(started) < sequences:
                started.add(delta.request_id)
                start = time.perf_counter()
            elif (remaining := remaining - 1) == 0:
                break
        seconds = time.perf_counter() - start
    llm.generate([[0]], SamplingParams(max_tokens=1), use_tqdm=False)  # Ends any step in flight.
    if remaining:
        raise EngineError("the sequences did not all decode at once; the cache may be too small")
    return sequences * new_tokens / seconds


def prefill_rate(llm: LLM, length: int, *, scored: bool = False) -> float:
    """Measure prompt tokens per second, up to the first new token or the last score."""
    params = SCORE_ONLY if scored else SamplingParams(max_tokens=1, temperature=0)
    prompts = random_prompts(llm, 1, length)
    start = time.perf_counter()
    _check(llm.generate(prompts, params, use_tqdm=False)[0])
    return length / (time.perf_counter() - start)
