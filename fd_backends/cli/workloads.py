"""The measured workloads, through the public API. Prompts are random, so none is cached."""

from __future__ import annotations

import random
import time
from typing import Any

from fd_backends.contract import EngineError, InvalidRequestError
from fd_backends.engine import LLM
from fd_backends.sampling import SamplingParams


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    return [random.choices(range(llm.engine.vocab_size), k=length) for _ in range(count)]


def decode_rate(llm: LLM, sequences: int, context: int, new_tokens: int, **sampling: Any) -> float:
    """Tokens per second, from the moment that every sequence has its first token."""
    options = llm.engine.options
    if sequences > options.max_num_seqs or context + new_tokens >= (options.max_model_len or 0):
        raise InvalidRequestError(
            "bench",
            f"{sequences} sequences of {context + new_tokens + 1} tokens exceed max_num_seqs or "
            "max_model_len",
        )
    params = SamplingParams(
        **{"temperature": 0, "ignore_eos": True, **sampling}, max_tokens=new_tokens + 1
    )
    started: set[str] = set()
    start, count = 0.0, 0
    for news in llm.stream(random_prompts(llm, sequences, context), params):
        if news.outputs[0].error:
            raise EngineError(news.outputs[0].error)
        if len(started) < sequences:
            started.add(news.request_id)
            start = time.perf_counter()
        else:
            count += len(news.outputs[0].token_ids)
    return count / (time.perf_counter() - start)


def prefill_rate(llm: LLM, length: int, *, scored: bool = False) -> float:
    """Prompt tokens per second, up to the first new token or, if `scored`, the last score."""
    params = (
        SamplingParams(max_tokens=0, prompt_logprobs=0)
        if scored
        else SamplingParams(max_tokens=1, temperature=0)
    )
    prompts = random_prompts(llm, 1, length)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return length / (time.perf_counter() - start)
