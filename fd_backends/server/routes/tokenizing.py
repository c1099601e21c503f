"""`/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them."""

from __future__ import annotations

from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.server.http.gil import rest_after
from fd_backends.server.options import MAX_TOKENIZED_BYTES, ServerOptions
from fd_backends.server.protocol.base import MISSING
from fd_backends.server.protocol.tokenizing import DetokenizeRequest, TokenizeRequest
from fd_backends.server.requests.messages import read_chat
from fd_backends.server.requests.sampling_fields import token_ids

_MAX_DETOKENIZED_BYTES: Final = 16 << 20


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
    if (size := len(text.encode())) > MAX_TOKENIZED_BYTES:
        raise InvalidRequestError(
            name, f"has {size:,} bytes, and the limit is {MAX_TOKENIZED_BYTES:,}; send it in parts"
        )
    add_special = name == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    ids = tokenizer.encode(text, add_special_tokens=add_special)
    strings = tokenizer.loaded.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": engine.options.max_model_len,
        "tokens": ids,
        "token_strs": strings,
    }


def detokenize(engine: Engine, body: DetokenizeRequest) -> dict[str, str]:
    """Answer `/detokenize` with the text of the given token ids."""
    engine.tokenizer.require("tokens")
    with rest_after():
        ids = token_ids("tokens", body.tokens, engine.vocab_size)
    pieces = engine.tokenizer.table.pieces
    if (size := sum(len(pieces[id_]) for id_ in ids)) > _MAX_DETOKENIZED_BYTES:
        raise InvalidRequestError(
            "tokens", f"stand for {size:,} bytes, and the limit is {_MAX_DETOKENIZED_BYTES:,}"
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
