"""Brings chat messages into the form that a chat template expects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fd_backends.support import checks


def content_text(content: Any) -> str:
    """Return a message's content as one string. Text parts are joined with newlines."""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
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
    return {**message, "content": content_text(message.get("content"))}
