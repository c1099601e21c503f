"""Writes logprobs in three formats: for a chat, for a completion, and for a prompt."""

from __future__ import annotations

import codecs
from collections.abc import Container, Sequence
from typing import Any

from fd_backends.engine import Logprob
from fd_backends.support.safe_output import MINUS_INFINITY

Entry = dict[int, Logprob]
"""The logprobs at one position: its own token first, and then the top tokens in order."""


def _value(logprob: Logprob) -> float:
    return MINUS_INFINITY if logprob.logprob == float("-inf") else logprob.logprob


def _text(id_: int, logprob: Logprob, as_ids: bool) -> str:
    if as_ids:
        return f"token_id:{id_}"
    if logprob.decoded_token.encode() == logprob.token_bytes:
        return logprob.decoded_token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.token_bytes)


def _up_to(entry: Entry, top: int) -> list[tuple[int, Logprob]]:
    return [pair for at, pair in enumerate(entry.items()) if at == 0 or pair[1].rank <= top]


def _by_rank(entry: Entry, top: int) -> list[tuple[int, Logprob]]:
    return sorted(_up_to(entry, top), key=lambda pair: pair[1].rank)


def for_prompt(entries: Sequence[Entry | None], top: int, decodes: bool) -> list[Any]:
    """Format a prompt's logprobs as `prompt_logprobs`, the way FastDeploy and vLLM do."""
    return [
        entry
        and {
            id_: {
                "logprob": _value(one),
                "rank": one.rank,
                "decoded_token": one.decoded_token if decodes else None,
            }
            for id_, one in _up_to(entry, top)
        }
        for entry in entries
    ]


def for_chat(entries: Sequence[Entry], top: int, as_ids: bool) -> dict[str, Any]:
    """Format the logprobs of drawn tokens for a choice of a chat completion."""

    def item(id_: int, one: Logprob) -> dict[str, Any]:
        return {
            "token": _text(id_, one, as_ids),
            "logprob": _value(one),
            "bytes": [*one.token_bytes],
        }

    return {
        "content": [
            item(*next(iter(entry.items())))
            | {"top_logprobs": [item(*pair) for pair in _by_rank(entry, top)[:top]]}
            for entry in entries
        ]
    }


class CompletionLogprobs:
    """Collects the logprobs of one choice, in the format of `/v1/completions`.

    Its `text_offset` counts the characters of the choice's text, and carries on from chunk to
    chunk.
    """

    def __init__(self, pieces: list[bytes], top: int, as_ids: bool) -> None:
        self._pieces, self._top, self._as_ids = pieces, top, as_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._lists: dict[str, list[Any]] = {}

    def add(
        self, ids: Sequence[int], entries: Sequence[Entry | None], hidden: Container[int]
    ) -> None:
        """Append tokens. Those in `hidden` are not in the text, so they do not move the offset."""
        for id_, entry in zip(ids, entries, strict=True):
            piece, best = self._pieces[id_], dict[str, float]()
            own = entry[id_] if entry else Logprob(0, 0, piece.decode(errors="replace"), piece)
            for other, one in _by_rank(entry or {}, self._top):
                best.setdefault(_text(other, one, self._as_ids), _value(one))
            for key, value in (
                ("tokens", _text(id_, own, self._as_ids)),
                ("token_logprobs", entry and _value(own)),
                ("top_logprobs", entry and best),
                ("text_offset", self._offset),
            ):
                self._lists.setdefault(key, []).append(value)
            self._offset += 0 if id_ in hidden else len(self._decoder.decode(piece))

    def restart_at(self, offset: int) -> None:
        """Set the text offset of the next token, such as the first after an echoed prompt."""
        self._decoder.reset()
        self._offset = offset

    def take(self) -> dict[str, list[Any]]:
        """Return, and forget, what has been added since the last call."""
        keys = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {key: self._lists.pop(key, []) for key in keys}
