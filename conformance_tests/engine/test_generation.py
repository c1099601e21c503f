import dataclasses

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import VOCAB_SIZE
from conformance_tests.kit.models.tokenizer import TOKENIZER_SIZE
from conformance_tests.kit.references import oracle
from conformance_tests.kit.references.replies import generate, own_logprobs, reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams
from fd_backends.sampling import Edits, Processor, RowProcessor
from fd_backends.sampling.uniform import uniforms

SCHEDULING = {
    "plain": {},
    "chunked": {"max_num_batched_tokens": 7},
    "preempted": {"num_blocks": 6, "enable_prefix_caching": False},
}


def prompt(name, length):
    return Seq(name, length - 1).tokens


@pytest.mark.parametrize("options", SCHEDULING.values(), ids=SCHEDULING)
def test_logprobs(subject, judge, options):
    """Prompt and output logprobs are the reference's, under chunking, caching and preemption."""
    n = subject.block_span
    if "num_blocks" in options:
        options = options | {"num_blocks": 6 * n // subject.block_size}
    llm, limit = subject.llm(**options), subject.limit(subject.model)
    prompts = [
        prompt("A", 2 * n - 2),
        prompt("A", 2 * n - 2)[: n + 4] + prompt("B", 5),
        prompt("C", 1),
        prompt("D", n + 1),
    ]
    params = SamplingParams(
        max_tokens=n + 8, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    for attempt in ("first", "second"):
        judge.scenario = (
            f"four prompts, two with one prefix, for the {attempt} time, with {options}"
        )
        for result in generate(judge, llm, prompts, params):
            tokens, output = result.prompt_token_ids, result.outputs[0]
            judge.equal("the first prompt logprob", result.prompt_logprobs[0], None)
            actual = own_logprobs(result.prompt_logprobs[1:], tokens[1:]) + own_logprobs(
                output.logprobs, output.token_ids
            )
            judge.close(
                "the logprobs",
                actual,
                reference_logprobs(subject.model, tokens + output.token_ids),
                limit,
            )
    judge.equal(
        "whether any was preempted", llm.engine.stats().num_preemptions > 0, "num_blocks" in options
    )


def test_many_requests(subject, judge):
    """300 requests at once each get their own tokens, also where steps overlap."""
    count = subject.max_sequences(300)
    llm = subject.llm(
        max_num_seqs=count,
        max_num_batched_tokens=subject.capped("max_num_batched_tokens", 1024),
        num_blocks=min(count * -(-8 // subject.block_size), subject.num_blocks),
        enforce_eager=True,
    )
    judge.scenario = f"{count} requests of 3 tokens, which decode 4 more"
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
    prompts = [prompt(f"T{number % 13}", 3) for number in range(count)]
    for number, result in enumerate(generate(judge, llm, prompts, params)):
        [output] = result.outputs
        judge.close(
            f"the logprobs of request {number}",
            own_logprobs(output.logprobs, output.token_ids),
            reference_logprobs(subject.model, result.prompt_token_ids + output.token_ids)[2:],
            subject.limit(subject.model),
        )


def test_seeds(subject, judge):
    """A draw depends on the seed, the sample and the position, through the engine's u alone."""
    seeds, size = [0, 1, 2**32 + 1, 2**64 - 1], TOKENIZER_SIZE
    asked = {"logprobs": -1}
    if (listed := subject.capped("max_logprobs", VOCAB_SIZE)) < VOCAB_SIZE:  # Draw among those.
        asked = {"top_k": listed, "logprobs": listed, "logprobs_mode": "processed_logprobs"}
    params = [
        SamplingParams(n=2, max_tokens=10, seed=seed, ignore_eos=True, **asked) for seed in seeds
    ]
    judge.scenario = f"seeds {seeds} with n=2, beside an unseeded request"
    results = generate(judge, subject.llm(), [prompt("A", 9)] * 5, [*params, SamplingParams()])
    for seed, result in zip(seeds, results, strict=False):
        for output in result.outputs:
            for position, (token, entry) in enumerate(
                zip(output.token_ids, output.logprobs, strict=True)
            ):
                [uniform] = uniforms([seed], [output.index], [position])
                row = np.array([entry[n].logprob if n in entry else -np.inf for n in range(size)])
                oracle.check_draw(
                    judge,
                    f"seed {seed}, sample {output.index}, token {position}",
                    token,
                    row,
                    uniform,
                )


def test_penalties(subject, judge):
    """Each penalty counts the newest token, once, and only repetition counts the prompt."""
    tokens = prompt("A", 12)
    params = SamplingParams(
        max_tokens=12,
        temperature=1,
        seed=3,
        ignore_eos=True,
        logit_bias={tokens[0]: 40, 9: 20},
        logprobs=(listed := subject.capped("max_logprobs", TOKENIZER_SIZE)),
        repetition_penalty=2,
        presence_penalty=0.5,
        frequency_penalty=1.5,
        logprobs_mode="processed_logits",
    )
    judge.scenario = "all three penalties, with a bias that makes one token repeat"
    output = generate(judge, subject.llm(), [tokens], params)[0].outputs[0]
    logits = subject.model.logits(tokens + output.token_ids)[len(tokens) - 1 :, :TOKENIZER_SIZE]
    for position, entry in enumerate(output.logprobs):
        x, seen = logits[position].copy(), output.token_ids[:position]
        for token in {*tokens, *seen}:
            x[token] = (
                (x[token] / 2 if x[token] > 0 else x[token] * 2)
                - 0.5 * (token in seen)
                - 1.5 * seen.count(token)
            )
        x[[tokens[0], 9]] += [40, 20]
        judge.require(len(ids := sorted(entry)) >= listed, "the listed tokens", listed, len(ids))
        judge.close(
            f"the logits of token {position}",
            [entry[id_].logprob for id_ in ids],
            x[ids],
            2 * subject.limit(subject.model),
        )


class Counting(Processor):
    def edits(self, sequence):
        wanted = 10 + len(sequence.output_token_ids)
        return Edits(bias={wanted: 100, 5: 200}, ban=[5], allow=[5, wanted, 99])


class Contrary(RowProcessor):
    def process(self, sequence, logits):
        return -logits


class Broken(Processor):
    def edits(self, sequence):
        raise RuntimeError("on purpose")


def test_hooks(subject, judge):
    """Sparse hooks, row hooks and observers run unchanged, and one that raises fails alone."""
    tokens, limit = prompt("A", 9), subject.limit(subject.model)
    base = SamplingParams(
        max_tokens=6, temperature=0, ignore_eos=True, observers=["entropy_summary"]
    )
    params = [
        dataclasses.replace(base, logits_processors=hooks)
        for hooks in ([Broken()], [Counting()], [], [Contrary()])
    ]
    judge.scenario = "a broken hook, a sparse one, none, and one that negates its row, in one batch"
    broken, counting, plain, contrary = (
        result.outputs[0] for result in subject.llm().generate([tokens] * 4, params)
    )
    judge.equal("the broken hook's finish_reason", broken.finish_reason, "error")
    judge.equal("the sparse hook's tokens", counting.token_ids, list(range(10, 16)))
    for name, output, sign in (("plain", plain, 1), ("negated", contrary, -1)):
        judge.equal(f"the {name} reply's length", len(output.token_ids), 6)
        logits = subject.model.logits(tokens + output.token_ids)[8:-1]
        best = (sign * logits[:, :TOKENIZER_SIZE]).max(axis=1)
        judge.close(
            f"the logits of the {name} tokens",
            sign * logits[range(6), output.token_ids],
            best,
            2 * limit,
        )
        judge.close(
            f"the {name} mean entropy",
            output.observations["entropy_summary"]["mean"],
            oracle.entropy(logits).mean(),
            limit,
        )


def test_observers_change_nothing(subject, judge):
    """Entropy, logprobs and observers, on a request or its neighbour, change no bit."""
    quiet = SamplingParams(
        max_tokens=12, temperature=0.9, top_p=0.9, seed=5, ignore_eos=True, logprobs=0
    )
    loud = dataclasses.replace(
        quiet, entropy=True, logprobs=7, prompt_logprobs=2, observers=["entropy_summary"]
    )
    llm, runs = subject.llm(enable_prefix_caching=False), []
    for params in ([quiet, quiet], [quiet, loud], [loud, loud]):
        results = generate(judge, llm, [prompt("A", 20), prompt("B", 7)], params)
        runs.append(
            [
                [
                    *r.outputs[0].token_ids,
                    *own_logprobs(r.outputs[0].logprobs, r.outputs[0].token_ids),
                ]
                for r in results
            ]
        )
    for run, who in zip(runs[1:], ("the second", "both"), strict=True):
        judge.scenario = f"two sampled requests, of which {who} observe everything"
        judge.same_bits("the tokens and logprobs", run, runs[0])


def test_rescoring(subject, judge):
    """Scoring 300 generated tokens gives what decoding gave: the same bits, if invariant."""
    invariant = subject.ask_for_invariance()
    llm, tokens = subject.llm(enable_prefix_caching=False), prompt("A", 5)
    judge.scenario = "generate 300 tokens, then score them as a prompt"
    output = generate(
        judge, llm, [tokens], SamplingParams(max_tokens=300, seed=1, ignore_eos=True, logprobs=0)
    )[0].outputs[0]
    [scored] = llm.generate(
        [tokens + output.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=0)
    )
    decoded, rescored = (
        own_logprobs(output.logprobs, output.token_ids),
        own_logprobs(scored.prompt_logprobs[5:], output.token_ids),
    )
    for name, values in (("decoded", decoded), ("re-scored", rescored)):
        judge.close(
            f"the {name} logprobs",
            values,
            reference_logprobs(subject.model, tokens + output.token_ids)[4:],
            subject.limit(subject.model),
        )
    if invariant:
        judge.same_bits("the re-scored logprobs", rescored, decoded)
