"""An engine on a backend with static shapes, under every kind of request."""

import numpy as np

from conformance_tests.engine.test_guided import SCHEMA
from conformance_tests.kit.models.tokenizer import TOKENIZER_SIZE
from conformance_tests.kit.scripts.lifecycle import check_replies, replies
from conformance_tests.kit.scripts.script import Seq
from conformance_tests.kit.shape_watch import ShapeWatch
from fd_backends import GuidedDecodingParams, SamplingParams
from fd_backends.contract import Feature
from fd_backends.sampling import RowProcessor


class OnlyTokenNine(RowProcessor):
    def process(self, sequence, logits):
        return np.where(np.arange(len(logits)) == 9, logits, -np.inf)


def serve_every_kind(subject, llm):
    listed = subject.capped("max_logprobs", 7)
    kinds = [
        {"logits_processors": [OnlyTokenNine()]},
        {"temperature": 0, "prompt_logprobs": listed},
        {"guided_decoding": GuidedDecodingParams(json=SCHEMA), "enable_thinking": False},
        {"top_k": 9, "top_p": 0.8, "min_p": 0.01, "logprobs": listed, "entropy": True},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "n": 3},
        {"logit_bias": dict.fromkeys(range(TOKENIZER_SIZE), 1.0), "prompt_logprobs": 0},
        {"logprobs": 1, "logprobs_mode": "processed_logprobs"},
    ] * 2
    prompts = [Seq(f"P{number}", 2 + number**2 % 90).tokens for number in range(len(kinds))]
    params = [SamplingParams(max_tokens=16 - n, seed=n, **kind) for n, kind in enumerate(kinds)]
    results = llm.generate(prompts, params)
    errors = {output.error for result in results for output in result.outputs}
    subject.judge.equal("the replies' errors", errors, {None})
    subject.judge.equal("the tokens that a hook left", {*results[0].outputs[0].token_ids}, {9})


def test_buckets(subject, judge):
    """After warm-up, no request meets a new shape, and nor does an update or waking up.

    Weights are arguments of the compiled model, so the replies follow an update.
    """
    watch = ShapeWatch(subject)
    subject, llm = watch.subject, watch.subject.llm()
    judge.scenario = "14 requests with hooks, grammars, filters, penalties, biases and logprobs"
    serve_every_kind(subject, llm)
    check_replies(subject, subject.model, replies(subject, llm))
    watch.check()
    if subject.declares(Feature.WEIGHT_UPDATE):
        judge.scenario += "; update the weights, sleep, wake up, and generate"
        retrained = subject.models[subject.model.recipe.retrained()]
        llm.update_weights(retrained.folder)
        llm.sleep()
        llm.wake_up()
        check_replies(subject, retrained, replies(subject, llm))
        watch.check()


def test_buckets_with_drafts(subject, judge):
    """Steps that verify drafts, and those of a draft model, meet no new shape either."""
    watch = ShapeWatch(subject)
    config = {"model": subject.model.folder, "adaptive": False, "num_speculative_tokens": 3}
    rows = max(1, subject.capped("max_num_seqs", 16) // 4)
    llm = watch.subject.llm(max_num_seqs=rows, speculative_config=config)
    judge.scenario = "14 requests of every kind, with three drafts in each step"
    serve_every_kind(watch.subject, llm)
    watch.check()
