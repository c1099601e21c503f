"""The `fd-backends` command."""

from fd_backends.cli.app import main

__all__ = ["main"]
