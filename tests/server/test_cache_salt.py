"""Each API key, and each `cache_salt`, has cached prefixes of its own."""

import json

import pytest

from fd_backends import InvalidRequestError, SamplingParams
from fd_backends.engine import Engine
from tests.server.test_keys import bearer

TEXT = "my number is 4711. " * 8
BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1},
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 1},
}


@pytest.mark.parametrize("route", BODIES)
def test_only_the_same_key_and_salt_find_a_prefix(serve, route):
    server = serve(api_keys=("alice", "bob"))

    def cached(key, salt):
        body = BODIES[route] | {"cache_salt": salt}
        usage = server.http.post(route, json=body, headers=bearer(key)).json()["usage"]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])[
            "cached_tokens"
        ]

    clients = [("alice", None), ("bob", None), ("alice", "a"), ("bob", "a"), ("bob", "b")]
    assert [cached(*client) for client in clients] == [0] * 5
    [again] = {cached(*client) for client in clients}
    assert again >= 64


def test_a_prompt_dict_takes_a_salt(llm):
    def cached(**prompt):
        return llm.generate(prompt, SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert [cached(prompt=TEXT, cache_salt=salt) for salt in (None, "a", "b")] == [0, 0, 0]
    ids = llm.get_tokenizer().encode(TEXT)
    assert cached(prompt_token_ids=ids, cache_salt="a") == cached(prompt=TEXT) >= 64
    for salt in ("", 1):
        with pytest.raises(InvalidRequestError, match="cache_salt"):
            cached(prompt=TEXT, cache_salt=salt)


@pytest.mark.parametrize(("second", "cached"), [("alice", 31), ("bob", 0), (None, 0)])
def test_only_the_same_salt_finds_a_prefixs_scores(llm, second, cached):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    first, later = (
        llm.generate({"prompt_token_ids": [*range(40)], "cache_salt": salt}, params)[0]
        for salt in ("alice", second)
    )
    assert (later.num_cached_tokens, later.prompt_logprobs) == (cached, first.prompt_logprobs)


def test_a_jobs_line_takes_a_salt(model, cli, tmp_path, monkeypatch):
    salts, prepare = [], Engine.prepare
    monkeypatch.setattr(
        Engine, "prepare", lambda *a, **k: salts.append(k["cache_salt"]) or prepare(*a, **k)
    )
    lines = [
        {"prompt": "a", "cache_salt": "chat"},
        {"prompt_token_ids": [5], "cache_salt": "ids"},
        {"url": "/v1/completions", "body": {"prompt": "a", "cache_salt": "batch"}},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    cli("generate", "--input", "in", "--model", model.folder, "--max-tokens", 1)
    assert salts == ["chat", "ids", "batch"]
