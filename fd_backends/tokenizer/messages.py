"""Brings chat messages into the form that a chat template expects."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks

MAX_MESSAGES: Final = 100_000
SYSTEM_ROLES: Final = ("system", "developer")
"""The roles whose content is the operator's, and so may spell control tokens."""
_MEDIA: Final = re.compile(r"(input_|output_)?(image|audio|video|file)(_url|_pil|_embeds)?")
_MEDIA_KEYS: Final = ("images", "image", "audio", "videos")
"""The keys under which some clients put media beside a message's content."""


def refuse_media(field: str, kind: Any) -> None:
    """Refuse a content part by the name of its type, if that is an image, a sound or a file."""
    if isinstance(kind, str) and _MEDIA.fullmatch(kind):
        raise InvalidRequestError(field, _only_text(f"a part of type {kind!r}"))


def _only_text(what: str) -> str:
    return f"{what} is not supported: this engine reads only text, even for a multimodal model"


def is_text_parts(content: Any) -> bool:
    """Whether a message's content is a list of text parts."""
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    )


def content_text(content: Any) -> str:
    """Return a message's content as one string. Text parts are joined with newlines."""
    if is_text_parts(content):
        return "\n".join(part["text"] for part in content)
    if content is not None and not isinstance(content, str):
        raise checks.refuse("messages", "text, or a list of text parts, in each `content`", content)
    return content or ""


def checked_message(message: Any) -> dict[str, Any]:
    """Check a message, and return a copy whose content is one string."""
    if (
        not isinstance(message, Mapping)
        or not isinstance(message.get("role"), str)
        or not ("content" in message or "tool_calls" in message)
    ):
        raise checks.refuse("messages", "a list of dicts with `role` and `content`", message)
    for key in _MEDIA_KEYS:
        if (media := message.get(key)) is not None and not (isinstance(media, list) and not media):
            raise InvalidRequestError("messages", _only_text(f"a message's {key!r}"))
    content = message.get("content")
    if message["role"] in ("tool", "ipython") and is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, Mapping):
            for kind in [part["type"]] if "type" in part else part:
                refuse_media("messages", kind)
    return {**message, "content": content_text(content)}


def is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value, and not content parts such as images."""
    if isinstance(content, list):
        kinds = (str(item.get("type")) for item in content if isinstance(item, Mapping))
        return not is_text_parts(content) and not any(
            kind == "text" or _MEDIA.fullmatch(kind) for kind in kinds
        )
    return isinstance(content, Mapping)
