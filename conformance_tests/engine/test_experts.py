"""Models with experts, through the engine."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from conformance_tests.kit.models.recipes import MOE_RECIPES
from conformance_tests.kit.references.replies import own_logprobs, reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import InvalidRequestError, SamplingParams
from fd_backends.contract import Feature

ASKED = {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def test_routed_experts(subject, judge):
    """`routed_experts` holds the reference's choices, also for cached and long contexts."""
    model = subject.model_of(subject.sparse_family(*MOE_RECIPES))
    llm, shared = subject.llm(model, max_num_batched_tokens=24), 2 * subject.block_span
    prompts = [Seq("A", shared + 3).tokens, Seq("A", shared + 3).tokens[:shared], [5, 6, 7]]
    judge.scenario = "one prompt without asking; then asking for it, for its prefix and for another"
    llm.generate(prompts[:1], SamplingParams(**ASKED))
    try:
        results = llm.generate(prompts, SamplingParams(**ASKED, return_routed_experts=True))
    except InvalidRequestError:
        pytest.skip("the runner does not report its routing in `ModelInfo.experts`")
    judge.equal("num_cached_tokens", results[0].num_cached_tokens, shared)
    # It passes 128 tokens as it decodes, and there a backend may change to another graph.
    long = Seq("B", min(126, llm.engine.max_sequence_length - ASKED["max_tokens"])).tokens
    judge.scenario += f"; then for a prompt of {len(long)} tokens"
    results += llm.generate([long], SamplingParams(**ASKED, return_routed_experts=True))
    for result in results:
        [output], start = result.outputs, len(result.prompt_token_ids) - 1
        judge.equal("a reply's error", output.error, None)
        tokens = result.prompt_token_ids + output.token_ids
        routing = model.routing(tokens[:-1])
        clear, is_sparse = routing.clear_rows(subject.precision[0]), np.isfinite(routing.margins[0])
        actual = np.sort(output.routed_experts)[:, is_sparse]
        judge.equal("the shape of routed_experts' sparse layers", actual.shape, routing.ids.shape)
        judge.equal("the routed_experts, sorted", actual[clear], routing.ids[clear])
        own = own_logprobs(output.logprobs, output.token_ids)
        expected = reference_logprobs(model, tokens)
        clear = clear[start:]
        judge.close(
            "the logprobs", np.array(own)[clear], expected[start:][clear], subject.limit(model)
        )


def fused(weights):
    """The weights as a trainer's `state_dict()` has them, with all experts in two tensors."""
    out = {name: weight for name, weight in weights.items() if ".experts." not in name}
    for module in {name.rsplit(".", 3)[0] for name in weights.keys() - out.keys()}:
        count = sum(name.startswith(module) for name in weights) // 3
        gate, up, down = (
            np.stack([weights[f"{module}.{expert}.{part}_proj.weight"] for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        out |= {f"{module}.gate_up_proj": np.hstack([gate, up]), f"{module}.down_proj": down}
    return out


def test_update_with_fused_experts(subject, judge):
    """An update may hold the experts fused. After it and a sleep, results are a new engine's."""
    subject.require(Feature.WEIGHT_UPDATE)
    recipe = subject.sparse_family("qwen3-moe")
    other = subject.model_of(recipe.retrained())
    llm = subject.llm(subject.model_of(recipe))
    judge.scenario = "update from a state_dict with fused experts; sleep; wake up"
    llm.update_weights(fused(load_file(other.folder / "model.safetensors")))
    llm.sleep()
    llm.wake_up()
    actual, expected = (
        one.generate([Seq("A", 9).tokens], SamplingParams(**ASKED))[0].outputs
        for one in (llm, subject.llm(other))
    )
    judge.equal("the results", actual, expected)
