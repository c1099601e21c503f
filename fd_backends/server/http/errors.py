"""Errors in OpenAI's shape."""

from __future__ import annotations

import logging
import traceback
from typing import Any, Final, Literal

from pydantic import BaseModel, ConfigDict

from fd_backends.contract import InvalidRequestError, ModelError, UnsupportedError
from fd_backends.errors import ContextLengthError
from fd_backends.support.safe_output import harmless

logger = logging.getLogger(__name__)

SHUTTING_DOWN: Final = "the server is shutting down"
_CODES: Final = {
    401: "invalid_api_key",
    403: "permission_denied",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "service_unavailable",
}


class ErrorDetail(BaseModel):
    """Says why a request was not served."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    message: str
    """What was wrong, for a person to read."""
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    """Whether the request, the load or the server is the cause."""
    param: str | None
    """The field at fault, such as `messages[0].content`, if there is one."""
    code: str | None
    """The kind of error, for a program to act on. Later releases may add codes."""


class ErrorResponse(BaseModel):
    """The body of an error reply, or the last event of a stream that failed."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    error: ErrorDetail
    """The error."""


class ApiError(Exception):
    """An error that is sent to the client, with its HTTP status, its field and its code."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param = status, param
        self.code = code or _CODES.get(status)

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        """Convert any exception. An unexpected one is logged, and becomes a 500 without details."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InvalidRequestError):
            code = error.code if isinstance(error, ContextLengthError) else None
            return cls(400, str(error), error.field, code)
        if isinstance(error, ModelError | UnsupportedError):
            return cls(400, str(error))
        # The error may quote the request, and the app's owner may have set up the log's format.
        trace = harmless("".join(traceback.format_exception(error)).rstrip())
        logger.error("a request failed unexpectedly\n%s", trace)
        return cls(500, f"the server failed with {type(error).__name__}; its log has the cause")

    def body(self) -> dict[str, Any]:
        """Return the error as the JSON body of a reply."""
        kind: Any = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        detail = ErrorDetail(
            # A lone surrogate from the request has no UTF-8.
            message=str(self).encode(errors="backslashreplace").decode(),
            type="server_error" if self.status >= 500 else kind,
            param=self.param,
            code=self.code,
        )
        return ErrorResponse(error=detail).model_dump()
