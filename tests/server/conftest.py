import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass, fields

import httpx
import openai
import pytest
import uvicorn
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from conformance_tests.kit.models.tokenizer import TOKENIZER
from fd_backends import LLM, EngineOptions
from fd_backends.server import ServerOptions, create_app
from tests.scripted import Says

ENGINE_OPTIONS = {field.name for field in fields(EngineOptions)}
PROCESSORS_FOR = "fd_backends.server.requests.sampling_fields.processors_for"
"""Patch it to give served requests hooks."""


@dataclass
class Running:
    llm: LLM
    port: int
    http: httpx.Client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def sdk(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def complete(self, prompt="the", **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, "seed": 1} | fields)

    def chat(self, content="the", **fields):
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "seed": 1}
        return self.http.post("/v1/chat/completions", json=body | fields)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        wanted = f"fd_backends_{name}"
        return sum(s.value for family in families for s in family.samples if s.name == wanted)

    def open_raw(self, **fields):
        """A socket that has sent a completion request, and that holds little of the answer."""
        body, connection = json.dumps({"prompt": "the"} | fields).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


def chunks_of(response):
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def held(monkeypatch, owner, name, when=lambda *_: True):
    """Makes calls wait until the block ends. Yields the list of those that have begun."""
    real, begun, release = getattr(owner, name), [], threading.Event()

    def waiting(*args, **kwargs):
        if when(*args):
            begun.append(None)
            release.wait(60)
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, waiting)
    try:
        yield begun
    finally:
        release.set()


def client_of(llm):
    """A client that reaches the routes without a socket."""
    return TestClient(create_app(llm.engine, ServerOptions(model_names=("tiny",))))


def running(llm, wrap=lambda app: app, **options):
    app = wrap(create_app(llm.engine, ServerOptions(model_names=("tiny",), **options)))
    config = uvicorn.Config(app, port=0, log_config=None, access_log=False)
    return in_thread(uvicorn.Server(config), llm)


@contextlib.contextmanager
def in_thread(server, llm):
    """Runs a uvicorn server until the block ends."""
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    until(lambda: server.started)
    port = server.servers[0].sockets[0].getsockname()[1]
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http:
            yield Running(llm, port, http)
    finally:
        server.should_exit = True
        thread.join(60)


@pytest.fixture
def serve(make_llm):
    with contextlib.ExitStack() as stack:

        def start(llm=None, **options):
            own = {name: options.pop(name) for name in ENGINE_OPTIONS & options.keys()}
            assert not (llm and own), "give the engine's options to make_llm"
            return stack.enter_context(running(llm or make_llm(**own), **options))

        yield start


@pytest.fixture(scope="session")
def tiny(model, plugins):
    llm = LLM(model.folder, backend="cpu", plugins=plugins)
    with llm, running(llm, max_logprobs=-1) as server:
        yield server


@pytest.fixture(scope="session")
def real(smol, plugins):
    with LLM(smol.folder, backend="cpu", plugins=plugins) as llm, running(llm) as server:
        yield server


@pytest.fixture
def says(monkeypatch):
    """Makes the served model write these texts, one for each request."""

    def script(*texts):
        hooks = iter([Says(TOKENIZER.encode(text).ids)] for text in texts)
        monkeypatch.setattr(PROCESSORS_FOR, lambda *_: next(hooks))

    return script
