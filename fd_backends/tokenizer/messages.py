"""Brings chat messages into the form that a chat template expects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fd_backends.support import checks


class JoinedParts(str):
    """A content's text parts as one string. A template that takes parts still gets them."""

    parts: list[Any]


def content_text(content: Any) -> str:
    """Return a message's content as one string. Text parts are joined with newlines."""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        joined = JoinedParts("\n".join(part["text"] for part in content))
        joined.parts = content
        return joined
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
    return {**message, "content": str(content_text(message.get("content")))}


def as_given(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a checked message, whose content has the form in which the user gave it."""
    content = message.get("content")
    return (
        {**message, "content": content.parts} if isinstance(content, JoinedParts) else {**message}
    )
