"""An engine's replies, and the logprobs that the reference gives their tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models.checkpoints import Doubles, Model
from conformance_tests.kit.references import oracle
from fd_backends import LLM, RequestOutput


def generate(judge: Judge, llm: LLM, prompts: Any, params: Any) -> list[RequestOutput]:
    """Generate, and fail the check if a reply ends with an error."""
    results = llm.generate(prompts, params)
    for result in results:
        for output in result.outputs:
            judge.equal("a reply's error", output.error, None)
    return results


def own_logprobs(entries: Sequence[Any], tokens: Sequence[int]) -> list[float]:
    """Each token's logprob, from the entry of `logprobs` or `prompt_logprobs` at its position."""
    return [entry[token].logprob for token, entry in zip(tokens, entries, strict=True)]


def reference_logprobs(model: Model, tokens: Sequence[int]) -> Doubles:
    """The reference's logprob of each token but the first."""
    return oracle.log_softmax(model.logits(tokens))[range(len(tokens) - 1), tokens[1:]]
