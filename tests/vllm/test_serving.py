"""`vllm serve`, with its engine in a process of its own, under `conform --url`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from conformance_tests.server.checkpoints import write_family
from tests.conftest import SMOL
from tests.levels import CI, FULL_VLLM


@contextlib.contextmanager
def serving(model, log, *flags):
    """Yields the server's URL. It must then end on SIGTERM, and leave no traceback or process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *flags]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.5)
        children = psutil.Process(server.pid).children(recursive=True)
        yield f"http://127.0.0.1:{port}"
        server.terminate()
        assert server.wait(120) == 0
        assert not psutil.wait_procs(children, 30)[1]
        assert "Traceback" not in log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def outcomes(cli, url, model, report):
    status, output, _ = cli(
        "conform", "--url", url, "--model", model, "--dtype", "float32", "--report", report
    )
    assert status == 0, output
    return {check["name"]: check["outcome"] for check in json.loads(report.read_text())["checks"]}


@CI
def test_a_tiny_model_passes_every_check(cli, tmp_path):
    write_family("qwen3", folder := tmp_path / "qwen3")
    cache = "--num-gpu-blocks-override", "64", "--max-model-len", "768"
    steps = "--max-num-batched-tokens", "128", "--max-num-seqs", "8"
    with serving(folder, tmp_path / "log", *cache, *steps) as url:
        found = outcomes(cli, url, folder, tmp_path / "report.json")
        assert found == dict.fromkeys(found, "passed")
        banned = {"prompt": "a", "allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 2}
        for body, cause in (
            (banned, "token"),
            ({"prompt": "a", "vllm_xargs": {"x": 1}}, "extra_args"),
        ):
            reply = httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False)
            assert reply.status_code == 400
            assert cause in reply.json()["error"]["message"]


@FULL_VLLM
@pytest.mark.usefixtures("smol")
def test_a_published_model_passes(cli, tmp_path):
    with serving(SMOL, tmp_path / "log") as url:
        found = outcomes(cli, url, SMOL, tmp_path / "report.json")
    needs_tiny = {f"server.{name}" for name in ("lengths", "prefix_hits", "preemption", "repeat")}
    assert {name for name, outcome in found.items() if outcome != "passed"} <= needs_tiny
