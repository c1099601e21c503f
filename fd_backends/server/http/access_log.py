"""uvicorn's logging, without its start-up lines, and with the reason for each refusal."""

from __future__ import annotations

import copy
import logging
from contextvars import ContextVar
from typing import Any, Final

from uvicorn.config import LOGGING_CONFIG

from fd_backends.server.http.errors import ApiError

_MAX_CHARACTERS: Final = 300
_REASON: Final = ContextVar("reason", default="")


def note_refusal(refusal: ApiError) -> None:
    """Have the access log say why. uvicorn writes its line in the task that starts the reply."""
    _REASON.set(" ".join(str(refusal)[:_MAX_CHARACTERS].split()))


class _WithReason(logging.Filter):
    """Gives each line of the access log the reason that was noted for it, if any."""

    def filter(self, record: logging.LogRecord) -> bool:
        """Set the record's `reason`, and let it pass."""
        record.reason = f": {reason}" if (reason := _REASON.get()) else ""
        _REASON.set("")  # The connection's next request may inherit this task's context.
        return True


def log_config() -> dict[str, Any]:
    """Return the configuration to give to uvicorn."""
    config: dict[str, Any] = copy.deepcopy(LOGGING_CONFIG)
    config["filters"] = {"reason": {"()": _WithReason}}
    config["formatters"]["access"]["fmt"] += "%(reason)s"
    config["handlers"]["access"]["filters"] = ["reason"]
    config["loggers"]["uvicorn.error"]["level"] = "WARNING"
    return config
