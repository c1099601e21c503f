"""`/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, Final

import msgspec

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.server.gil import rest_after
from fd_backends.server.messages import read_chat
from fd_backends.server.options import MOST_TOKENIZED_CHARACTERS, ServerOptions
from fd_backends.server.protocol.base import MISSING
from fd_backends.server.protocol.tokenizing import DetokenizeRequest, TokenizeRequest
from fd_backends.server.sampling_fields import token_ids
from fd_backends.server.text_windows import encode_in_windows
from fd_backends.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE: Final = 1 << 16
_MOST_DETOKENIZED_BYTES: Final = 4 * MOST_TOKENIZED_CHARACTERS  # All that `/tokenize` can take.


def tokenize(engine: Engine, options: ServerOptions, body: TokenizeRequest) -> dict[str, Any]:
    """Answer `/tokenize` with the token ids of a text or of a rendered conversation."""
    tokenizer, name = engine.tokenizer, "messages" if body.messages else "prompt"
    tokenizer.require(name)
    if name == "messages":
        text = read_chat(body, engine, options).prompt
        assert isinstance(text, str)
    elif body.prompt is None:
        raise InvalidRequestError(name, MISSING)
    else:
        text = body.prompt
    if len(text) > MOST_TOKENIZED_CHARACTERS:
        raise InvalidRequestError(name, f"has more than {MOST_TOKENIZED_CHARACTERS:,} characters")
    add_special = name == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    count, ids, strings = 0, _JsonList(), _JsonList()
    for run in _encode(tokenizer, name, text, add_special):
        count += len(run)
        ids.extend(run)
        if body.return_token_strs:
            strings.extend(tokenizer.loaded.convert_ids_to_tokens(run))
    return {
        "count": count,
        "max_model_len": engine.options.max_model_len,
        "tokens": ids.close(),
        "token_strs": strings.close() if body.return_token_strs else None,
    }


class _JsonList:
    """A list that is kept as JSON, in a fraction of the memory that Python objects would take."""

    def __init__(self) -> None:
        self._json = bytearray(b"[")

    def extend(self, values: list[Any]) -> None:
        """Add some values at the end."""
        if values:
            self._json += b"," * (len(self._json) > 1) + msgspec.json.encode(values)[1:-1]

    def close(self) -> msgspec.Raw:
        """End the list, and return it in the form that msgspec writes out as it is."""
        self._json += b"]"
        return msgspec.Raw(memoryview(self._json))


def _encode(tokenizer: Tokenizer, field: str, text: str, add_special: bool) -> Iterator[list[int]]:
    """Yield a text's token ids in runs, with the special tokens that belong around it."""
    if len(text) <= _CHARACTERS_AT_ONCE:
        yield tokenizer.encode(text, add_special_tokens=add_special)
        return
    before, after = tokenizer.frame() if add_special else ([], [])
    yield before
    yield from encode_in_windows(field, text, partial(tokenizer.encode, add_special_tokens=False))
    yield after


def detokenize(engine: Engine, body: DetokenizeRequest) -> dict[str, str]:
    """Answer `/detokenize` with the text of the given token ids."""
    engine.tokenizer.require("tokens")
    with rest_after():
        ids = token_ids("tokens", body.tokens, engine.vocab_size)
    pieces = engine.tokenizer.table.pieces
    if (size := sum(len(pieces[id_]) for id_ in ids)) > _MOST_DETOKENIZED_BYTES:
        raise InvalidRequestError(
            "tokens", f"stand for {size:,} bytes, and the limit is {_MOST_DETOKENIZED_BYTES:,}"
        )
    return {"prompt": engine.tokenizer.decode(ids)}


def tokenizer_info(engine: Engine) -> dict[str, Any]:
    """Answer `/tokenizer_info` with the tokenizer's class, special tokens and chat template."""
    engine.tokenizer.require("tokenizer_info")
    loaded = engine.tokenizer.loaded
    return {
        "tokenizer_class": type(loaded).__name__,
        "vocab_size": engine.tokenizer.table.size,
        "model_max_length": engine.options.max_model_len,
        "chat_template": loaded.chat_template,
        **{
            name: getattr(loaded, name)
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        },
    }
