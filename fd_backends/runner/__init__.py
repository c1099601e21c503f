"""The shared `ModelRunner`, for any backend that has an `Ops`."""

from fd_backends.runner.shared import OpsRunner
from fd_backends.runner.static import StaticRunner

__all__ = ["OpsRunner", "StaticRunner"]
