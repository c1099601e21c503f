import base64
import io

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES
from tests.server.conftest import chunks_of


@pytest.mark.parametrize("stream", [False, True])
def test_each_finished_choice_has_its_own_experts(serve, make_llm, models, stream):
    model, prompt = models[MOE_RECIPES["mixtral"]], [*range(5, 25)]
    asked = {"n": 2, "max_tokens": 4, "return_token_ids": True, "return_routed_experts": True}
    response = serve(make_llm(model.folder)).complete(prompt, stream=stream, **asked)
    replies = chunks_of(response) if stream else [response.json()]
    for index in range(2):
        *earlier, last = [c for reply in replies for c in reply["choices"] if c["index"] == index]
        tokens = prompt + [token for choice in (*earlier, last) for token in choice["token_ids"]]
        routed = np.load(io.BytesIO(base64.b64decode(last["routed_experts"])))
        np.testing.assert_array_equal(np.sort(routed), model.routing(tokens[:-1]).ids)
        assert not any("routed_experts" in choice for choice in earlier)


def test_a_dense_model_refuses_by_name(serve):
    response = serve().chat(return_routed_experts=True)
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        "return_routed_experts",
    )


def test_the_limit_counts_all_prompts(serve, make_llm, models):
    llm = make_llm(
        models[MOE_RECIPES["mixtral"]].folder, hf_overrides={"max_position_embeddings": 2**20}
    )
    response = serve(llm).complete([[5]] * 80, max_tokens=999_999, return_routed_experts=True)
    assert "could return 320,000,000 ids" in response.json()["error"]["message"]
