import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import ConfigError, SamplingParams
from tests.levels import FULL_FAULTS
from tests.server.conftest import chunks_of, until
from tests.server.test_keys import ROUTES, bearer

KEY = bearer("k")


@pytest.fixture
def root(tmp_path, models):
    shutil.copytree(models[RECIPES["llama"].retrained()].folder, tmp_path / "root" / "step-1")
    return tmp_path / "root"


@pytest.fixture
def server(serve, root):
    running = serve(weights_dir=root, api_keys=("k",))
    running.http.headers.update(KEY)
    return running


def text_of(llm):
    return llm.generate("the", SamplingParams(seed=1, max_tokens=16))[0].outputs[0].text


def test_the_routes_need_the_folder_and_the_key(serve, root, tiny):
    keyed = serve(weights_dir=root, api_keys=("k",))
    for route in ROUTES:
        assert tiny.http.post(f"/v1/{route}", headers=KEY).status_code == 404
        assert keyed.http.post(f"/v1/{route}").status_code == 401
    with pytest.raises(ConfigError, match="API key"):
        serve(weights_dir=root)


def test_a_trainers_round(server, root, make_llm):
    post, before = server.http.post, server.complete().json()["choices"][0]
    assert (before["text"], before["weight_version"]) == (text_of(make_llm()), "0")
    assert "call resume" in post("/v1/pause").json()["reason"]
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.complete)
        until(lambda: server.metric("num_requests_waiting") == 1)
        assert post("/v1/sleep?tags=weight,kv_cache").is_success
        assert post("/v1/update_weights?version=step-1&verify_checksum=false").is_success
        update = {"version": "step-1", "verify_checksum": False}
        assert post("/v1/update_weights", json=update).is_success
        assert post("/v1/wakeup").json()["is_paused"]
        assert server.http.get("/health").is_success and not held.done()
        assert post("/v1/resume").json() == {"is_paused": False, "weight_version": "step-1"}
        after = held.result(60).json()["choices"][0]
    assert (after["text"], after["weight_version"]) == (
        text_of(make_llm(root / "step-1")),
        "step-1",
    )
    assert after["text"] != before["text"]


@pytest.mark.parametrize(("query", "reason"), [("", "abort"), ("?mode=wait", "length")])
def test_pause_ends_a_stream(server, query, reason, monkeypatch):
    engine, step = server.llm.engine, server.llm.engine.step_requests
    monkeypatch.setattr(
        engine,
        "step_requests",
        lambda: step() if engine.hold_reason or not engine.stats().num_running else {},
    )
    body = {"prompt": "the", "max_tokens": 40, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        until(lambda: engine.stats().num_running)
        assert server.http.post(f"/v1/pause{query}").is_success
        response.read()
    assert chunks_of(response)[-1]["choices"][0]["finish_reason"] == reason


def test_nothing_outside_the_folder_is_read_and_a_refusal_changes_nothing(server, root, tmp_path):
    outside = shutil.copytree(root / "step-1", tmp_path / "outside")
    (root / "link").symlink_to(outside)
    for name in ("linked-file", "index", "pickled", "short"):
        (root / name).mkdir()
    (root / "linked-file" / "model.safetensors").symlink_to(outside / "model.safetensors")
    index = {"weight_map": {"a": "../../outside/model.safetensors"}}
    (root / "index" / "model.safetensors.index.json").write_text(json.dumps(index))
    (root / "pickled" / "pytorch_model.bin").write_bytes(b"")
    (root / "short" / "model.safetensors").write_bytes(b"12345")
    before = server.complete().json()["choices"]
    for body, cause in (
        ({"path": "../outside"}, "leads outside"),
        ({"path": str(outside)}, "leads outside"),
        ({"version": "../outside"}, "leads outside"),
        ({"path": "link"}, "leads outside"),
        ({"path": "linked-file"}, "leads outside"),
        ({"path": "index"}, "outside"),
        ({"path": "org/hub-model"}, "is no folder"),
        ({"path": "a\0b"}, "path"),
        ({"path": "pickled"}, "safetensors"),
        ({"path": "short"}, "cannot read"),
        ({"path": "step-1", "rsync_config": {"a": 1}}, "rsync_config"),
        ({"path": "step-1", "verify_checksum": True}, "verify_checksum"),
    ):
        response = server.http.post("/v1/update_weights", json=body)
        assert response.status_code == 400 and cause in response.json()["error"]["message"], body
    assert server.complete().json()["choices"] == before


@pytest.mark.parametrize("tag", ["weight", "kv_cache"])
def test_what_was_put_to_sleep_is_all_that_must_be_woken(server, tag):
    before, post = server.complete().json()["choices"], server.http.post
    assert post(f"/v1/sleep?tags={tag}&level={2 * (tag == 'kv_cache')}").status_code == 400
    assert post(f"/v1/sleep?tags={tag}").json()["is_paused"]
    assert not post(f"/v1/wakeup?tags={tag}").json()["is_paused"]
    assert server.complete().json()["choices"] == before


@FULL_FAULTS
@pytest.mark.parametrize("holding", [False, True])
def test_a_rank_that_dies_between_steps_is_seen(serve, make_llm, holding):
    llm = make_llm(backend="torch-cpu", tensor_parallel_size=2)
    if holding:
        llm.pause()
    server = serve(llm)
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(server.complete)] if holding else []
        until(lambda: server.metric("num_requests_waiting") == holding)
        assert server.http.get("/health").is_success
        llm.engine._started.runner._group._processes[1].kill()
        assert [request.result().status_code for request in held] == [503] * holding
    until(lambda: server.http.get("/health").status_code == 503)
    assert "rank 1 died" in server.complete().json()["error"]["message"]
