"""A published model with experts, in Python and over HTTP."""

import base64
import io
import json

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from conformance_tests.kit.references.replies import own_logprobs
from conformance_tests.kit.references.routing import reference_routing
from conformance_tests.runner.test_models import PASSAGE
from fd_backends import LLM, SamplingParams
from fd_backends.contract import QuantizedFormat
from tests.conftest import ROOT, downloaded
from tests.levels import FULL_MODELS
from tests.models.comparing import scored_by_transformers, tokens_and_logprobs
from tests.server.conftest import running

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
pytestmark = [FULL_MODELS, pytest.mark.xdist_group("granite")]


@pytest.fixture(scope="module")
def folder():
    return downloaded(GRANITE)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def test_logprobs_and_experts_match_transformers_up_to_a_true_near_tie(llm, reference):
    asked = {"prompt_logprobs": 0, "logprobs": 0, "return_routed_experts": True}
    [result] = llm.generate(PASSAGE, SamplingParams(max_tokens=8, temperature=0, **asked))
    [output] = result.outputs
    tokens, actual = tokens_and_logprobs(result)
    routing = reference_routing(reference, tokens[:-1])
    differing = np.argwhere((np.sort(output.routed_experts) != routing.ids).any(axis=2))
    end = differing[0, 0] if len(differing) else len(tokens) - 1
    assert not len(differing) or routing.margins[tuple(differing[0])] < 1e-4
    assert end > 40

    assert actual[:end] == pytest.approx(scored_by_transformers(reference, tokens)[:end], abs=1e-3)


def test_it_is_served_under_a_schema_with_its_experts(llm):
    schema = json.loads((ROOT / "examples" / "city.schema.json").read_text())
    with running(llm) as server:
        reply = server.chat(
            "Describe the city of Paris, France as JSON.",
            response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": schema}},
            temperature=0,
            max_tokens=100,
            return_routed_experts=True,
        ).json()
    [choice] = reply["choices"]
    jsonschema.validate(answer := json.loads(choice["message"]["content"]), schema)
    assert "Paris" in answer.values()
    routed = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    assert routed.shape == (reply["usage"]["total_tokens"] - 1, 24, 8) and routed.max() == 31


def scored(llm, tokens):
    [result] = llm.generate([tokens], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array(own_logprobs(result.prompt_logprobs[1:], tokens[1:]))


def reply_and_score(folder, mode):
    """A text's tokens, logprobs and experts in one mode. Scoring must repeat what decoding gave."""
    params = SamplingParams(max_tokens=6, seed=1, logprobs=0, return_routed_experts=True)
    with LLM(folder, backend="cpu", quantization=mode, enable_prefix_caching=False) as rounded:
        [result] = rounded.generate(PASSAGE, params)
        [output] = result.outputs
        actual = scored(rounded, tokens := result.prompt_token_ids + output.token_ids)
    decoded = own_logprobs(output.logprobs, output.token_ids)
    assert actual[-len(decoded) :].tolist() == decoded
    return tokens, actual, output.routed_experts


@torch.no_grad()
def with_rounded_weights(folder, round_groups):
    """The reference, after each 32 weights of all but the routers have been rounded."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    for name, weight in reference.named_parameters():
        if weight.ndim > 1 and "router" not in name:
            weight.copy_(round_groups(weight.view(-1, 32)).view_as(weight))
    return reference


class ReplayedRouting(TorchFunctionMode):
    """Has each layer's router in transformers choose the given experts."""

    def __init__(self, routed):
        self._layers = iter(torch.tensor(routed.astype(np.int64)).unbind(1))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.topk:
            return args[0].gather(1, ids := next(self._layers)), ids
        return func(*args, **kwargs or {})


def test_wint8_matches_transformers_on_its_weights_and_loses_no_more_than_plain_rounding(
    llm, folder
):
    def as_we_round(groups):
        format = QuantizedFormat(codes="int8", group_size=32)
        rounded = llm.engine.runner.ops.round_weights(groups.view(-1, 512).numpy(), format)
        return torch.from_numpy(rounded.dequantize(format))

    def plainly(groups):
        scales = (groups.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
        return (groups / scales).round() * scales

    tokens, actual, _ = reply_and_score(folder, "wint8")
    same, plain = (
        scored_by_transformers(with_rounded_weights(folder, rounding), tokens)
        for rounding in (as_we_round, plainly)
    )
    assert actual == pytest.approx(same, abs=1e-3)
    unrounded = scored(llm, tokens)
    assert 0 < abs(actual - unrounded).mean() <= abs(plain - unrounded).mean()


@pytest.mark.parametrize(("mode", "loss"), [("w8a8", 0.05), ("wint4", 0.4), ("w4a8", 0.4)])
def test_each_other_mode_stays_near_the_16_bit_model(folder, reference, mode, loss):
    """The reference takes our experts, as a trainer would.

    With rounded activations, a last bit can send a token to another expert. Without the replay,
    the loss would be a matter of chance, and differ by half between AVX2 and AVX-512.
    """
    tokens, actual, routed = reply_and_score(folder, mode)
    with ReplayedRouting(routed):
        expected = scored_by_transformers(reference, tokens)
    assert 1e-3 < np.median(abs(actual - expected)) < loss
