"""Speculative decoding, whose steps sample several rows of one sequence and then drop some."""

import numpy as np
import pytest

from conformance_tests.kit.models.tokenizer import TOKENIZER, TOKENIZER_SIZE
from conformance_tests.kit.references import oracle
from conformance_tests.kit.references.replies import generate, own_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import GuidedDecodingParams, SamplingParams

LETTERS = "qrs"
LETTER_IDS = [TOKENIZER.token_to_id(letter) for letter in LETTERS]
FREQUENCY_PENALTY = 0.5


def speculating(subject, **config):
    if subject.capped("max_num_seqs", 8) < 8:
        pytest.skip("the backend states a max_num_seqs that leaves no rows for drafts")
    usual = {"adaptive": False, "num_speculative_tokens": 3}
    return subject.llm(max_num_seqs=2, speculative_config=usual | config)


def prompts_for(subject):
    """The first reply crosses into a new block, inside a draft."""
    return [Seq("A", subject.block_span - 4).tokens, [*LETTER_IDS, *LETTER_IDS[::-1], 7]]


def reference_rows(subject, result):
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    return subject.model.logits(tokens)[len(result.prompt_token_ids) - 1 : -1]


@pytest.mark.parametrize("drafts", ["right", "wrong"])
def test_speculation_with_a_draft_model(subject, judge, drafts):
    """Beside a second runner, accepted rows have the reference's logprobs and entropy.

    The slots of rejected rows are written again, and what they held is never read.
    """
    drafter = subject.model if drafts == "right" else subject.models[subject.recipe.retrained()]
    llm = speculating(subject, model=drafter.folder)
    params = SamplingParams(max_tokens=7, temperature=0, ignore_eos=True, logprobs=0, entropy=True)
    judge.scenario = f"two greedy requests, with three mostly {drafts} drafts in each step"
    for result in generate(judge, llm, prompts_for(subject), params):
        [output], limit = result.outputs, subject.limit(subject.model)
        expected = oracle.log_softmax(reference_rows(subject, result))
        drawn = expected[range(len(expected)), output.token_ids]
        judge.close("the logprobs", own_logprobs(output.logprobs, output.token_ids), drawn, limit)
        judge.close("the best logprobs", drawn, expected[:, :TOKENIZER_SIZE].max(1), 2 * limit)
        judge.close("the entropies", output.entropy, oracle.entropy(expected), limit)
    stats = llm.engine.stats()
    share = stats.num_accepted_tokens / stats.num_drafted_tokens
    judge.require((share > 0.3) == (drafts == "right"), "the share accepted", drafts, share)


def test_speculation_edits_each_row_by_itself(subject, judge):
    """Each drafted row is sampled with its own penalties and its own grammar mask."""
    llm = speculating(subject, model=subject.model.folder)
    params = SamplingParams(
        max_tokens=9,
        seed=1,
        frequency_penalty=FREQUENCY_PENALTY,
        guided_decoding=GuidedDecodingParams(regex="([qr][rs]){20}"),
        enable_thinking=False,  # Or the first token might open the thinking instead.
        logprobs=0,
        logprobs_mode="processed_logprobs",
    )
    judge.scenario = "two requests under a pattern and a frequency penalty, drafted by their model"
    for _ in range(3):  # On a busy machine, a slow mask may stop a sequence's drafts.
        check_edited_rows(subject, judge, generate(judge, llm, prompts_for(subject), params))
        if llm.engine.stats().num_drafted_tokens:
            return
    pytest.skip("nothing was drafted, because this machine made the grammar's masks too slowly")


def check_edited_rows(subject, judge, results):
    for result in results:
        [output], expected = result.outputs, []
        for position, logits in enumerate(reference_rows(subject, result)):
            allowed, token = LETTER_IDS[position % 2 :][:2], output.token_ids[position]
            judge.require(token in allowed, f"token {position}", f"one of {allowed}", token)
            counts = np.array([output.token_ids[:position].count(id_) for id_ in allowed])
            edited = oracle.log_softmax(logits[allowed] - FREQUENCY_PENALTY * counts)
            expected.append(edited[allowed.index(token)])
        limit = 2 * subject.limit(subject.model)
        judge.close(
            "the processed logprobs",
            own_logprobs(output.logprobs, output.token_ids),
            expected,
            limit,
        )


def test_speculation_changes_no_bit(subject, judge):
    """On a batch-invariant backend, a sampled reply is the same with n-gram drafts as without."""
    subject.require_invariance()
    params = SamplingParams(
        max_tokens=14,
        seed=2,
        temperature=1.5,
        logit_bias=dict.fromkeys(LETTER_IDS[:2], 50),
        logprobs=2,
        entropy=True,
    )
    llm, prompts = speculating(subject, method="ngram", min_ngram_size=1), prompts_for(subject)
    judge.scenario = (
        "two sampled replies of two letters, so that about half of all drafts are right"
    )
    actual, expected = (generate(judge, one, prompts, params) for one in (llm, subject.llm()))
    for result, plain in zip(actual, expected, strict=True):
        judge.equal("the tokens", result.outputs[0].token_ids, plain.outputs[0].token_ids)
        judge.equal("the results", result.outputs, plain.outputs)
    stats = llm.engine.stats()
    counts = stats.num_accepted_tokens, stats.num_drafted_tokens
    judge.require(0 < counts[0] < counts[1], "the accepted and all drafts", "some of each", counts)
