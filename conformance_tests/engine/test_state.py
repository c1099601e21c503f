"""A model with recurrent state, through the prefix cache, preemption and drafts."""

import dataclasses

import pytest

from conformance_tests.engine.test_guided import check_six_kinds
from conformance_tests.engine.test_speculation import speculating
from conformance_tests.kit.models.recipes import POISON
from conformance_tests.kit.models.recurrent import with_state
from conformance_tests.kit.references.replies import generate, own_logprobs, reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams

PARAMS = SamplingParams(max_tokens=4, seed=1, ignore_eos=True, logprobs=0)


def check_reply(subject, model, result):
    for output in result.outputs:
        subject.judge.equal("a reply's error", output.error, None)
        tokens, first = result.prompt_token_ids + output.token_ids, len(result.prompt_token_ids)
        expected = reference_logprobs(model, tokens)[first - 1 :]
        actual = own_logprobs(output.logprobs, output.token_ids)
        subject.judge.close("the logprobs", actual, expected, subject.limit(model))


def check_reuse(subject, result, shared):
    least, cached = shared - 2 * subject.block_size, result.num_cached_tokens
    subject.judge.require(cached >= least, "num_cached_tokens", f"at least {least}", cached)


def test_prefix_cache_with_state(subject, judge):
    """A repeated prompt, its samples and a chat's next turn go on from the right snapshot."""
    subject = with_state(subject)
    llm, history = subject.llm(), Seq("A", 2 * subject.block_span + 2).tokens
    first, again = [*history, 7], dataclasses.replace(PARAMS, n=2, seed=2)
    for judge.scenario, prompt, params, shared in (
        ("a first prompt", first, PARAMS, 0),
        ("two samples of the same prompt", first, again, len(first)),
        ("a next turn, without the last token", history + Seq("B", 6).tokens, PARAMS, len(history)),
    ):
        [result] = llm.generate([prompt], params)
        check_reply(subject, subject.model, result)
        check_reuse(subject, result, shared)


def test_preemption_with_state(subject, judge):
    """A preempted sequence goes on rightly, in slots that others have filled, some with NaN."""
    subject, size = with_state(subject), subject.block_size
    model, rows = subject.poisoned_model, subject.max_sequences(2)
    n, fewest = subject.block_span, 3 * rows + 2
    llm = subject.llm(model, num_blocks=2 * n // size, max_num_seqs=rows, num_state_slots=fewest)
    judge.scenario = f"two replies that outgrow a cache of {2 * n} tokens, after prompts of NaN"
    llm.generate([[POISON] * 2] * 2, PARAMS)
    for result in llm.generate([Seq(name, n - 2).tokens for name in "AB"], PARAMS):
        check_reply(subject, model, result)
    if rows > 1:
        judge.require(llm.engine.stats().num_preemptions, "the preemptions", "some", 0)


@pytest.mark.parametrize("drafts", ["right", "wrong"])
def test_speculation_with_state(subject, judge, drafts):
    """Rejected drafts leave no trace in either model's state, nor in a snapshot of the reply."""
    subject = with_state(subject)
    drafter = subject.model if drafts == "right" else subject.models[subject.recipe.retrained()]
    llm, prompt = speculating(subject, model=drafter.folder), Seq("A", 2 * subject.block_span - 5)
    params = dataclasses.replace(PARAMS, max_tokens=8, temperature=0)
    judge.scenario = f"a reply that passes a block's end, with three mostly {drafts} drafts a step"
    [result] = generate(judge, llm, [prompt.tokens], params)
    check_reply(subject, subject.model, result)
    stats = llm.engine.stats()
    share = stats.num_accepted_tokens / stats.num_drafted_tokens
    judge.require((share > 0.3) == (drafts == "right"), "the share accepted", drafts, share)
    judge.scenario += "; then a prompt that goes on from that reply"
    [later] = generate(judge, llm, [prompt.tokens + result.outputs[0].token_ids], PARAMS)
    check_reply(subject, subject.model, later)
    check_reuse(subject, later, len(later.prompt_token_ids))


@pytest.mark.size
def test_guidance_with_state(subject, judge):
    """Guided replies, each of which alternates between two slots, end validly beside plain ones."""
    subject = with_state(subject)
    check_six_kinds(subject, judge, subject.model)
