"""Reloading weights and sleeping, through vLLM's calls."""

import pytest
import vllm
from safetensors.torch import load_file

from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import ModelError
from tests.vllm.comparing import prompts, run

IDS = prompts(4)


@pytest.fixture
def other(models):
    return models[RECIPES["llama"].reseeded()].folder


def test_nothing_stale_remains_after_a_reload(make_llm, make_vllm, other):
    old, new, llm = run(make_llm(), IDS, {}), run(make_llm(other), IDS, {}), make_vllm()
    assert run(llm, IDS, {}) == old != new
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    [first] = llm.generate({"prompt_token_ids": IDS[3]})
    assert first.num_cached_tokens == 0
    assert run(llm, IDS, {}) == new
    with pytest.raises(ModelError):
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": []})
    assert run(llm, IDS, {}) == new
    llm.collective_rpc("reload_weights")
    assert run(llm, IDS, {}) == old


def test_a_running_request_goes_on_with_the_new_weights(make_llm, make_vllm, other):
    engine, greedy = make_vllm().llm_engine, {"temperature": 0, "ignore_eos": True}
    engine.add_request("a", {"prompt_token_ids": IDS[0]}, vllm.SamplingParams(**greedy))
    for _ in range(5):
        outputs = engine.step()
    begun = list(outputs[0].outputs[0].token_ids)
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    while engine.has_unfinished_requests():
        outputs = engine.step()
    [(rest, *_)] = run(make_llm(other), [IDS[0] + begun], greedy | {"max_tokens": 16 - len(begun)})
    assert list(outputs[0].outputs[0].token_ids) == begun + rest


def test_sleep_and_an_update_in_pieces(make_llm, make_vllm, other):
    llm = make_vllm(enable_sleep_mode=True, weight_transfer_config={"backend": "inproc"})
    old = run(llm, IDS, {})
    llm.sleep(1)
    llm.wake_up()
    assert run(llm, IDS, {}) == old
    llm.sleep(2)
    llm.wake_up()
    assert {result[1] for result in run(llm, IDS, {})} == {"error"}  # It has no weights.
    llm.start_weight_update()
    for pair in load_file(other / "model.safetensors").items():
        llm.update_weights({"update_info": {"weights": [pair]}})
    llm.finish_weight_update()
    assert run(llm, IDS, {}) == run(make_llm(other), IDS, {})
