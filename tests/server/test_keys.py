"""Which key may call what, and what `/health` says of an engine that sleeps."""

import pytest

from fd_backends import ConfigError
from fd_backends.cli.serve import keys_from_environment
from fd_backends.server import ServerOptions

ROUTES = ["pause", "resume", "sleep", "wakeup", "update_weights"]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_only_the_admin_key_controls_the_engine(serve, tmp_path):
    server = serve(api_keys=("alice", "bob"), admin_key="trainer", weights_dir=tmp_path)
    for route in ROUTES:
        refused = server.http.post(f"/v1/{route}", headers=bearer("bob"))
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "permission_denied")
        assert server.http.post(f"/v1/{route}", headers=bearer("eve")).status_code == 401
    assert server.llm.engine.hold_reason is None
    assert server.http.post("/v1/pause", headers=bearer("trainer")).json()["is_paused"]
    for key in ("alice", "bob", "trainer"):
        assert server.http.get("/v1/models", headers=bearer(key)).json()["data"][0]["id"] == "tiny"


def test_an_admin_key_alone_leaves_generation_open(serve, tmp_path):
    server = serve(admin_key="trainer", weights_dir=tmp_path)
    assert server.complete(max_tokens=1).json()["usage"]["completion_tokens"] == 1
    assert server.http.post("/v1/pause").status_code == 401


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"api_keys": ("a", "b")}, "needs --admin-key"),
        ({"api_keys": ("a", "b"), "admin_key": "b"}, "must differ"),
        ({"api_keys": ("",)}, "--api-key is empty"),
        ({"api_keys": ("a",), "admin_key": ""}, "--admin-key is empty"),
        ({"api_keys": ("a\n",)}, "white space"),
        ({"api_keys": "secret"}, "not one string"),
    ],
)
def test_keys_that_would_not_protect_are_refused(tmp_path, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        ServerOptions(model_names=("m",), weights_dir=tmp_path, **keys)


@pytest.mark.parametrize("name", ["FD_API_KEY", "VLLM_API_KEY", "FD_ADMIN_KEY"])
def test_a_variable_is_one_key_and_never_empty(cli, monkeypatch, name):
    monkeypatch.setenv(name, "my long secret")
    assert keys_from_environment("FD_UNSET", name) == ("my long secret",)
    monkeypatch.setenv(name, "")
    status, _, errors = cli("serve", "no-model")
    assert status != 0 and f"{name} is empty" in errors


def test_an_engine_whose_cache_did_not_fit_again_is_not_ready(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(server.llm.engine.controls.sleep_state, "_has_cache", False)
    assert "cache did not fit" in server.http.get("/health").json()["error"]["message"]


@pytest.mark.parametrize("level", [1, 2])
def test_an_engine_without_weights_is_not_ready(serve, tmp_path, level):
    server = serve(api_keys=("k",), weights_dir=tmp_path)

    def health_after(route):
        assert server.http.post(f"/v1/{route}", headers=bearer("k")).is_success
        return server.http.get("/health").status_code

    assert health_after("pause") == 200
    assert health_after(f"sleep?level={level}") == 503
    assert "asleep" in server.http.get("/ping").json()["error"]["message"]
    assert health_after("wakeup") == (200 if level == 1 else 503)


def test_a_key_may_end_in_any_letter(serve):
    """In Latin-1, the last byte of each is white space."""
    server = serve(api_keys=("voilà", "ÅÅ"))
    statuses = [
        server.http.get("/v1/models", headers={"authorization": b"Bearer " + key}).status_code
        for key in ("voilà".encode(), "ÅÅ".encode(), "voilà".encode()[:-1], b"voil")
    ]
    assert statuses == [200, 200, 401, 401]


def test_a_variable_that_is_not_used_may_be_empty(monkeypatch):
    monkeypatch.setenv("FD_API_KEY", "mine")
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert keys_from_environment("FD_API_KEY", "VLLM_API_KEY") == ("mine",)
