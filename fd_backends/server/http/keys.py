"""Checks a request's Bearer token, and says which client it comes from."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Collection
from typing import Annotated, Any, Final

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fd_backends.server.http.errors import ApiError

_BEARER: Final = HTTPBearer(auto_error=False, description="One of the server's API keys.")


def require_key(allowed: Collection[str], others: Collection[str] = ()) -> Any:
    """Make the dependency that lets only these keys call a route. The `others` get a 403."""

    async def check_key(
        request: Request,
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
    ) -> None:
        # FastAPI's `credentials` lose a last byte that is white space in Latin-1, as that of à is.
        header = request.headers["authorization"].encode("latin-1") if bearer else b""
        given = header.partition(b" ")[2].strip()
        if _is_among(given, allowed):
            request.state.client = hashlib.sha256(given).hexdigest()
        elif _is_among(given, others):
            raise ApiError(403, "this route needs the server's --admin-key, and not a client's key")
        else:
            raise ApiError(401, "the API key is missing or wrong; send it as a Bearer token")

    return Depends(check_key)


def client_of(request: Request) -> str:
    """A name for the request's key, which is the same in each replica. Empty without keys."""
    return str(getattr(request.state, "client", ""))


def _is_among(given: bytes, keys: Collection[str]) -> bool:
    return any(hmac.compare_digest(given, key.encode(errors="surrogateescape")) for key in keys)
