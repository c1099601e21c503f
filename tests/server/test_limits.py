"""What a large, slow or overlong request gets, and that a small one goes on beside it."""

import asyncio
import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from fd_backends import InvalidRequestError
from fd_backends.guided.compiling.engine_choice import EngineChooser
from fd_backends.server import ServerOptions, create_app
from fd_backends.server.http import body_pools, json_limits
from fd_backends.server.http import uvicorn_server as http_server
from fd_backends.server.http.errors import ApiError
from fd_backends.server.replies.choices import ChoiceWriter
from fd_backends.server.requests import parsed_request
from fd_backends.server.routes import generation as service
from fd_backends.server.routes import tokenizing
from tests.server.conftest import chunks_of, held, in_thread, until


def test_every_overflow_of_the_context_has_openais_code_and_sentence(serve, make_llm):
    server = serve(make_llm(max_model_len=64))
    for response in (
        server.chat("x" * 100),
        server.chat("x" * 200_000, stream=True),
        server.chat(prompt_token_ids=[5] * 65),
        server.chat(completion_token_ids=[5] * 64),
        server.complete([5] * 65),
        server.complete([5] * 64),
        server.complete(["fine", "x" * 100]),
        server.complete("x" * 20_000, prompt_logprobs=20),
        server.complete([5] * 60, min_tokens=10),
    ):
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
        assert "This model's maximum context length is 64 tokens" in error["message"]
    error = serve(make_llm(num_blocks=2)).complete([5] * 30).json()["error"]
    assert error["code"] == "context_length_exceeded" and "is 33 tokens" in error["message"]
    assert server.complete([-1]).json()["error"]["code"] is None


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


MARKS = st.text('[]{}",:\\a', max_size=6)
DOCUMENTS = st.recursive(
    MARKS, lambda inner: st.lists(inner) | st.dictionaries(MARKS, inner), max_leaves=8
)


@settings(max_examples=60)
@given(DOCUMENTS, st.integers(1, 2), st.integers(1, 3))
def test_the_scan_finds_the_depth_that_json_has(value, chunk_bytes, limit):
    refused = pytest.raises(InvalidRequestError, match="nested deeper")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_CHUNK_BYTES", chunk_bytes)
        patch.setattr(json_limits, "MAX_NESTING", limit)
        with refused if depth_of(value) > limit else contextlib.nullcontext():
            json_limits.check_json_size(json.dumps(value).encode())


@pytest.mark.parametrize(
    ("entry", "most", "name"), [(b"1,", 1 << 21, "values"), (b'"":1,', 300_000, "keys")]
)
def test_entries_are_counted_only_outside_strings(entry, most, name):
    json_limits.check_json_size(entry * most + json.dumps('"[,:' * 600_000).encode())
    with pytest.raises(ApiError, match=f"more than {most:,} {name}"):
        json_limits.check_json_size(entry * (most + 1))


def test_a_long_text_is_tokenized_as_the_tokenizer_does(serve, monkeypatch):
    server, text = serve(), "the cat <|turn|> 漢字 " * 4000
    core = server.llm.engine.tokenizer.loaded.backend_tokenizer
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<|turn|> $A <|end|>",
        special_tokens=[(name, core.token_to_id(name)) for name in ("<|turn|>", "<|end|>")],
    )
    reply = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    whole = core.encode(text)
    assert (reply["tokens"], reply["token_strs"]) == (whole.ids, whole.tokens)
    assert reply["count"] == len(whole.ids)
    refused = server.http.post("/tokenize", json={"prompt": "漢" * 700_000})
    assert "has 2,100,000 bytes, and the limit is 2,097,152" in refused.json()["error"]["message"]
    monkeypatch.setattr(tokenizing, "_MAX_DETOKENIZED_BYTES", 13)
    refused = server.http.post("/detokenize", json={"tokens": whole.ids[-1:] * 2})
    assert "stand for 14 bytes" in refused.json()["error"]["message"]


def test_large_bodies_take_turns_and_small_ones_pass_them(serve, monkeypatch):
    monkeypatch.setattr(body_pools, "_MAX_LARGE_BODIES", 3)
    server, large = serve(), b'{"tokens": [5]}'.ljust(2 << 20)
    with ThreadPoolExecutor(4) as pool:
        with held(monkeypatch, service, "parse", lambda _, body: len(body) == len(large)) as begun:
            asked = [pool.submit(server.http.post, "/detokenize", content=large) for _ in range(4)]
            until(lambda: begun and any(one.done() for one in asked))
            assert server.complete().status_code == 200
            assert server.complete(user="x" * 100_000).status_code == 200
            assert len(begun) == 1
        assert sorted(one.result().status_code for one in asked) == [200, 200, 200, 429]


def test_a_full_pool_reads_on_only_its_oldest_body():
    async def main():
        pool = body_pools.BodyPool("test", threads=1)
        with contextlib.ExitStack() as oldest:
            make_room = oldest.enter_context(pool.admit())
            with pool.admit() as make_more_room:
                await make_more_room(body_pools._POOL_BYTES)
                await asyncio.wait_for(make_room(1 << 20), 60)
                waiting = asyncio.create_task(make_more_room(1 << 20))
                assert not (await asyncio.wait([waiting], timeout=0.01))[0]
                oldest.close()
                await asyncio.wait_for(waiting, 60)

    asyncio.run(main())


@contextlib.contextmanager
def served(llm):
    """The server that the command runs, with no time to drain."""
    app = create_app(llm.engine, ServerOptions(model_names=("m",)))
    server = http_server.HttpServer(app, 0, port=0, log_config=None)
    with in_thread(server, llm) as running:
        yield server, running


def reply_to(connection):
    (reply := http.client.HTTPResponse(connection)).begin()
    return reply.status, reply.read()


def test_headers_that_stall_or_never_end_close_their_connection(llm, monkeypatch):
    with served(llm) as (server, running), contextlib.ExitStack() as stack:
        assert server.config.timeout_keep_alive > httpx.Limits().keepalive_expiry

        def connect(data):
            connection = socket.create_connection(("127.0.0.1", running.port), 10)
            stack.enter_context(connection).sendall(data)
            return connection

        with contextlib.suppress(ConnectionError):
            assert connect(b"GET / HTTP/1.1\r\nx: " + b"y" * (1 << 20)).recv(12) == b"HTTP/1.1 400"
        monkeypatch.setattr(http_server, "_HEADER_SECONDS", 0.3)
        reused, idle = (connect(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n") for _ in range(2))
        assert reply_to(reused) == reply_to(idle) == (200, b"")
        reused.sendall(b"GET /hea")
        stalled = reused, connect(b""), connect(b"GET /health HTTP/1.1\r\nho")
        assert [connection.recv(1) for connection in stalled] == [b""] * 3
        idle.sendall(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n")
        assert reply_to(idle) == (200, b"")


def test_a_shutdown_answers_requests_at_every_stage(llm, monkeypatch):
    monkeypatch.setattr(llm.engine._executor, "step", lambda: False)
    with (
        ThreadPoolExecutor(3) as pool,
        served(llm) as (server, running),
        socket.create_connection(("127.0.0.1", running.port), 60) as reading,
        held(monkeypatch, EngineChooser, "compile") as compiling,
        held(monkeypatch, service, "parse", lambda _, body: b"held" in body) as parsing,
    ):
        reading.sendall(b"POST /tokenize HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{")
        asked = [
            pool.submit(running.complete, **fields)
            for fields in ({"user": "held"}, {"guided_choice": ["yes"]}, {"stream": True})
        ]
        until(lambda: parsing and compiling and running.metric("num_requests_waiting") == 1)
        monkeypatch.setattr(server.config, "timeout_graceful_shutdown", None)  # No last resort.
        server.should_exit = True
        status, body = reply_to(reading)
        *whole, streamed = (one.result() for one in asked)
    assert (status, json.loads(body)["error"]["message"]) == (503, "the server is shutting down")
    assert [(one.status_code, one.json()) for one in whole] == [(503, json.loads(body))] * 2
    assert chunks_of(streamed) == [json.loads(body)]


def test_a_request_that_the_asgi_server_cancels_gets_a_503(llm, monkeypatch):
    with served(llm) as (server, running):

        async def never(*_):
            server.config.timeout_graceful_shutdown, server.should_exit = 0.01, True
            await asyncio.Event().wait()

        monkeypatch.setattr(service, "_send_whole", never)
        reply = running.complete()
    assert reply.json()["error"]["code"] == "service_unavailable"


def test_a_users_control_token_stays_text_in_a_long_chat(tiny):
    tokenizer = tiny.llm.engine.tokenizer
    messages = [{"role": "user", "content": "the <|turn|> cat " * 5000}]
    tokens = tiny.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    prompt = tokenizer.render_chat(
        messages, add_generation_prompt=True, continue_final_message=False, options={}
    )
    assert tokens.count(tokenizer.loaded.convert_tokens_to_ids("<|turn|>")) < 5
    assert tokens == tokenizer.encode(prompt, add_special_tokens=False)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logprobs": 21}, "is 21, and --max-logprobs is 20"),
        ({"logprobs": 20, "n": 256, "max_tokens": 200}, "could hold 1,075,200 logprobs"),
        ({"prompt": [[5]] * 5, "n": 205}, "1,025 replies, and the server takes 1,024"),
        ({"prompt": [[5] * 300] * 2, "n": 2}, "600 prompt tokens times n=2 exceed"),
        ({"prompt": [[5] * 300] * 9}, "1,200 prompt tokens times n=1 exceed"),
    ],
)
def test_a_request_beyond_a_limit_is_told_which(serve, monkeypatch, fields, cause):
    monkeypatch.setattr(parsed_request, "MAX_PROMPT_TOKENS", 1000)
    assert cause in serve().complete(**fields).json()["error"]["message"]


def test_a_chat_without_max_tokens_ends_at_the_limit_on_logprobs(tiny, monkeypatch):
    monkeypatch.setattr(parsed_request, "MAX_LOGPROBS", 100)
    reply = tiny.chat(max_tokens=None, n=2, logprobs=True, top_logprobs=4, ignore_eos=True).json()
    ends = [(len(one["logprobs"]["content"]), one["finish_reason"]) for one in reply["choices"]]
    assert ends == [(10, "length")] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", ["echo", "return_token_ids", "prompt_logprobs"])
def test_copies_of_a_prompt_are_written_off_the_event_loop(serve, monkeypatch, field, stream):
    loops, choice = [], ChoiceWriter._choice
    monkeypatch.setattr(
        ChoiceWriter, "_choice", lambda *a: loops.append(asyncio._get_running_loop()) or choice(*a)
    )
    asked = {field: 0 if field == "prompt_logprobs" else True}
    serve(max_num_seqs=1).complete([5] * 1100, n=3, max_tokens=1, stream=stream, **asked)
    assert loops == [None] * 3
