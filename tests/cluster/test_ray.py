"""The commands on a Ray of their own, which stays on the loopback and asks nothing outside."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
import time

import httpx
import psutil
import pytest

from conformance_tests.kit.scripts.script import Seq
from fd_backends import EngineOptions, SamplingParams
from fd_backends.cluster.placement import with_absolute_paths
from tests.levels import FULL_RAY
from tests.listening import LOOPBACK, listening_addresses
from tests.server.conftest import chunks_of

LINES = 1500


def command(*arguments):
    return python("-m", "fd_backends", *arguments)


@contextlib.contextmanager
def python(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen([sys.executable, *map(str, arguments)], text=True, **pipes) as process:
        # A process that is stuck, as on a full pipe, must fail its test and not hang it.
        (watchdog := threading.Timer(400, kill_tree, [process])).start()
        try:
            yield process
        finally:
            watchdog.cancel()
            kill_tree(process)


def kill_tree(process):
    with contextlib.suppress(psutil.Error):
        for own in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.Error):
                own.kill()


def descendants(process, title):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * (title in " ".join(child.cmdline()))
    return found


@pytest.fixture
def source(tmp_path):
    rows = [
        json.dumps({"id": n, "prompt_token_ids": Seq(f"P{n}", 20).tokens}) for n in range(LINES)
    ]
    rows[700] = "not JSON"
    (path := tmp_path / "in.jsonl").write_text("\n".join(rows))
    return path


@FULL_RAY
def test_two_workers_give_one_processs_bits_though_one_is_killed(model, source):
    usual = ["generate", "--input", source, "--model", model.folder, "--backend", "cpu"]
    usual += ["--seed", 7, "--max-tokens", 60, "--logprobs", 0]
    with command(*usual) as alone:
        expected = alone.stdout.readlines()
    assert [json.loads(line)["line"] for line in expected] == list(range(1, LINES + 1))

    with command(*usual, "--replicas", 2) as shared:
        first = shared.stdout.readline()
        assert first, shared.stderr.read()
        deadline = time.monotonic() + 60
        while not (busy := descendants(shared, "_Worker)).submit")):
            assert time.monotonic() < deadline, "no worker was at work"
        busy[0].kill()
        assert not descendants(shared, "dashboard.py")
        assert listening_addresses(shared.children(recursive=True)) <= LOOPBACK
        assert [first, *shared.stdout] == expected
        assert shared.wait(120) == 1 and "line 701: it is not JSON" in shared.stderr.read()


@FULL_RAY
def test_replicas_serve_and_drain(model, llm):
    flags = ["--backend", "cpu", "--port", 0, "--replicas", 2, "--api-key", "k"]
    flags += ["--enable-log-requests"]
    with command("serve", model.folder, *flags) as server:
        log = ""
        while not (found := re.search(r"serving on (http://127.0.0.1:\d+)", log)):
            line = server.stderr.readline()
            assert line, log
            log += line
        assert len(descendants(server, "ServeReplica")) == 2
        assert listening_addresses([server, *server.children(recursive=True)]) <= LOOPBACK
        http = httpx.Client(base_url=found[1], headers={"authorization": "Bearer k"}, timeout=60)
        asked = {"seed": 3, "max_tokens": 1500, "ignore_eos": True}
        [expected] = llm.generate("the", SamplingParams(**asked))[0].outputs
        body = {"prompt": "the", **asked}
        assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == expected.text
        assert httpx.post(f"{found[1]}/v1/completions", json=body).status_code == 401
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            server.send_signal(signal.SIGTERM)
            response.read()
        assert "".join(c["choices"][0]["text"] for c in chunks_of(response)) == expected.text
        log += "".join(filter(None, server.communicate(timeout=120)))
        assert server.returncode == 0 and '"ignore_eos"' in log


CHIP = """
from pathlib import Path
from fd_backends.contract import Probe, hookimpl
from fd_backends_cpu.plugin import CpuBackend

class Chip(CpuBackend):
    name, ray_resource = "chip", "CHIP"
    def probe(self):
        return Probe(devices=("first", "second"))
    def create_runner(self, options):
        Path(__file__).with_name(f"device-{options.device}").touch()
        return super().create_runner(options)

@hookimpl
def fd_backends_get_backends():
    return [Chip()]
"""
CLUSTER = """
import sys
from fd_backends import EngineOptions
from fd_backends.cluster.placement import on_ray
with on_ray("none", EngineOptions(backend="chip"), 2, None):
    print(sys.modules["ray"].get_runtime_context().gcs_address, file=sys.__stdout__, flush=True)
    input()
"""


@FULL_RAY
def test_a_cluster_deals_out_a_backends_own_resource(model, source, install, tmp_path, monkeypatch):
    install("chip", CHIP)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    usual = ["score", "--input", source, "--model", model.folder, "--backend"]
    with command(*usual, "cpu") as alone:
        expected = alone.stdout.readlines()
    with python("-c", CLUSTER) as cluster:
        address = cluster.stdout.readline().strip()
        assert address, cluster.stderr.read()
        on_cluster = ["chip", "--replicas", 2, "--ray-address", address]
        with command(*usual, *on_cluster) as shared:
            out, errors = shared.communicate(timeout=300)
        assert out == "".join(expected) and len(expected) == LINES, errors
        used = sorted(path.name for path in tmp_path.glob("site/device-*"))
        assert used == ["device-0", "device-1"]

        for cause in ("a replica did not start.*config.json", "this cluster's Serve listens at"):
            with command("serve", tmp_path, "--port", 0, "--backend", *on_cluster) as server:
                last = server.communicate(timeout=300)[1].rpartition("error: ")[2]
            assert server.returncode == 1 and re.match(cause, last)


def test_workers_get_the_whole_path_of_each_local_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path := tmp_path.resolve())
    (tmp_path / "words").mkdir()
    (tmp_path / "draft.gguf").touch()
    given = EngineOptions(
        tokenizer="words", lora_adapter="owner/adapter", speculative_config={"model": "draft.gguf"}
    )
    sent = with_absolute_paths(given)
    assert (sent.tokenizer, sent.lora_adapter) == (str(tmp_path / "words"), "owner/adapter")
    assert sent.speculative_config == {"model": str(tmp_path / "draft.gguf")}
