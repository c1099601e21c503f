"""The bodies of `/tokenize` and `/detokenize`."""

from __future__ import annotations

from typing import Any

from fd_backends.server.protocol.base import RequestModel, TokenIds, refuse_fields
from fd_backends.server.protocol.chat import ChatFields


class TokenizeRequest(ChatFields):
    """Asks for the token ids of a text, or of a conversation as the chat template renders it."""

    prompt: str | None = None
    """The text. Set either this or `messages`."""
    add_special_tokens: bool | None = None
    """Let the tokenizer add its special tokens. It is on for `prompt`, and off for `messages`."""
    return_token_strs: bool = False
    """Also return each token as the tokenizer's vocabulary writes it."""
    model: Any = None
    """It has no effect."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        super()._select_fields(given)
        if "messages" in given:
            refuse_fields(given, ["prompt"], "cannot be combined with messages")
        elif "prompt" in given:
            refuse_fields(given, ChatFields.model_fields, "needs messages")


class DetokenizeRequest(RequestModel):
    """Asks for the text of token ids, with special tokens included."""

    tokens: TokenIds | None = None
    """The token ids."""
    model: Any = None
    """It has no effect."""
