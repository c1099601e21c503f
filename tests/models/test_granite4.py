"""Granite 4.0: tiny checkpoints of each variant, and the published model in a tool loop."""

import json

import pytest
import transformers

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.references.replies import own_logprobs
from conformance_tests.runner.test_models import PASSAGE
from fd_backends import LLM, ModelError, SamplingParams
from tests.conftest import downloaded
from tests.levels import FULL_MODELS
from tests.models.comparing import assert_matches_transformers, scored_by_transformers
from tests.server.conftest import running

GRANITE = RECIPES["granite4"]
WEATHER = {
    "name": "get_weather",
    "description": "Gives the present weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@pytest.mark.parametrize(
    "recipe",
    [
        GRANITE,
        GRANITE.but("nope", position_embedding_type="nope"),
        GRANITE.but("experts", num_local_experts=4, num_experts_per_tok=2),
    ],
    ids=lambda recipe: recipe.name,
)
def test_logprobs_match_transformers(make_llm, models, recipe):
    model = models[recipe]
    assert_matches_transformers(make_llm(model.folder, max_num_batched_tokens=32), model)


@pytest.mark.parametrize("layer_types", [["attention", "mamba"], None])
def test_mamba_layers_are_refused_by_name(make_llm, models, edited, layer_types):
    with pytest.raises(ModelError, match=r"layer_types makes layer . a Mamba layer"):
        make_llm(edited(models[GRANITE], config={"layer_types": layer_types}))


@pytest.fixture(scope="module")
def published():
    with LLM(folder := downloaded("ibm-granite/granite-4.0-350m"), backend="cpu") as llm:
        yield llm, folder


@FULL_MODELS
@pytest.mark.xdist_group("granite4")
def test_the_published_model_matches_transformers(published):
    llm, folder = published
    [result] = llm.generate(PASSAGE, SamplingParams(max_tokens=0, prompt_logprobs=0))
    tokens = result.prompt_token_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    actual = own_logprobs(result.prompt_logprobs[1:], tokens[1:])
    assert actual == pytest.approx(scored_by_transformers(reference, tokens), abs=1e-3)


@FULL_MODELS
@pytest.mark.xdist_group("granite4")
def test_the_published_model_calls_a_tool_and_uses_its_result(published):
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    asked = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    with running(published[0]) as server:

        def reply():
            create = server.sdk.chat.completions.create
            return create(model="tiny", messages=messages, max_tokens=60, **asked).choices[0]

        first = reply()
        [call] = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        messages += [first.message, result]
        second = reply()
    assert second.finish_reason == "stop" and "17" in second.message.content
