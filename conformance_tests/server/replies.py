"""Greedy replies of a served tiny checkpoint, each held against transformers token by token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import tokenizers

from conformance_tests.kit.models.checkpoints import Doubles
from conformance_tests.kit.references import oracle
from conformance_tests.server.client import Client, FindingError
from conformance_tests.server.scoring import Reference

_TOP: Final = 5
_TIE: Final = 1e-3


@dataclass(frozen=True, slots=True)
class Reply:
    """What a server drew after a prompt."""

    prompt: list[int]
    ids: list[int]
    top_logprobs: list[dict[str, float]]
    """For each token, those of the likeliest words. Empty if the server gives none."""
    cached_tokens: int | None


class Replies:
    """Asks for greedy replies, and judges them. The reference is teacher-forced on each."""

    def __init__(self, client: Client, reference: Reference) -> None:
        if reference.model is None or reference.model.real:
            raise FindingError("skipped", "--model must be a folder from --write-checkpoints")
        self._client, self._reference, self._model = client, reference, reference.model
        self._tokenizer = tokenizers.Tokenizer.from_file(str(self._model.folder / "tokenizer.json"))
        if client.gives_logprobs is None:
            try:
                client.gives_logprobs = bool(
                    client.ask(" a", max_tokens=1, logprobs=_TOP)["logprobs"]
                )
            except (FindingError, KeyError):  # The tokens alone still say a good deal.
                client.gives_logprobs = False

    @property
    def caveat(self) -> str:
        """What a check's note must add."""
        return "" if self._client.gives_logprobs else "; tokens only, since no logprobs came"

    def ask(self, prompt: list[int], count: int) -> Reply:
        """Get a reply of `count` tokens. The model's words spell their ids, and it never stops."""
        fields: dict[str, Any] = {"logprobs": _TOP} if self._client.gives_logprobs else {}
        choice = self._client.ask(prompt, max_tokens=count, **fields)
        ids = self._tokenizer.encode(choice["text"]).ids
        if len(ids) != count:
            about = f"the reply to a prompt of {len(prompt)} tokens"
            raise FindingError("wrong", about, f"{count} words", f"{choice['text']!r:.200}")
        details = (choice["usage"] or {}).get("prompt_tokens_details") or {}
        tops = _top_logprobs(choice["logprobs"]) if fields else []
        return Reply(prompt, ids, tops, details.get("cached_tokens"))

    def judge(self, reply: Reply, about: str) -> None:
        """Raise `FindingError` at the first token that the reference contradicts."""
        reference, tokens = self._reference, reply.prompt + reply.ids[:-1]
        rows = range(len(reply.prompt) - 1, len(tokens))
        is_clear = np.ones(len(tokens), bool)
        if self._model.has_experts:
            is_clear = self._model.routing(tokens).clear_rows(reference.dtype)
        for at, expected in enumerate(oracle.log_softmax(self._model.logits(tokens, rows))):
            if not is_clear[rows[at]]:
                continue
            place = f"new token {at + 1}, at position {rows[at] + 1}, {about}"
            if expected[reply.ids[at]] < expected.max() - 2 * reference.limit:
                raise FindingError("wrong", place, str(expected.argmax()), str(reply.ids[at]))
            if reply.top_logprobs:
                self._judge_logprobs(reply.top_logprobs[at], reply.ids[at], expected, place)

    def _judge_logprobs(
        self, top: dict[str, float], drawn: int, expected: Doubles, place: str
    ) -> None:
        reference, leaders, best = self._reference, [], max(top.values())
        for word, actual in top.items():
            # Servers show a word's space as it is, as Ġ, or not at all.
            if (id_ := self._tokenizer.token_to_id(f"Ġ{word.lstrip(' Ġ')}")) is None:
                raise FindingError("wrong", f"a top token of {place}", "a word", f"{word!r:.40}")
            error = float(np.nan_to_num(abs(actual - expected[id_]), nan=np.inf))
            reference.worst = max(reference.worst or 0, error)
            if error > reference.limit:
                wanted = f"{expected[id_]:.6g} within {reference.limit:g}"
                raise FindingError(
                    "wrong", f"the logprob of {word!r} as {place}", wanted, f"{actual}"
                )
            leaders += [id_] if actual >= best - _TIE else []
        # Whatever the type, a greedy draw follows the server's own logprobs, unless it is edited.
        if drawn not in leaders:
            wanted = f"{leaders[0]}, which leads the server's own logprobs"
            raise FindingError("wrong", place, wanted, str(drawn))

    def check(self, prompt: list[int], count: int, about: str) -> Reply:
        """Ask for a reply, and judge it."""
        self.judge(reply := self.ask(prompt, count), about)
        return reply


def _top_logprobs(found: dict[str, Any]) -> list[dict[str, float]]:
    """llama.cpp gives them in chat's form."""
    if "content" not in found:
        return list(found["top_logprobs"])
    rows = (item["top_logprobs"] for item in found["content"])
    return [{one["token"]: one["logprob"] for one in row} for row in rows]
