"""The server under load, and against the library: `python -m benchmarks.server`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import random
import re
import statistics
import time
from typing import Any, Final

import httpx
import psutil

from benchmarks import isolation
from benchmarks.features import ROUNDS, SCHEMA
from benchmarks.memory import MODEL
from benchmarks.serving import serving
from fd_backends import LLM, SamplingParams

REQUESTS, STREAMS, NEW_TOKENS = 200, 16, 128
_KINDS: Final[list[dict[str, Any]]] = [
    {"temperature": 0},
    {"top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 3, "entropy": True},
    {"n": 2, "stop": ["e "]},
    {"guided_json": SCHEMA},
    {"guided_choice": ["yes", "no", "也许"]},
    {"echo": True, "logprobs": 1, "prompt_logprobs": 2},
]
_INVALID: Final[list[dict[str, Any]]] = [{"top_p": 7}, {"guided_regex": "("}, {"typical_p": 0.5}]


def _prompt(seeded: random.Random, length: int) -> list[int]:
    return seeded.choices(range(100, 40_000), k=length)


async def _read(port: int, body: dict[str, Any], hang_up_after: float | None = None) -> bytes:
    """A bare socket, so that the client takes little from the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body).encode()
    writer.write(
        b"POST /v1/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(data), data)
    )
    with contextlib.closing(writer), contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(reader.read(), hang_up_after)
    return b""


def _content(answer: bytes) -> tuple[int, dict[int, dict[str, Any]]]:
    """The status, and each choice with its chunks joined."""
    head, _, body = answer.partition(b"\r\n\r\n")
    chunks = re.findall(rb"^data: (\{.*)$", body, re.MULTILINE) or [body]
    choices: dict[int, dict[str, Any]] = {}
    for choice in (choice for chunk in chunks for choice in json.loads(chunk).get("choices", ())):
        joined = choices.setdefault(choice["index"], {})
        for key, value in (choice | (choice["logprobs"] or {}) | {"logprobs": None}).items():
            grows = isinstance(value, str | list) and joined.get(key)
            joined[key] = joined[key] + value if grows else value
    return int(head.split()[1]), choices


async def _storm(port: int, seed: int, *, compare: bool) -> str:
    seeded, bodies = random.Random(seed), []
    for number in range(REQUESTS):
        body = {"prompt": _prompt(seeded, seeded.randint(4, 60)), "seed": number, "max_tokens": 12}
        body |= {"stream": seeded.random() < 0.5, **seeded.choice(_KINDS)}
        if number % 5 == 0:
            body |= {"max_tokens": 2000, "ignore_eos": True}
        bodies.append(body | (seeded.choice(_INVALID) if number % 10 == 1 else {}))
    delays = [seeded.uniform(0, 8) if number % 5 == 0 else None for number in range(REQUESTS)]
    answers = await asyncio.gather(*map(_read, [port] * REQUESTS, bodies, delays))
    refused = sum(_content(answer)[0] == 400 for answer in answers[1::10])
    valid = [number for number in range(REQUESTS) if number % 5 and number % 10 != 1]
    equal = 0
    for number in valid if compare else ():
        alone = _content(await _read(port, bodies[number]))
        equal += alone[0] == 200 and alone == _content(answers[number])
    return (
        f"{equal} of {len(valid)} valid replies equal their run alone; {refused} of "
        f"{REQUESTS // 10} invalid ones got a 400; {REQUESTS // 5} clients hung up"
    )


def _held_blocks(port: int) -> float:
    text = httpx.get(f"http://127.0.0.1:{port}/metrics").text
    blocks, free = re.findall(r"^fd_backends_kv_cache_\w*blocks (.*)", text, re.MULTILINE)
    return float(blocks) - float(free)


def _resting_mebibytes(process: psutil.Process) -> int:
    time.sleep(3)
    return process.memory_info().rss >> 20


def _stream_share(port: int, llm: LLM) -> float:
    seeded, asked = (
        random.Random(0),
        {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True},
    )

    async def streams(prompts: list[list[int]]) -> None:
        bodies = [{"prompt": prompt, "stream": True, **asked} for prompt in prompts]
        answers = await asyncio.gather(*(_read(port, body) for body in bodies))
        if not all(b'"finish_reason":"length"' in answer for answer in answers):
            raise RuntimeError("a stream ended early")

    def seconds(over_http: bool) -> float:
        prompts, start = [_prompt(seeded, 8) for _ in range(STREAMS)], time.perf_counter()
        if over_http:
            asyncio.run(streams(prompts))
        else:
            llm.generate(prompts, SamplingParams(**asked), use_tqdm=False)  # type: ignore[arg-type]
        return time.perf_counter() - start

    rounds = [{way: seconds(way) for way in (n % 2 == 0, n % 2 == 1)} for n in range(ROUNDS + 1)]
    return statistics.median(times[False] / times[True] for times in rounds[1:])


def main() -> None:
    """Load the server with mixed requests, and print its correctness, memory and speed."""
    # Without the prefix cache, a request that runs again is computed again.
    with serving("--no-enable-prefix-caching") as (port, process), LLM(MODEL, backend="cpu") as llm:
        memory = [_resting_mebibytes(process)]
        for kind in (*_KINDS, *_INVALID):  # Each grammar engine loads at its first use.
            asyncio.run(_read(port, {"prompt": "Hello", **kind}))
        memory.append(_resting_mebibytes(process))
        for seed in range(4):
            outcome = asyncio.run(_storm(port, seed, compare=seed == 3))
            memory.append(_resting_mebibytes(process))
        print(f"{REQUESTS} at once: {outcome}; {_held_blocks(port):g} blocks are still held")
        print(f"MiB when new, after one request of each kind, and after each storm: {memory}")
        print(f"{STREAMS} streams over HTTP: {_stream_share(port, llm):.1%} of the library's rate")
    isolation.main()


if __name__ == "__main__":
    main()
