"""Clients that leave, stall or ask too much, a device that fails, and the process's own life."""

import asyncio
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from fd_backends.cli import serve as serve_command
from fd_backends.cli.flag_aliases import resolve_aliases
from fd_backends.engine.loop import EngineLoop
from fd_backends.guided.compiling.engine_choice import EngineChooser
from fd_backends.server import ServerOptions, create_app
from fd_backends.server.options import MAX_BODY_BYTES
from tests.levels import CI
from tests.server.conftest import Running, chunks_of, held, until

LONG = {"max_tokens": 2000, "ignore_eos": True}


class Gate:
    """Holds the engine before each step, until the test lets it through."""

    def __init__(self, server, monkeypatch):
        self.arrivals, self._permits, self._open = (
            queue.SimpleQueue(),
            threading.Semaphore(0),
            False,
        )
        step = server.llm.engine.step_requests

        def gated():
            if not self._open:
                self.arrivals.put(None)
                self._permits.acquire(timeout=60)
            return step()

        monkeypatch.setattr(server.llm.engine, "step_requests", gated)

    def step(self):
        self._permits.release()

    def open(self):
        self._open = True
        self.step()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_the_request_by_the_next_step(serve, monkeypatch, stream):
    gate = Gate(server := serve(), monkeypatch)
    connection = server.open_raw(stream=stream, n=2, **LONG)
    for _ in range(3):
        gate.arrivals.get(timeout=60)
        gate.step()
    gate.arrivals.get(timeout=60)
    assert server.llm.engine.stats().num_running == 2
    abort, seen = EngineLoop.abort, []
    monkeypatch.setattr(EngineLoop, "abort", lambda *args: seen.append(abort(*args)))
    connection.close()
    until(lambda: seen)  # The server has noticed the hang-up.
    gate.step()
    gate.arrivals.get(timeout=60)
    stats = server.llm.engine.stats()
    assert (stats.num_running, stats.num_free_blocks) == (0, stats.num_blocks)
    gate.open()
    until(lambda: server.metric("finished_sequences_total") == 2)
    assert server.metric("request_latency_seconds_count") == 0


def test_a_reader_that_stalls_delays_nobody_and_is_dropped(serve):
    server = serve(max_concurrency=2, client_timeout=1, max_logprobs=-1)
    with server.open_raw(stream=True, logprobs=300, **LONG):
        until(lambda: server.metric("generation_tokens_total") > 0)
        assert server.complete().status_code == 200
        until(lambda: server.complete(n=2, max_tokens=1).status_code == 200)  # It was dropped.
        assert server.metric("kv_cache_usage_ratio") == 0


def test_a_slow_reader_gets_everything_in_fewer_chunks(tiny):
    fields = {"logprobs": 300, "max_tokens": 1500, "ignore_eos": True, "seed": 1}
    before = tiny.metric("finished_sequences_total")
    with tiny.http.stream(
        "POST", "/v1/completions", json={"prompt": "the", "stream": True} | fields
    ) as r:
        until(lambda: tiny.metric("finished_sequences_total") > before)
        r.read()
    choices = [chunk["choices"][0] for chunk in chunks_of(r)]
    assert len(choices) < 1500 == sum(len(choice["logprobs"]["tokens"]) for choice in choices)
    whole = tiny.complete(**fields | {"logprobs": None}).json()["choices"][0]["text"]
    assert "".join(choice["text"] for choice in choices) == whole


def test_a_full_queue_answers_429_and_the_metrics_show_it(serve, make_llm, monkeypatch, pool):
    server = serve(make_llm(max_num_seqs=1), max_concurrency=3)
    gate = Gate(server, monkeypatch)
    waiting = pool.submit(server.complete, n=3, max_tokens=4, ignore_eos=True)
    gate.step()
    until(lambda: server.metric("num_requests_waiting") == 2)
    assert server.metric("num_requests_running") == 1 and server.metric("kv_cache_usage_ratio") > 0
    refused = server.complete()
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    gate.open()
    assert len(waiting.result().json()["choices"]) == 3
    assert server.complete(n=4).json()["error"]["param"] == "n"
    names = "generation_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count"
    assert [*map(server.metric, names), server.metric("refused_requests_total")] == [12, 1, 1, 2]


def test_a_place_in_the_queue_is_free_as_soon_as_its_reply_is_sent(serve):
    statuses = []

    def asks_again_at_once(app):
        async def wrapped(scope, receive, send):
            async def ask():
                transport = httpx.ASGITransport(app)
                async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
                    reply = await http.post("/v1/completions", json={"prompt": "the"})
                statuses.append(reply.status_code)

            async def send_and_ask(message):
                await send(message)
                if message["type"] == "http.response.body" and not message["more_body"]:
                    asking.append(asyncio.create_task(ask()))

            asking = []
            await app(scope, receive, send_and_ask)
            await asyncio.gather(*asking)

        return wrapped

    serve(wrap=asks_again_at_once, max_concurrency=1).complete()
    until(lambda: statuses)
    assert statuses == [200]


def test_preemptions_are_counted(serve, make_llm):
    server = serve(make_llm(num_blocks=4))
    server.complete(n=2, max_tokens=50, ignore_eos=True)
    assert server.metric("preemptions_total") == server.llm.engine.stats().num_preemptions > 0


def test_a_large_body_gets_a_413_whether_or_not_it_is_announced(tiny):
    piece = b" " * (1 << 20)
    for body in (b" " * (MAX_BODY_BYTES + 1), iter([piece] * 33), b"[]" * 500_001):
        response = tiny.http.post("/v1/completions", content=body)
        assert (response.status_code, response.json()["error"]["code"]) == (
            413,
            "request_too_large",
        )


@pytest.mark.parametrize("slow", ["tokenizing", "compiling"])
def test_slow_preparation_blocks_neither_steps_nor_health(serve, monkeypatch, pool, slow):
    server = serve()
    owner, name = (
        (EngineChooser, "compile")
        if slow == "compiling"
        else (server.llm.engine.tokenizer, "encode")
    )
    with held(monkeypatch, owner, name) as begun:
        asked = pool.submit(
            server.chat, guided_choice=["yes"], chat_template_kwargs={"enable_thinking": False}
        )
        until(lambda: begun)
        assert server.http.get("/health").status_code == server.complete([1, 2]).status_code == 200
        assert not asked.done()
    assert asked.result().json()["choices"][0]["message"]["content"] == "yes"


def test_a_failed_device_fails_waiting_requests_and_health(serve, monkeypatch, pool):
    gate = Gate(server := serve(), monkeypatch)
    whole, streamed = (pool.submit(server.complete, stream=s, **LONG) for s in (False, True))
    until(lambda: gate.step() or server.metric("num_requests_running") == 2)
    monkeypatch.setattr(server.llm.engine._started.runner, "forward", lambda _: 1 / 0)
    gate.open()
    error = whole.result().json()
    assert whole.result().status_code == 503 and "ZeroDivisionError" in error["error"]["message"]
    assert chunks_of(streamed.result())[-1] == error
    assert server.http.get("/health").status_code == server.complete().status_code == 503


@CI
def test_the_command_takes_peers_flags_logs_no_prompt_and_drains(model, tmp_path):
    (template := tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!")
    flags = (
        "--port 0 --backend cpu --served-model-name a b --api-key j k --max_model_len 2000 "
        f"--tokenizer {model.folder} --load-format auto --disable-log-requests "
        "--max-num-seqs 4 --guided-decoding-backend off --enable-logprob --max-logprobs 5 "
        "--gpu-memory-utilization 0.9 --num-gpu-blocks-override 200 -tp 1 "
        f"--reasoning-parser qwen3 --engine-worker-queue-port 8182 --chat-template {template}"
    )
    command = [sys.executable, "-m", "fd_backends", "serve", model.folder, *flags.split()]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            log = ""
            while not (found := re.search(r"serving on (http://127.0.0.1:\d+)", log)):
                line = process.stdout.readline()
                assert line, log
                log += line
            http = httpx.Client(base_url=f"{found[1]}/v1", headers={"authorization": "Bearer k"})
            card, other = http.get("/models").json()["data"]
            assert (card["id"], card["max_model_len"], other["id"]) == ("a", 2000, "b")
            assert card["root"] == str(model.folder)
            body = {"messages": [{"role": "user", "content": "secret"}], "return_token_ids": True}
            for refused in ({"guided_regex": "a"}, {"prompt_logprobs": 6}):
                assert http.post("/chat/completions", json=body | refused).status_code == 400
            asked = body | {
                "stream": True,
                "stream_options": {"include_usage": True},
                "ignore_eos": True,
            }
            with http.stream("POST", "/chat/completions", json=asked) as response:
                process.send_signal(signal.SIGTERM)
                first, *_, last = chunks_of(response.read() and response)
            log += process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert first["choices"][0]["delta"]["prompt_tokens"] == "secret\n!"
    assert (last["usage"]["total_tokens"], process.returncode) == (2000, 0)
    assert "secret" not in log and "--engine-worker-queue-port has no effect" in log
    assert "400 Bad Request: prompt_logprobs: is 6, and --max-logprobs is 5\n" in log
    assert "200 OK\n" in log and "200 OK:" not in log and "Application startup" not in log
    assert (
        "with a cache of 3,200 tokens (" in log
        and json.dumps("POST /v1/chat/completions")[:-1] in log
    )


@pytest.mark.parametrize(
    ("words", "resolved"),
    [
        ("--api-key -k_1 a_b --model=m_n", "--api-key -k_1 --api-key a_b --model=m_n"),
        ("--served_model_name a model", "--served-model-name a model"),
        ("--model m --api-key k --port 0 stray", "--model m --api-key k --port 0 stray"),
    ],
)
def test_a_list_flag_takes_no_word_that_is_not_its_own(words, resolved):
    assert resolve_aliases(words.split()) == resolved.split()


@pytest.mark.parametrize("paused", [False, True])
def test_sigterm_answers_the_requests_that_cannot_end(make_llm, monkeypatch, pool, paused):
    """Nobody can resume a paused server once it has stopped listening."""
    llm, ready = make_llm(), queue.SimpleQueue()
    if paused:
        llm.pause()
    else:
        monkeypatch.setattr(llm.engine._executor, "step", lambda: False)
    monkeypatch.setattr(serve_command, "_announce", lambda host, port: ready.put(port))

    def client():
        try:
            port = ready.get(timeout=60)
            server = Running(
                llm, port, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30)
            )
            asked = [pool.submit(server.complete, stream=stream) for stream in (False, True)]
            until(lambda: server.metric("num_requests_waiting") == 2)
            return asked
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    asking, usual = pool.submit(client), signal.getsignal(signal.SIGTERM)
    app = create_app(llm.engine, ServerOptions(model_names=("m",)))
    try:
        with serve_command._bind("127.0.0.1", 0) as listener:
            serve_command._run(app, listener, 600 * paused, access_log=False)
    finally:
        signal.signal(signal.SIGTERM, usual)
    whole, streamed = (answer.result() for answer in asking.result())
    assert whole.status_code == 503 and "shutting down" in whole.json()["error"]["message"]
    assert chunks_of(streamed) == [whole.json()]


@pytest.mark.parametrize(
    ("options", "rests"),
    [
        ({"enable_prefix_caching": False}, True),
        ({}, False),
        ({"enable_prefix_caching": False, "num_blocks": 8}, False),
    ],
)
def test_an_idle_server_gives_back_a_cache_that_nobody_wants(
    serve, make_llm, monkeypatch, options, rests
):
    monkeypatch.setattr("fd_backends.engine.lifecycle.sleep_state._IDLE_SECONDS", 0.01)
    server = serve(make_llm(**options))
    runner = server.llm.engine._started.runner
    with monkeypatch.context() as patch:
        used, forward = [], runner.forward
        patch.setattr(runner, "forward", lambda b: used.append(runner._caches) or forward(b))
        before = server.complete(logprobs=1).json()["choices"]
    if rests:
        until(lambda: runner._caches is not used[-1])
    else:
        time.sleep(0.1)
        assert runner._caches is used[-1]
    assert server.complete(logprobs=1).json()["choices"] == before
