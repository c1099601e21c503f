"""The errors that cross the project's seams. Each message names its cause."""

from __future__ import annotations


class FDBackendsError(Exception):
    """The base of every error that this project raises on purpose."""


class InvalidRequestError(FDBackendsError, ValueError):
    """A request that cannot be served as written. `field` names the part at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class ConfigError(FDBackendsError, ValueError):
    """An engine option is out of range or contradicts another."""


class ModelError(FDBackendsError, ValueError):
    """A checkpoint cannot be found, read or run as it is."""


class UnsupportedError(FDBackendsError, ValueError):
    """A dtype or feature was asked of a backend that does not declare it."""


class BackendUnavailableError(FDBackendsError, RuntimeError):
    """The chosen backend is not installed, or its runtime or device is missing."""


class EngineError(FDBackendsError, RuntimeError):
    """The engine is closed, or its device failed."""
