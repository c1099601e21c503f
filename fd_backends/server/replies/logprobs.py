"""Writes logprobs in three formats: for a chat, for a completion, and for a prompt."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from fd_backends.engine import Logprob
from fd_backends.engine.outputs.logprobs import Entries
from fd_backends.support.safe_output import MINUS_INFINITY
from fd_backends.tokenizer.token_table import TokenTable


def _encoded(position: Any) -> msgspec.Raw:
    """One position as JSON, which takes less memory than its dicts and is quick to copy."""
    return msgspec.Raw(msgspec.json.encode(position))


def _value(logprob: Logprob) -> float:
    return MINUS_INFINITY if logprob.logprob == float("-inf") else logprob.logprob


def _text(id_: int, logprob: Logprob, as_ids: bool) -> str:
    if as_ids:
        return f"token_id:{id_}"
    if logprob.decoded_token.encode() == logprob.token_bytes:
        return logprob.decoded_token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.token_bytes)


def _up_to(entry: Entries, top: int) -> list[tuple[int, Logprob]]:
    return [pair for at, pair in enumerate(entry.items()) if at == 0 or pair[1].rank <= top]


def _by_rank(entry: Entries, top: int) -> list[tuple[int, Logprob]]:
    return sorted(_up_to(entry, top), key=lambda pair: pair[1].rank)


def for_prompt(entries: Iterable[Entries | None], top: int, decodes: bool) -> list[msgspec.Raw]:
    """Format a prompt's logprobs as `prompt_logprobs`, the way FastDeploy and vLLM do."""

    def item(entry: Entries | None) -> dict[int, Any] | None:
        return entry and {
            id_: {
                "logprob": _value(one),
                "rank": one.rank,
                "decoded_token": one.decoded_token if decodes else None,
            }
            for id_, one in _up_to(entry, top)
        }

    return [_encoded(item(entry)) for entry in entries]


def for_chat(entries: Sequence[Entries], top: int, as_ids: bool) -> dict[str, Any]:
    """Format the logprobs of drawn tokens for a choice of a chat completion."""

    def token(id_: int, one: Logprob) -> dict[str, Any]:
        return {
            "token": _text(id_, one, as_ids),
            "logprob": _value(one),
            "bytes": [*one.token_bytes],
        }

    def item(entry: Entries) -> dict[str, Any]:
        best = [token(*pair) for pair in _by_rank(entry, top)[:top]]
        return token(*next(iter(entry.items()))) | {"top_logprobs": best}

    return {"content": [_encoded(item(entry)) for entry in entries]}


def for_completion(
    table: TokenTable,
    ids: Sequence[int],
    entries: Iterable[Entries | None],
    offsets: list[int],
    top: int,
    as_ids: bool,
) -> dict[str, Any]:
    """Format the logprobs of some tokens for a choice of `/v1/completions`."""

    def best(entry: Entries | None) -> dict[str, float] | None:
        values: dict[str, float] = {}
        for id_, one in _by_rank(entry or {}, top):
            values.setdefault(_text(id_, one, as_ids), _value(one))
        return values if entry else None

    own_values, top_values = [], []
    for id_, entry in zip(ids, entries, strict=True):
        own_values.append(_value(entry[id_]) if entry else None)
        top_values.append(_encoded(best(entry)))
    own = (Logprob(0, 0, table.texts[id_], table.pieces[id_]) for id_ in ids)
    return {
        "tokens": [_text(id_, one, as_ids) for id_, one in zip(ids, own, strict=True)],
        "token_logprobs": own_values,
        "top_logprobs": top_values,
        "text_offset": offsets,
    }
