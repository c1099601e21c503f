"""Printing a reply as it is written."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable

from fd_backends.cli.scores import own_scores, show_scores
from fd_backends.cli.terminal import report
from fd_backends.engine import LLM, RequestOutput
from fd_backends.support.safe_output import harmless


def follow(llm: LLM, stream: Iterable[RequestOutput], *, shown: bool) -> RequestOutput:
    """Join the stream's outputs, printing the text as it comes and then the rates."""
    start = first = time.perf_counter()
    result = None
    for delta in stream:
        if result is None:
            result, first = delta, time.perf_counter()
            if shown and delta.prompt_logprobs:
                show_scores(llm, delta.prompt_token_ids, own_scores(delta), stderr=True)
        else:
            result.add(delta)
        if shown:
            text = delta.outputs[0].text
            print(
                harmless(text) if sys.stdout.isatty() else text,
                end="\n" if delta.finished else "",
                flush=True,
            )
    assert result is not None
    if shown:
        prompt, reply = len(result.prompt_token_ids), len(result.outputs[0].token_ids)
        rate = (
            f" at {(reply - 1) / (time.perf_counter() - first):.1f} tokens/s" if reply > 1 else ""
        )
        cached = result.num_cached_tokens
        report(
            f"{llm.engine.options.backend} ({llm.engine.device_name}): "
            f"{prompt} prompt tokens{f' ({cached} cached)' * bool(cached)} "
            f"at {(prompt - cached) / (first - start):.0f} tokens/s, "
            f"{reply} new{rate}; finish_reason={result.outputs[0].finish_reason}"
        )
    return result
