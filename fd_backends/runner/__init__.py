"""The shared `ModelRunner`, for any backend that has an `Ops`."""

from fd_backends.runner.shared import OpsRunner

__all__ = ["OpsRunner"]
