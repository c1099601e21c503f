"""Pairs of requests that must give one reply. Rounding may part a pair, so most of three decide."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

from conformance_tests.server.client import Client, FindingError

_PROMPTS: Final = ("Once upon a time,", "My favourite animal is", "请写一句话：")
_SAMPLED: Final[dict[str, Any]] = {"max_tokens": 10, "temperature": 1.0, "top_p": 1.0}


def _agree(outcome: Any, subject: str, pair: Callable[[str, int], tuple[Any, Any]]) -> str:
    pairs = [pair(prompt, seed) for seed, prompt in enumerate(_PROMPTS, 1)]
    parted = [(first, second) for first, second in pairs if first != second]
    if len(parted) > 1:
        raise FindingError(outcome, subject, f"{parted[0][0]!r:.200}", f"{parted[0][1]!r:.200}")
    return f"{len(pairs) - len(parted)} of {len(pairs)} pairs agree"


def check_seeds(client: Client) -> str:
    """A seed gives the same sample again, and another seed gives another."""
    seen = []

    def pair(prompt: str, seed: int) -> tuple[str, str]:
        first, second = (client.ask(prompt, seed=seed, **_SAMPLED)["text"] for _ in range(2))
        seen.append(first == client.ask(prompt, seed=seed + 100, **_SAMPLED)["text"])
        return first, second

    note = _agree("ignored", "the same seed again", pair)
    if all(seen):
        raise FindingError("ignored", "other seeds", "other samples", "the same three")
    return note


def check_observers(client: Client) -> str:
    """Asking for logprobs changes no token."""

    def pair(prompt: str, _: int) -> tuple[str, str]:
        observed = client.ask(prompt, max_tokens=10, logprobs=5)
        if not observed.get("logprobs"):
            raise FindingError("ignored", "logprobs", "an object in the choice", "none")
        return client.ask(prompt, max_tokens=10)["text"], observed["text"]

    return _agree("wrong", "the greedy text, with logprobs", pair)


def check_stream(client: Client, route: str) -> str:
    """A stream's chunks add up to the whole reply, and never show the start of a stop string."""

    def pair(prompt: str, number: int) -> tuple[Any, Any]:
        fields: dict[str, Any] = {"chat": route == "chat", "max_tokens": 20}
        whole = client.ask(prompt, **fields)
        if number > 1 and (stop := whole["text"][len(whole["text"]) // 2 :][:7]):
            fields["stop"] = [stop]
            whole = client.ask(prompt, **fields)
        streamed = client.stream(prompt, **fields)
        return {key: whole[key] for key in streamed}, streamed

    return _agree("wrong", "the streamed reply", pair)
