"""`Fields`: a JSON object of a request, in which nothing may go unread."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks


class Fields:
    """Null and an empty list mean unset."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise checks.refuse(path or "the body", "a JSON object", value)
        self._path = path
        self._unread = {key: item for key, item in value.items() if item not in (None, [])}

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def take(self, key: str, default: Any = None) -> Any:
        return self._unread.pop(key, default)

    def require(self, key: str) -> Any:
        if key not in self._unread:
            raise InvalidRequestError(self.name(key), "is missing or empty")
        return self.take(key)

    def flag(self, key: str, default: bool = False) -> bool:
        return checks.boolean(self.name(key), self.take(key, default))

    def text(self, key: str) -> str:
        return checks.text(self.name(key), self.require(key))

    def object(self, key: str) -> Fields:
        return Fields(self.take(key, {}), self.name(key))

    def objects(self, key: str, most: int) -> list[Fields]:
        items = checks.items(self.name(key), self.take(key), most)
        return [Fields(item, f"{self.name(key)}[{at}]") for at, item in enumerate(items)]

    def drop(self, keys: Iterable[str]) -> None:
        """These have no effect on the result."""
        for key in keys:
            self.take(key)

    def finish(self, neutral: Mapping[str, Any] | None = None) -> None:
        """Refuse what is left, unless it has the value at which it does nothing."""
        for key, value in self._unread.items():
            if value == {}:
                continue
            if not neutral or key not in neutral:
                raise InvalidRequestError(self.name(key[:100]), "is not supported by this server")
            if value != neutral[key]:
                raise checks.refuse(self.name(key), f"{neutral[key]!r} on this server", value)
