"""Requests that between them use every op and every part of sampling."""

import numpy as np

from conformance_tests.kit.references.replies import reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import GuidedDecodingParams, SamplingParams
from fd_backends.sampling import RowProcessor
from tests.models.comparing import tokens_and_logprobs


class Reverse(RowProcessor):
    def process(self, sequence, logits):
        return logits[::-1].copy()


def params(**asked):
    return SamplingParams(**{"max_tokens": 4, "seed": 1, "ignore_eos": True} | asked)


WITHOUT_ROW_HOOKS = [
    params(temperature=0, logprobs=3, prompt_logprobs=2, entropy=True),
    params(top_k=200, top_p=0.9, min_p=0.01, logprobs=200, logprobs_mode="processed_logprobs"),
    params(top_k=5, repetition_penalty=1.2, presence_penalty=0.5, logit_bias={7: 2}),
    params(temperature=0.5, logprobs=0, logprobs_mode="temperature_logprobs", top_p=0.5),
    params(guided_decoding=GuidedDecodingParams(regex="[a-z]{9}")),
]
EVERYTHING = [*WITHOUT_ROW_HOOKS, params(logits_processors=[Reverse()])]


def prompts(count):
    return [Seq(f"P{number}", 9 + 13 * number).tokens for number in range(count)]


def error_of(llm, model, lengths=(22, 35), tokens=4):
    """How far the logprobs of some prompts and their replies lie from the reference's."""
    asked, worst = params(temperature=0, logprobs=0, prompt_logprobs=0, max_tokens=tokens), 0
    given = [Seq(f"P{number}", length).tokens for number, length in enumerate(lengths, 1)]
    for result in llm.generate(given, asked):
        tokens, actual = tokens_and_logprobs(result)
        worst = np.maximum(worst, np.abs(actual - reference_logprobs(model, tokens)).max())
    return worst
