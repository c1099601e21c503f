"""How long a small request waits beside the most costly legal ones, under a cap on memory.

`python -m benchmarks.server` runs this too. The model has one narrow layer, and a step has at most
64 rows, so that nearly all of a wait is the server's own doing and not the model's.
"""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import re
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

import psutil

from benchmarks.serving import serving

MEMORY_CAP: Final = 4 << 30
_TINY: Final = {
    "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2,
    "num_key_value_heads": 1,
}  # fmt: skip
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_QUOTE, _LETTER_A, _END = "18", "81", "2"  # SmolLM2's token ids.
_EIGHTY_HASHES: Final = 45855


class Load(NamedTuple):
    """Costly requests that are all sent at once."""

    name: str
    path: str
    bodies: list[dict[str, Any]]


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _slow_schema(name: int) -> dict[str, Any]:
    field = {"type": "array", "uniqueItems": True}
    group = _closed({f"field{number}": field | {"minItems": number % 3} for number in range(150)})
    return _closed({f"group{name}_{number}": group for number in range(40)})


def _loads_on_each_step() -> Iterator[Load]:
    """Requests that fill the batch, each with some fields at their limits."""
    full = {"prompt": "a", "n": 256, "max_tokens": 100, "ignore_eos": True}
    stops = [f"{'#' * 120}{number}".ljust(255, "c") + "#" for number in range(127)]
    every_edit = {
        "logit_bias": dict.fromkeys(map(str, range(100, 4195)), 1) | {_LETTER_A: 100},
        "bad_words": ["a" + "".join(word) for word in itertools.product("bcdefghi", repeat=4)],
        "stop_token_ids": [*range(5000, 6024)],
        "min_tokens": 100,
    }
    fields_by_name: dict[str, dict[str, Any]] = {
        "256 samples": {},
        "1,024 prompts": {
            "prompt": [[100 + n] * 100 for n in range(1024)],
            "n": 1,
            "max_tokens": 1,
        },
        "256 samples with 128 stop strings": {
            "stop": ["#" * 255 + "b", *stops],
            "allowed_token_ids": [_EIGHTY_HASHES],
        },
        "256 samples with 2 million banned ids": {"bad_words_token_ids": [*range(40_000)] * 50},
        "256 samples with the most biases, bad words and stop ids": every_edit,
        "256 samples with 20 top logprobs": {"logprobs": 20},
        "256 samples of 8,000 tokens with penalties": {
            "prompt": [*range(100, 8100)],
            "max_tokens": 10,
            "repetition_penalty": 1.1,
            "frequency_penalty": 1,
        },
        "256 echoes of 8,000 long tokens": {
            "prompt": [_EIGHTY_HASHES] * 8000,
            "max_tokens": 1,
            "echo": True,
            "return_token_ids": True,
        },
        "1,024 prompts with 40,000 allowed ids": {
            "prompt": ["a"] * 1024,
            "n": 1,
            "max_tokens": 4,
            "allowed_token_ids": [*range(40_000)],
        },
        "256 texts of 8,000 tokens": {"prompt": ["1" * 8000] * 256, "n": 1, "max_tokens": 1},
    }
    for name, fields in fields_by_name.items():
        yield Load(name, _COMPLETIONS, [full | fields])


def _loads() -> Iterator[Load]:
    yield from _loads_on_each_step()
    backtracking = {"type": "string", "minLength": 60, "maxLength": 60}
    backtracking["pattern"] = "^(?=(a|aa)+$)(a|aa)+(?<!a)$"
    bias = {_LETTER_A: 100, _QUOTE: 50, _END: 70}
    slow_to_check = {"guided_json": backtracking, "logit_bias": bias, "temperature": 0, "n": 32}
    yield Load(
        "32 replies that are slow to validate",
        _COMPLETIONS,
        [{"prompt": "a", "max_tokens": 99, **slow_to_check}],
    )
    yield Load(
        "8 schemas that are slow to compile",
        _COMPLETIONS,
        [{"prompt": "a", "max_tokens": 1, "guided_json": _slow_schema(n)} for n in range(8)],
    )
    yield Load(
        "a million prompt logprobs",
        _COMPLETIONS,
        [{"prompt": [[*range(n, n + 8000)] for n in range(6)], "prompt_logprobs": 20}],
    )
    yield Load(
        "2 requests for 256 copies of 4,000 prompt logprobs",
        _COMPLETIONS,
        [{"prompt": [*range(100, 290)], "n": 256, "max_tokens": 1, "prompt_logprobs": 20}] * 2,
    )
    wide = {"n": 64, "max_tokens": 780, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    yield Load(
        "a million logprobs of a chat's replies",
        _CHAT,
        [{"messages": [{"role": "user", "content": "a"}], **wide}],
    )
    digits = {"prompt": "1" * (2 << 20), "return_token_strs": True}
    yield Load("3 texts of 2 million tokens for `/tokenize`", "/tokenize", [digits] * 3)
    yield Load(
        "3 bodies of 32 MB", _COMPLETIONS, [{"prompt": "漢字 " * 4_500_000, "max_tokens": 1}] * 3
    )
    yield Load(
        "3 chats of 90,000 messages",
        _CHAT,
        [{"messages": [{"role": "user", "content": "Hello"}] * 90_000}] * 3,
    )


def _post(port: int, path: str, body: bytes) -> int:
    """Send a request, throw its reply away as it comes, and return its status."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        link.request("POST", path, body)
        reply = link.getresponse()
        while reply.read(1 << 20):
            pass
        return reply.status


def _small_request_seconds(port: int, number: int) -> float:
    """Time a request for one token. Every second one brings a grammar that is new to the server."""
    guided = {"guided_regex": f"yes|no|{number}"} if number % 2 else {}
    body = json.dumps({"prompt": "Hello", "max_tokens": 1, **guided}).encode()
    start = time.perf_counter()
    if (status := _post(port, _COMPLETIONS, body)) != 200:
        raise RuntimeError(f"a small request got the status {status}")
    return time.perf_counter() - start


def _family(server: psutil.Process) -> list[psutil.Process]:
    return [server, *server.children(recursive=True)]


@contextlib.contextmanager
def _under_the_cap(server: psutil.Process) -> Iterator[list[int]]:
    """Watch the resident memory of the server and its workers, and kill it past the cap."""
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes.append(sum(process.memory_info().rss for process in _family(server)))
            if sizes[-1] > MEMORY_CAP:
                server.kill()
                return

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


def _cores_in_use(server: psutil.Process) -> float:
    """How busy the server and its workers still are, a second after their last reply."""

    def seconds() -> float:
        return float(sum(sum(process.cpu_times()[:4]) for process in _family(server)))

    time.sleep(1)
    before = seconds()
    time.sleep(0.5)
    return max(0, seconds() - before) / 0.5


def main(pattern: str = "") -> None:
    """Send each load whose name matches, with small requests beside it, and print their waits."""
    flags = "--load-format=dummy", f"--hf-overrides={json.dumps(_TINY)}", "--num-threads=1"
    numbers = itertools.count()
    with serving(*flags, "--max-num-batched-tokens=64") as (port, server):
        quiet = [_small_request_seconds(port, next(numbers)) for _ in range(40)]
        print(f"A small request alone takes {statistics.median(quiet) * 1000:.0f} ms.")
        print("| Beside | Status | Small requests | The longest | Peak memory | Cores afterwards |")
        for load in _loads():
            if not re.search(pattern, load.name):
                continue
            bodies = [json.dumps(body, ensure_ascii=False).encode() for body in load.bodies]
            with _under_the_cap(server) as sizes, ThreadPoolExecutor(len(bodies)) as pool:
                replies = [pool.submit(_post, port, load.path, body) for body in bodies]
                waits = []
                while not all(reply.done() for reply in replies):
                    waits.append(_small_request_seconds(port, next(numbers)))
                    time.sleep(0.02)
            statuses = ", ".join(map(str, sorted({reply.result() for reply in replies})))
            print(
                f"| {load.name} | {statuses} | {len(waits):,} | {max(waits) * 1000:.0f} ms | "
                f"{max(sizes) >> 20:,} MiB | {_cores_in_use(server):.2f} |"
            )


if __name__ == "__main__":
    main(*sys.argv[1:2])
