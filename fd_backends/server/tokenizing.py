"""`/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.server.messages import read_chat
from fd_backends.server.options import MOST_TOKENIZED_CHARACTERS, ServerOptions
from fd_backends.server.protocol.base import MISSING
from fd_backends.server.protocol.tokenizing import DetokenizeRequest, TokenizeRequest
from fd_backends.server.sampling_fields import token_ids
from fd_backends.server.tools import read_tools


def tokenize(engine: Engine, options: ServerOptions, body: TokenizeRequest) -> dict[str, Any]:
    """Answer `/tokenize` with the token ids of a text or of a rendered conversation."""
    tokenizer, name = engine.tokenizer, "messages" if body.messages else "prompt"
    tokenizer.require(name)
    if name == "messages":
        text = read_chat(body, read_tools(body), tokenizer, options).text
    elif body.prompt is None:
        raise InvalidRequestError(name, MISSING)
    else:
        text = body.prompt
    if len(text) > MOST_TOKENIZED_CHARACTERS:
        raise InvalidRequestError(name, f"has more than {MOST_TOKENIZED_CHARACTERS:,} characters")
    add_special = name == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    ids = tokenizer.encode(text, add_special_tokens=add_special)
    return {
        "count": len(ids),
        "max_model_len": engine.options.max_model_len,
        "tokens": ids,
        "token_strs": tokenizer.loaded.convert_ids_to_tokens(ids)
        if body.return_token_strs
        else None,
    }


def detokenize(engine: Engine, body: DetokenizeRequest) -> dict[str, str]:
    """Answer `/detokenize` with the text of the given token ids."""
    engine.tokenizer.require("tokens")
    ids = token_ids("tokens", body.tokens, engine.vocab_size)
    return {"prompt": engine.tokenizer.decode(ids)}


def tokenizer_info(engine: Engine, options: ServerOptions) -> dict[str, Any]:
    """Answer `/tokenizer_info` with the tokenizer's class, special tokens and chat template."""
    engine.tokenizer.require("tokenizer_info")
    loaded = engine.tokenizer.loaded
    return {
        "tokenizer_class": type(loaded).__name__,
        "vocab_size": engine.tokenizer.table.size,
        "model_max_length": engine.options.max_model_len,
        "chat_template": options.chat_template or loaded.chat_template,
        **{
            name: getattr(loaded, name)
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        },
    }
