"""Comparing an engine's logprobs with those of transformers."""

import pytest
import torch

from conformance_tests.kit.references.replies import own_logprobs, reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams


def tokens_and_logprobs(result):
    """The tokens of a prompt and its reply, and the logprob of each but the first."""
    [output] = result.outputs
    tokens = result.prompt_token_ids + output.token_ids
    return tokens, own_logprobs(result.prompt_logprobs[1:] + output.logprobs, tokens[1:])


@torch.no_grad()
def scored_by_transformers(reference, tokens):
    """The logprob that a transformers model gives each token but the first."""
    rows = reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    return rows[range(len(rows)), tokens[1:]].numpy()


def assert_matches_transformers(llm, model):
    """Prefill 40 tokens, and then decode."""
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    tokens, actual = tokens_and_logprobs(*llm.generate([Seq("A", 39).tokens], params))
    assert len(tokens) == 40 + 6
    assert actual == pytest.approx(reference_logprobs(model, tokens), abs=2e-4)
