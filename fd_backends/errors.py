"""The errors that cross the project's seams. Each message names its cause."""

from __future__ import annotations


class FDBackendsError(Exception):
    """The base of every error that this project raises on purpose."""

    code: str = "error"
    """A short name for the kind of error, for programs to test in place of the message's text.

    It is a plain attribute, so a subclass or an instance may set a code of its own.
    """


class InvalidRequestError(FDBackendsError, ValueError):
    """A request cannot be served as written. `field` names the part at fault."""

    code = "invalid_request"

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class ContextLengthError(InvalidRequestError):
    """A prompt, or a prompt and the reply that it asks for, does not fit the model's context."""

    code = "context_length_exceeded"

    @classmethod
    def of(cls, field: str, problem: str, limit: int, setting: str = "") -> ContextLengthError:
        """Make the error for a context of `limit` tokens. `setting` says what has set that limit.

        Clients such as LiteLLM recognize the error by OpenAI's sentence, and some read the limit
        from it, so neither its words nor the number's format may change.
        """
        return cls(
            field,
            f"{problem}. This model's maximum context length is {limit} tokens "
            f"({setting or f'max_model_len={limit}'}). Shorten the prompt or the reply",
        )


class ConfigError(FDBackendsError, ValueError):
    """An engine option is out of range or contradicts another."""

    code = "invalid_config"


class ModelError(FDBackendsError, ValueError):
    """A checkpoint cannot be found, read or run as it is."""

    code = "invalid_model"


class MissingOpsError(ModelError):
    """A model needs ops that the backend does not implement. The message names them."""

    code = "missing_ops"


class UnsupportedError(FDBackendsError, ValueError):
    """A dtype or feature was asked of a backend that does not declare it."""

    code = "unsupported"


class BackendUnavailableError(FDBackendsError, RuntimeError):
    """The chosen backend is not installed, or its runtime or device is missing."""

    code = "backend_unavailable"


class EngineError(FDBackendsError, RuntimeError):
    """The engine is closed, or its device failed."""

    code = "engine_failed"
