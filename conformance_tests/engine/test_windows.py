import pytest

from conformance_tests.kit.models.recipes import POISON
from conformance_tests.kit.references.replies import own_logprobs, reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams

NEW_TOKENS = 6


@pytest.mark.parametrize("family", ["mistral", "qwen2"], ids=["all-layers", "some-layers"])
def test_freed_windows(subject, judge, family):
    """Results stay right when blocks behind a window are freed, and others fill them with NaN."""
    recipe, n = subject.family(family), subject.block_span
    if recipe.architecture not in subject.architectures:
        pytest.skip(f"the backend does not run {recipe.architecture}")
    model = subject.models[recipe.with_poison()]
    llm = subject.llm(
        model,
        num_blocks=4 * n // subject.block_size,
        max_num_seqs=subject.max_sequences(2),
        max_num_batched_tokens=subject.capped("max_num_batched_tokens", n + 7),
    )
    # It is longer than the cache if the runner reports its windows, and decodes into a new block.
    length = min(5 * n - 2, llm.engine.max_sequence_length - NEW_TOKENS)
    prompts = [[POISON] * (3 * n), Seq("A", length - 1).tokens, [POISON] * n]
    params = SamplingParams(
        max_tokens=NEW_TOKENS, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    judge.scenario = f"model {model.name}; {length} prompt tokens in a cache of {4 * n}"
    result = llm.generate(prompts, [SamplingParams(), params, SamplingParams()])[1]
    output = result.outputs[0]
    judge.equal("the reply's error", output.error, None)
    tokens, entries = prompts[1] + output.token_ids, result.prompt_logprobs[1:] + output.logprobs
    actual, expected = own_logprobs(entries, tokens[1:]), reference_logprobs(model, tokens)
    judge.close("the logprobs", actual, expected, subject.limit(model))
